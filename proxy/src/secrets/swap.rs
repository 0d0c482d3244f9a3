//! Swaps real values into a request to a host that has secrets. The guest sends placeholders, which
//! are fake values that stand for the secrets.
//!
//! Any other credential in such a request is refused. Otherwise the guest could log in to someone
//! else's account on the allowed host, and send data there.

use std::collections::BTreeSet;
use std::sync::Arc;

use belljar_policy::RequestPath;
use hyper::StatusCode;
use hyper::header::{
    AUTHORIZATION, COOKIE, HeaderMap, HeaderName, HeaderValue, SEC_WEBSOCKET_PROTOCOL,
};
use hyper::http::{request, response};

use super::aws;
use super::credentials::{self, DecodedHeader, Role};
use super::secret::{FoundPlaceholder, Placeholder, Secret};
use crate::http::{Body, BufferBudget};
use crate::refusal::Refusal;
use crate::scrub::{self, Redactions, WebSocketScrubber};
use crate::upstream::Scheme;

/// The limit on the other text in a header with a placeholder, such as `Bearer `.
///
/// Some servers quote the start of a bad header in their error. With enough padding, the guest
/// could make that quote end inside the real value, and the proxy removes only whole values from
/// responses.
const MAX_SCHEME_BYTES: usize = 32;
/// The same limit for a header that also holds a user name, or a list of WebSocket protocols.
const MAX_PADDING_BYTES: usize = 128;
/// The limit on placeholders in one request, so that swapping cannot inflate it without bound.
const MAX_SWAPS: usize = 16;

/// The secrets that are bound to one target. There is at least one.
pub(crate) struct TargetSecrets<'a> {
    pub(super) secrets: Vec<&'a Secret>,
    pub(super) redactions: &'a Arc<Redactions>,
}

/// One header line that holds placeholders.
struct PlaceholderHeader<'a> {
    /// The line's index among all of the request's header lines.
    line: usize,
    name: HeaderName,
    decoded: DecodedHeader,
    found: Vec<FoundPlaceholder<'a>>,
}

impl<'a> TargetSecrets<'a> {
    /// Swaps the real values into the headers of a request that the rules allow, or signs it again
    /// if it is for AWS. Also asks for an uncompressed response. Returns the names of the secrets
    /// used.
    ///
    /// Fails if the request holds another credential, or would send a secret without TLS.
    pub async fn swap_in(
        &self,
        head: &mut request::Parts,
        body: &mut Body,
        scheme: Scheme,
        budget: &BufferBudget,
    ) -> Result<Vec<String>, Refusal> {
        // This adds and removes lines, so it must come before the lines are found by position.
        scrub::prepare_request(&mut head.headers);
        let headers = self.find_placeholder_headers(head)?;
        let used: BTreeSet<_> = headers
            .iter()
            .flat_map(|header| &header.found)
            .map(|found| found.secret.name.clone())
            .collect();
        if scheme == Scheme::Http
            && let Some(name) = used.first()
        {
            return Err(
                Refusal::forbidden(format!("the secret {name} is only sent over TLS"))
                    .hint("use https"),
            );
        }

        let mut signer = None;
        for header in headers {
            match header.aws_signer() {
                Some(account) => signer = Some(account),
                None => {
                    let line = header.line;
                    let swapped = self.swap(header).await?;
                    if let Some(value) = head.headers.values_mut().nth(line) {
                        *value = swapped;
                    }
                }
            }
        }

        // Signing comes last, since the signature covers the other headers.
        if let Some((secret, account)) = signer {
            aws::sign_again(&secret.aws_keys(account).await?, head, body, budget).await?;
        }
        Ok(used.into_iter().collect())
    }

    /// Returns the credential header lines that hold placeholders. Fails on a placeholder in a
    /// credential parameter of the query, or on too many placeholders. Also fails on any other
    /// credential or unknown cookie, unless a secret's `other_credentials` lists the path.
    fn find_placeholder_headers(
        &self,
        head: &request::Parts,
    ) -> Result<Vec<PlaceholderHeader<'a>>, Refusal> {
        let path = RequestPath::parse(head.uri.path());
        let accepts_others = path.is_ok_and(|path| {
            self.secrets
                .iter()
                .any(|secret| secret.spec.accepts_other_credentials(&path))
        });
        let check_other_credential = |place: String| {
            if accepts_others {
                Ok(())
            } else {
                Err(self.other_credential_refusal(&place))
            }
        };

        if let Some((name, value)) = credentials::in_query(head.uri.query().unwrap_or_default()) {
            match self.find(&value).first().map(|found| found.secret) {
                Some(Secret {
                    placeholder: Placeholder::Aws(_),
                    ..
                }) => return Err(aws::unsignable("a presigned URL")),
                Some(secret) => {
                    let reason = format!(
                        "the secret {} is only swapped in headers, not in the query",
                        secret.name
                    );
                    return Err(Refusal::forbidden(reason).hint("send it in Authorization"));
                }
                None => check_other_credential(format!("the query's {name}"))?,
            }
        }

