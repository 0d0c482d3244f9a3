//! A request to a host that has secrets: ours are swapped in, and other people's are refused.

use std::collections::BTreeSet;
use std::sync::Arc;

use belljar_policy::RequestPath;
use hyper::StatusCode;
use hyper::header::{
    AUTHORIZATION, COOKIE, HeaderMap, HeaderName, HeaderValue, SEC_WEBSOCKET_PROTOCOL,
};
use hyper::http::{request, response};

use super::aws;
use super::credentials::{self, Presented, Role};
use super::secret::{Form, Found, Secret};
use crate::http::{Body, Budget};
use crate::refusal::Refusal;
use crate::scrub::{self, Redactions, WebSocketScrubber};
use crate::upstream::Scheme;

/// What a header may hold beside a placeholder: a scheme, or else a user name or other protocols.
/// A server that quotes the start of a bad header could be made to cut a padded value short, and
/// part of a value is not swapped out.
const MAX_SCHEME_BYTES: usize = 32;
const MAX_PADDING_BYTES: usize = 128;
/// How many placeholders one request may carry, so that swapping cannot inflate it without bound.
const MAX_SWAPS: usize = 16;

/// The secrets that are bound to one target. There is at least one.
pub(crate) struct Bound<'a> {
    pub(super) secrets: Vec<&'a Secret>,
    pub(super) redactions: &'a Arc<Redactions>,
}

/// One header line that holds placeholders.
struct Carrier<'a> {
    /// Its place among all of the request's lines.
    line: usize,
    name: HeaderName,
    presented: Presented,
    found: Vec<Found<'a>>,
}

impl<'a> Bound<'a> {
    /// Puts the real values into a request that the rules allow, and returns their names.
    pub async fn authorize(
        &self,
        head: &mut request::Parts,
        body: &mut Body,
        scheme: Scheme,
        budget: &Budget,
    ) -> Result<Vec<String>, Refusal> {
        let carriers = self.carriers(head)?;
        let used: BTreeSet<_> = carriers
            .iter()
            .flat_map(|carrier| &carrier.found)
            .map(|found| found.secret.name.clone())
            .collect();
        if let Some(name) = used.first().filter(|_| scheme == Scheme::Http) {
            return Err(
                Refusal::forbidden(format!("the secret {name} is only sent over TLS"))
                    .hint("use https"),
            );
        }
        scrub::prepare_request(&mut head.headers);
        let mut signer = None;
        for carrier in carriers {
            match carrier.aws() {
                Some(account) => signer = Some(account),
                None => {
                    let line = carrier.line;
                    let swapped = self.swap(carrier).await?;
                    head.headers
                        .values_mut()
                        .skip(line)
                        .take(1)
                        .for_each(|value| *value = swapped.clone());
                }
            }
        }
        // Last, since the signature covers the other headers.
        if let Some((secret, account)) = signer {
            aws::sign_again(&secret.keys(account).await?, head, body, budget).await?;
        }
        Ok(used.into_iter().collect())
    }

    /// Finds our placeholders, and refuses the request if it holds any other credential.
    fn carriers(&self, head: &request::Parts) -> Result<Vec<Carrier<'a>>, Refusal> {
        let path = RequestPath::parse(head.uri.path());
        let excepted = path.is_ok_and(|path| {
            self.secrets
                .iter()
                .any(|secret| secret.spec.accepts_other_credentials(&path))
        });
        let foreign = |place: String| {
            if excepted {
                Ok(())
            } else {
                Err(self.foreign(&place))
            }
        };

