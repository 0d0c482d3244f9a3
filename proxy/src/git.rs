//! Enforces a rule's limits on git pushes.
//!
//! Over HTTP, a push is a `POST` to `REPO/git-receive-pack` (gitprotocol-http(5)). Its body is a
//! series of packets, each of which starts with its length as four hex digits
//! (gitprotocol-pack(5)). Each packet holds a command, `OLD-ID NEW-ID REF`, and the first also
//! lists the client's capabilities after a NUL. The flush packet, `0000`, ends the commands, and
//! the pack of objects follows.
//!
//! The proxy buffers only the commands, and checks each ref against the rule. If all are allowed,
//! the body is forwarded unchanged. A push that cannot be parsed is refused.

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

use crate::http::{Body, BufferBudget, full};
use crate::refusal::Refusal;

/// Room for about 10,000 refs in one push.
const MAX_COMMAND_BYTES: usize = 2 << 20;
/// The four hex digits that give a packet's length, themselves included.
const LENGTH_BYTES: usize = 4;
const FLUSH: &[u8] = b"0000";
/// The maximum data in one packet of `side-band-64k`, the multiplexed format for replies.
const MAX_SIDE_BAND_BYTES: usize = 65515;

/// Fails if the request would change a ref or repository that `limits` protect, or is a write that
/// cannot be checked, such as a compressed or signed push. For a push, this waits for the commands
/// at the start of `body`, and puts them back for forwarding.
pub(crate) async fn check(
    limits: &GitLimits,
    head: &request::Parts,
    body: &mut Body,
    budget: &BufferBudget,
) -> Result<(), Rejection> {
    let path = RequestPath::parse(head.uri.path())
        .map_err(|error| Refusal::forbidden(error.to_string()))?;
    let path = path.loose_form();
    let is_push = path.ends_with("/git-receive-pack");
    let mut query = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
    let announces_push = query.any(|(key, value)| key == "service" && value == "git-receive-pack");
    let is_other_write = !matches!(head.method, Method::GET | Method::HEAD | Method::POST);

    if limits.fetch_only() && (is_push || announces_push || is_other_write) {
        return Err(
            Refusal::forbidden("the policy allows only fetches from this repository").into(),
        );
    }
    // Git LFS uploads large files with `PUT`, which changes no ref.
    if is_other_write && !path.contains("/info/lfs/") {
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
            report: push.status_report(limits),
        }),
        None => Ok(()),
    }
}

/// A refusal, with a status report in git's protocol if the client asked for one.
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

/// An incremental parser for the commands at the start of a push.
#[derive(Default)]
struct Push {
    refs: Vec<String>,
    capabilities: Vec<String>,
    /// How many bytes have been parsed.
    parsed: usize,
    /// Whether the flush packet has been reached.
    complete: bool,
}

impl Push {
    /// Continues parsing, and returns whether the commands are complete. `bytes` is the whole body
    /// so far, including what earlier calls were given. Fails on a malformed command, or a signed
    /// push.
    fn read(&mut self, bytes: &[u8]) -> Result<bool, Refusal> {
        while let Some(digits) = bytes.get(self.parsed..self.parsed + LENGTH_BYTES) {
            if digits == FLUSH {
                self.complete = true;
                break;
            }
            let length = parse_hex(digits).ok_or_else(malformed)?;
            if length <= LENGTH_BYTES {
                return Err(malformed());
            }

            let end = self.parsed + length;
            let Some(line) = bytes.get(self.parsed + LENGTH_BYTES..end) else {
                break;
            };
            self.parse_command(str::from_utf8(line).map_err(|_| malformed())?)?;
            self.parsed = end;
        }
        Ok(self.complete)
    }

    /// Parses one command, and stores the ref that it changes. The first command also sets the
    /// capabilities. A `shallow` line changes no ref, and is skipped.
    fn parse_command(&mut self, line: &str) -> Result<(), Refusal> {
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

    /// Returns a status report that rejects each ref, or `None` if the client did not ask for
    /// reports. Git prints such a report, but would not print the body of a 403.
    fn status_report(&self, limits: &GitLimits) -> Option<Response<Body>> {
        let has_capability = |prefix| {
            self.capabilities
                .iter()
                .any(|name| name.starts_with(prefix))
        };
        if !has_capability("report-status") {
            return None;
        }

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

        // In this format, each packet starts with a channel number. Channel 1 carries data.
        if has_capability("side-band-64k") {
            report = report
                .chunks(MAX_SIDE_BAND_BYTES)
                .flat_map(|part| packet(&[&[1], part].concat()))
                .collect();
            report.extend(FLUSH);
        }

        let mut response = Response::new(full(report));
        let kind = HeaderValue::from_static("application/x-git-receive-pack-result");
        response.headers_mut().insert(CONTENT_TYPE, kind);
        Some(response)
    }
}

/// Parses hex digits. Unlike `from_str_radix`, this accepts no sign.
fn parse_hex(digits: &[u8]) -> Option<usize> {
    let mut value = 0;
    for &digit in digits {
        value = value * 16 + char::from(digit).to_digit(16)? as usize;
    }
    Some(value)
}

/// Returns `data` with its length prefix.
fn packet(data: &[u8]) -> Vec<u8> {
    [
        format!("{:04x}", data.len() + LENGTH_BYTES).as_bytes(),
        data,
    ]
    .concat()
}

/// Returns whether `text` is a SHA-1 or SHA-256 hash in hex.
fn is_object_id(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Returns whether `name` is a full ref name that even a lax server cannot read as another ref. The
/// length limit is Linux's limit for a path.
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