        let mut headers = Vec::new();
        let mut swaps = 0;
        for (line, (name, value)) in head.headers.iter().enumerate() {
            let role = credentials::role(name);
            if name == COOKIE && !self.all_cookies_issued(value) {
                check_other_credential("a cookie".to_owned())?;
            } else if role != Role::Other && !value.is_empty() {
                let decoded = DecodedHeader::new(value.as_bytes());
                let header = PlaceholderHeader {
                    line,
                    name: name.clone(),
                    found: self.find(&decoded.text),
                    decoded,
                };
                if role == Role::Credential && !header.holds_only_placeholders() {
                    check_other_credential(format!("the header {name}"))?;
                }
                for placeholder in header.placeholders() {
                    swaps += header.decoded.text.matches(placeholder).count();
                }
                if !header.found.is_empty() {
                    headers.push(header);
                }
            }
        }

        if swaps > MAX_SWAPS {
            return Err(Refusal::over_limit(format!(
                "the request holds more than {MAX_SWAPS} placeholders"
            )));
        }
        Ok(headers)
    }

    /// Returns the placeholders in `text`.
    fn find(&self, text: &str) -> Vec<FoundPlaceholder<'a>> {
        self.secrets
            .iter()
            .filter_map(|secret| secret.find(text))
            .collect()
    }

    /// Returns whether the secrets' hosts have set every cookie in a `Cookie` line.
    fn all_cookies_issued(&self, line: &HeaderValue) -> bool {
        let mut pairs = line
            .as_bytes()
            .split(|&byte| byte == b';')
            .map(<[u8]>::trim_ascii);
        pairs.all(|pair| {
            pair.is_empty()
                || self
                    .secrets
                    .iter()
                    .any(|secret| secret.cookies.contains(pair))
        })
    }

    /// Returns the refusal for another credential in `place`.
    fn other_credential_refusal(&self, place: &str) -> Refusal {
        let mut names: Vec<_> = self
            .secrets
            .iter()
            .map(|secret| secret.name.as_str())
            .collect();
        names.dedup();
        let names = names.join(" or ");
        Refusal::forbidden(format!("{place} holds a credential other than {names}")).hint(format!(
            "add the path to other_credentials of the secret {names}"
        ))
    }

    /// Returns the header's value with the real values in place of the placeholders. New `Basic`
    /// credentials are registered, to be removed from responses. Fails if the header has too much
    /// other text (see [`MAX_SCHEME_BYTES`]), or a secret is not available.
    async fn swap(&self, header: PlaceholderHeader<'_>) -> Result<HeaderValue, Refusal> {
        let PlaceholderHeader {
            name,
            mut decoded,
            found,
            ..
        } = header;
        let max_other_bytes = if decoded.basic || name == SEC_WEBSOCKET_PROTOCOL {
            MAX_PADDING_BYTES
        } else {
            MAX_SCHEME_BYTES
        };
        let placeholder_bytes: usize = found.iter().map(|found| found.placeholder.len()).sum();
        if decoded.text.len() > placeholder_bytes + max_other_bytes {
            return Err(Refusal::forbidden(format!(
                "the header {name} holds too much beside its placeholder"
            )));
        }

        let original = decoded.encoded();
        for found in found {
            decoded.text = decoded
                .text
                .replace(&found.placeholder, found.real_value().await?.expose());
        }
        if decoded.basic {
            let encoded = decoded.encoded();
            self.redactions.add_basic(&encoded, &original);
            decoded.text = format!("Basic {encoded}");
        }

        let mut value = HeaderValue::try_from(decoded.text)
            .map_err(|_| Refusal::bad_gateway("the secret does not fit in a header"))?;
        // This keeps the value out of HTTP/2's compression table, where compressed sizes could
        // confirm guesses at it.
        value.set_sensitive(true);
        Ok(value)
    }

    /// Swaps the real values out of a response, and remembers its cookies. A 401 invalidates the
    /// cached values of the secrets that the request `used`.
    pub fn scrub_response(
        &self,
        head: &mut response::Parts,
        body: Body,
        used: &[String],
    ) -> Result<Body, Refusal> {
        let body = scrub::scrub_response(head, body, self.redactions)?;
        for secret in &self.secrets {
            secret.cookies.remember(&head.headers);
            if head.status == StatusCode::UNAUTHORIZED && used.contains(&secret.name) {
                secret.invalidate();
            }
        }
        Ok(body)
    }

    /// Returns the scrubber for the WebSocket that follows a `101` with these headers.
    pub fn websocket_scrubber(&self, headers: &HeaderMap) -> Result<WebSocketScrubber, Refusal> {
        WebSocketScrubber::new(headers, Arc::clone(self.redactions))
    }
}

impl<'a> PlaceholderHeader<'a> {
    fn placeholders(&self) -> Vec<&str> {
        self.found
            .iter()
            .map(|found| found.placeholder.as_str())
            .collect()
    }

    /// Returns the AWS secret whose placeholder signed this line. Signing replaces the whole line.
    fn aws_signer(&self) -> Option<(&'a Secret, &'a aws::FakeKeys)> {
        if self.name != AUTHORIZATION {
            return None;
        }
        let secret = self.found.first()?.secret;
        match &secret.placeholder {
            Placeholder::Aws(account) => Some((secret, account)),
            Placeholder::Token(_) | Placeholder::Google(_) | Placeholder::Masked(_) => None,
        }
    }

    /// Returns whether the line holds a placeholder and no other credential.
    fn holds_only_placeholders(&self) -> bool {
        if self.aws_signer().is_some() {
            return true;
        }
        !self.found.is_empty() && !self.decoded.has_other_credential(&self.placeholders())
    }
}