        if let Some((name, value)) = credentials::in_query(head.uri.query().unwrap_or_default()) {
            match self.find(&value).first().map(|found| found.secret) {
                Some(Secret {
                    form: Form::Aws(_), ..
                }) => return Err(aws::unsignable("a presigned URL")),
                Some(secret) => {
                    let reason = format!(
                        "the secret {} is only swapped in headers, not in the query",
                        secret.name
                    );
                    return Err(Refusal::forbidden(reason).hint("send it in Authorization"));
                }
                None => foreign(format!("the query's {name}"))?,
            }
        }
        let mut carriers = Vec::new();
        let mut swaps = 0;
        for (line, (name, value)) in head.headers.iter().enumerate() {
            let role = credentials::role(name);
            if name == COOKIE && !self.issued(value) {
                foreign("a cookie".to_owned())?;
            } else if role != Role::Other && !value.is_empty() {
                let presented = Presented::new(value.as_bytes());
                let carrier = Carrier {
                    line,
                    name: name.clone(),
                    found: self.find(&presented.text),
                    presented,
                };
                if role == Role::Credential && !carrier.is_ours() {
                    foreign(format!("the header {name}"))?;
                }
                swaps += carrier
                    .placeholders()
                    .iter()
                    .map(|ours| carrier.presented.text.matches(ours).count())
                    .sum::<usize>();
                carriers.extend(Some(carrier).filter(|carrier| !carrier.found.is_empty()));
            }
        }
        if swaps > MAX_SWAPS {
            return Err(Refusal::over_limit(format!(
                "the request holds more than {MAX_SWAPS} placeholders"
            )));
        }
        Ok(carriers)
    }

    fn find(&self, text: &str) -> Vec<Found<'a>> {
        self.secrets
            .iter()
            .filter_map(|secret| secret.find(text))
            .collect()
    }

    /// Whether these hosts set every cookie of a `Cookie` line.
    fn issued(&self, line: &HeaderValue) -> bool {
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

    fn foreign(&self, place: &str) -> Refusal {
        let names: Vec<_> = self
            .secrets
            .iter()
            .map(|secret| secret.name.as_str())
            .collect();
        let names = names.join(" or ");
        Refusal::forbidden(format!("{place} holds a credential other than {names}")).hint(format!(
            "add the path to other_credentials of the secret {names}"
        ))
    }

    async fn swap(&self, carrier: Carrier<'_>) -> Result<HeaderValue, Refusal> {
        let Carrier {
            name,
            mut presented,
            found,
            ..
        } = carrier;
        let is_roomy = presented.basic || name == SEC_WEBSOCKET_PROTOCOL;
        let ours: usize = found.iter().map(|found| found.placeholder.len()).sum();
        if presented.text.len()
            > ours
                + if is_roomy {
                    MAX_PADDING_BYTES
                } else {
                    MAX_SCHEME_BYTES
                }
        {
            return Err(Refusal::forbidden(format!(
                "the header {name} holds too much beside its placeholder"
            )));
        }
        let original = presented.encoded();
        for found in found {
            presented.text = presented
                .text
                .replace(&found.placeholder, found.real().await?.expose());
        }
        if presented.basic {
            let encoded = presented.encoded();
            self.redactions.add_basic(&encoded, &original);
            presented.text = format!("Basic {encoded}");
        }
        let mut value = HeaderValue::try_from(presented.text)
            .map_err(|_| Refusal::bad_gateway("the secret does not fit in a header"))?;
        // Keeps it out of HTTP/2's compression table, where its size would show guesses at it.
        value.set_sensitive(true);
        Ok(value)
    }

    /// Swaps the real values out of the response to a request that carried the secrets `used`.
    pub fn protect(
        &self,
        head: &mut response::Parts,
        body: Body,
        used: &[String],
    ) -> Result<Body, Refusal> {
        let body = scrub::scrub_response(head, body, self.redactions)?;
        for secret in &self.secrets {
            secret.cookies.note(&head.headers);
            if head.status == StatusCode::UNAUTHORIZED && used.contains(&secret.name) {
                secret.expire();
            }
        }
        Ok(body)
    }

    /// The same for what follows a `101` with these headers.
    pub fn protect_websocket(&self, headers: &HeaderMap) -> Result<WebSocketScrubber, Refusal> {
        WebSocketScrubber::new(headers, Arc::clone(self.redactions))
    }
}

impl<'a> Carrier<'a> {
    fn placeholders(&self) -> Vec<&str> {
        self.found
            .iter()
            .map(|found| found.placeholder.as_str())
            .collect()
    }

    /// The AWS account that signed this line. All of the line is then replaced.
    fn aws(&self) -> Option<(&'a Secret, &'a aws::Aws)> {
        let secret = self
            .found
            .first()
            .filter(|_| self.name == AUTHORIZATION)?
            .secret;
        match &secret.form {
            Form::Aws(account) => Some((secret, account)),
            Form::Token(_) | Form::Google(_) => None,
        }
    }

    fn is_ours(&self) -> bool {
        self.aws().is_some()
            || !(self.found.is_empty() || self.presented.has_more_than(&self.placeholders()))
    }
}
