//! Limits on git pushes, read from git's own protocol (gitprotocol-http(5), gitprotocol-pack(5)).

#![cfg_attr(
    not(test),
    deny(
        clippy::unwrap_used,
        clippy::expect_used,
        clippy::indexing_slicing,
        clippy::panic
    )
)]

use belljar_policy::{GitLimits, RequestPath};
use hyper::header::{CONTENT_ENCODING, CONTENT_TYPE, HeaderValue};
use hyper::http::request;
use hyper::{Method, Response};

use crate::http::{Body, Budget, full};
use crate::refusal::Refusal;

/// Room for about 10,000 refs in one push.
const MAX_COMMAND_BYTES: usize = 2 << 20;
/// The four hex digits that give a packet's length, themselves included.
const LENGTH_BYTES: usize = 4;
const FLUSH: &[u8] = b"0000";
/// The most data that a packet of `side-band-64k` carries.
const BAND_BYTES: usize = 65515;

/// Refuses a request that would change what `limits` protect.
pub(crate) async fn check(
    limits: &GitLimits,
    head: &request::Parts,
    body: &mut Body,
    budget: &Budget,
) -> Result<(), Rejection> {
    let path = RequestPath::parse(head.uri.path())
        .map_err(|error| Refusal::forbidden(error.to_string()))?;
    let path = path.loosest_reading();
    let is_push = path.ends_with("/git-receive-pack");
    let mut query = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
    let announces_push = query.any(|(key, value)| key == "service" && value == "git-receive-pack");
    let writes = !matches!(head.method, Method::GET | Method::HEAD | Method::POST);
    if limits.fetch_only() && (is_push || announces_push || writes) {
        return Err(
            Refusal::forbidden("the policy allows only fetches from this repository").into(),
        );
    }
    if writes && !path.contains("/info/lfs/") {
        return Err(
            Refusal::forbidden("only pushes by git's smart protocol can be checked").into(),
        );
    }
    if !is_push {
        return Ok(());
    }
    if head.headers.contains_key(CONTENT_ENCODING) {
        return Err(Refusal::forbidden("a compressed push cannot be checked").into());
    }
    let mut push = Push::default();
    budget
        .peek(
            body,
            "the list of refs to push",
            MAX_COMMAND_BYTES,
            |bytes| push.read(bytes),
        )
        .await?;
    if !push.complete {
        return Err(malformed().into());
    }
    match push.refs.iter().find(|name| !limits.allows_push(name)) {
        Some(name) => Err(Rejection {
            refusal: Refusal::forbidden(format!("the policy does not allow a push to {name}"))
                .hint("add the ref to the rule's `push` list"),
            report: push.report(limits),
        }),
        None => Ok(()),
    }
}

/// A refusal, with the same in git's words if the client can take it that way.
pub(crate) struct Rejection {
    pub refusal: Refusal,
    pub report: Option<Response<Body>>,
}

impl From<Refusal> for Rejection {
    fn from(refusal: Refusal) -> Self {
        Self {
            refusal,
            report: None,
        }
    }
}

/// The commands that open a push, up to the flush packet before its pack.
#[derive(Default)]
struct Push {
    refs: Vec<String>,
    capabilities: Vec<String>,
    parsed: usize,
    complete: bool,
}

impl Push {
    /// Goes on reading `bytes`, which start as they did at the last call. True at the flush.
    fn read(&mut self, bytes: &[u8]) -> Result<bool, Refusal> {
        while let Some(digits) = bytes.get(self.parsed..self.parsed + LENGTH_BYTES) {
            if digits == FLUSH {
                self.complete = true;
                break;
            }
            let length = digits.iter().try_fold(0, |sum, &digit| {
                Some(sum * 16 + char::from(digit).to_digit(16)? as usize)
            });
            let end = self.parsed
                + length
                    .filter(|&length| length > LENGTH_BYTES)
                    .ok_or_else(malformed)?;
            let Some(line) = bytes.get(self.parsed + LENGTH_BYTES..end) else {
                break;
            };
            self.command(str::from_utf8(line).map_err(|_| malformed())?)?;
            self.parsed = end;
        }
        Ok(self.complete)
    }

    fn command(&mut self, line: &str) -> Result<(), Refusal> {
        let line = line.strip_suffix('\n').unwrap_or(line);
        let (command, capabilities) = line.split_once('\0').unwrap_or((line, ""));
        if self.refs.is_empty() {
            self.capabilities = capabilities.split(' ').map(str::to_owned).collect();
        }
        match command.splitn(3, ' ').collect::<Vec<_>>().as_slice() {
            ["shallow", id] if is_object_id(id) => {}
            [old, new, name] if is_object_id(old) && is_object_id(new) && is_ref_name(name) => {
                self.refs.push((*name).to_owned())
            }
            ["push-cert"] => return Err(Refusal::forbidden("a signed push cannot be checked")),
            _ => return Err(malformed()),
        }
        Ok(())
    }

    /// Git shows a status report ref by ref, where it would show nothing of a 403's body.
    fn report(&self, limits: &GitLimits) -> Option<Response<Body>> {
        let asked = |prefix| {
            self.capabilities
                .iter()
                .any(|name| name.starts_with(prefix))
        };
        let mut report = packet(b"unpack ok\n");
        for name in &self.refs {
            let reason = if limits.allows_push(name) {
                "another ref of this push is not allowed"
            } else {
                "the policy does not allow a push to this ref"
            };
            report.extend(packet(format!("ng {name} belljar: {reason}\n").as_bytes()));
        }
        report.extend(FLUSH);
        if asked("side-band-64k") {
            report = report
                .chunks(BAND_BYTES)
                .flat_map(|part| packet(&[&[1], part].concat()))
                .collect();
            report.extend(FLUSH);
        }
        let mut response = Response::new(full(report));
        let kind = HeaderValue::from_static("application/x-git-receive-pack-result");
        response.headers_mut().insert(CONTENT_TYPE, kind);
        asked("report-status").then_some(response)
    }
}

fn packet(data: &[u8]) -> Vec<u8> {
    [
        format!("{:04x}", data.len() + LENGTH_BYTES).as_bytes(),
        data,
    ]
    .concat()
}

/// SHA-1 or SHA-256, in hex.
fn is_object_id(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Rules out the names that a lax server might read as another ref.
fn is_ref_name(name: &str) -> bool {
    name.len() <= 4096
        && name.starts_with("refs/")
        && !name.contains("..")
        && !name.contains(|c: char| c.is_ascii_control() || c == ' ' || c == '\\')
}

fn malformed() -> Refusal {
    Refusal::forbidden("the push does not follow git's protocol")
}

#[cfg(feature = "fuzz")]
#[path = "git_fuzz.rs"]
pub(crate) mod fuzz;
#[cfg(test)]
#[path = "git_test.rs"]
mod tests;
