//! One record of the audit log, and the notice that the user sees for it.

use hyper::StatusCode;
use hyper::http::request;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::refusal::Refusal;
use crate::target::Target;

/// What a record is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Kind {
    /// A connection whose requests the proxy did not see.
    Connect,
    /// An HTTP request.
    Request,
    /// A connection to a port that the user opened on the host's loopback.
    Port,
    /// A DNS query for records other than addresses.
    Lookup,
    /// The end of a connection to a server, with the bytes that crossed it.
    Close,
    /// Allowed traffic that failed outside the proxy.
    Error,
    /// The guest exceeded a limit.
    Limit,
    /// A placeholder (the guest's fake value for a secret) or a decoy (a fake credential) was sent
    /// to a host that should not get it.
    Leak,
    /// A request for a signature from the host's SSH agent.
    Ssh,
    /// The user added a rule to the running sandbox.
    Rule,
    /// A kind that a newer belljar wrote.
    #[serde(other)]
    Unknown,
}

/// What the proxy did.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Decision {
    /// The proxy let the traffic through.
    Allow,
    /// The proxy refused the traffic.
    Deny,
    /// The proxy is waiting for the user's answer.
    Hold,
}

/// One event. It never holds a secret, a header or a query string.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Record {
    /// The time of the event.
    pub time: Timestamp,
    /// The kind of event.
    pub kind: Kind,
    /// What the proxy did.
    pub decision: Decision,
    /// The name that the guest dialled.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    /// The port that the guest dialled.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    /// The request's method, or the type of the records in a DNS query.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub method: Option<String>,
    /// The request's path, without its query.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    /// The rule that decided.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rule: Option<String>,
    /// Whether no rule allows the traffic. The mode or the user may still have let it through.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub no_rule: bool,
    /// Whether the proxy made this request itself, to get an access token for a secret.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub by_host: bool,
    /// Why the traffic was refused, or failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// How the user can allow the traffic.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hint: Option<String>,
    /// The names of the secrets that were swapped in, or of the one that leaked.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub secrets: Vec<String>,
    /// The number to pass to [`Proxy::answer`](crate::Proxy::answer), if the traffic is held.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub question: Option<u64>,
    /// Bytes that left the host, TLS included.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sent: Option<u64>,
    /// Bytes that the server sent back.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub received: Option<u64>,
}

impl Record {
    /// Returns a record with the current time and no optional fields.
    pub fn new(kind: Kind, decision: Decision) -> Self {
        Self {
            time: Timestamp::now(),
            kind,
            decision,
            host: None,
            port: None,
            method: None,
            path: None,
            rule: None,
            no_rule: false,
            by_host: false,
            reason: None,
            hint: None,
            secrets: Vec::new(),
            question: None,
            sent: None,
            received: None,
        }
    }

    /// Returns a record of allowed traffic to `target`.
    pub(crate) fn at(kind: Kind, target: &Target) -> Self {
        Self {
            host: Some(target.host.bracketed()),
            port: Some(target.port),
            ..Self::new(kind, Decision::Allow)
        }
    }

    /// Returns a record of an allowed request.
    pub(crate) fn request(target: &Target, head: &request::Parts) -> Self {
        Self {
            method: Some(head.method.to_string()),
            path: Some(head.uri.path().to_owned()),
            ..Self::at(Kind::Request, target)
        }
    }

    /// Returns this record of an attempt, with `refusal` as its outcome. The refusal's status sets
    /// the kind: 502 and 504 mean allowed traffic that failed, and 503 means a limit.
    pub(crate) fn refused(self, refusal: &Refusal) -> Self {
        let (kind, decision) = match refusal.status {
            _ if refusal.is_failure() => (Kind::Error, Decision::Allow),
            StatusCode::SERVICE_UNAVAILABLE => (Kind::Limit, Decision::Deny),
            _ => (self.kind, Decision::Deny),
        };
        Self {
            kind,
            decision,
            rule: refusal.rule.clone(),
            reason: Some(refusal.reason.clone()),
            hint: refusal.hint.clone(),
            no_rule: refusal.no_rule,
            ..self
        }
    }

    /// Returns `host:port`, escaped for printing. For a record with no host, returns "the SSH
    /// agent" or "the network".
    pub fn place(&self) -> String {
        let unnamed = if self.kind == Kind::Ssh {
            "the SSH agent"
        } else {
            "the network"
        };
        let host = printable(self.host.as_deref().unwrap_or(unnamed));
        match self.port {
            Some(port) => format!("{host}:{port}"),
            None => host,
        }
    }

    /// Returns the line to show the user for a refusal, hold, failure or leak, escaped for
    /// printing. Every repeat of an event gives the same line, so repeats are easy to drop. Returns
    /// `None` for any other allowed traffic.
    pub fn notice(&self) -> Option<String> {
        let place = self.place();
        let reason = self.reason.as_deref().unwrap_or("no reason recorded");
        let hint = |label| match &self.hint {
            Some(hint) => format!(". {label}: {hint}"),
            None => String::new(),
        };
        let line = match (self.kind, self.decision) {
            (Kind::Leak, _) if self.hint.is_some() => format!(
                "{reason} was sent to {place}, a host that the guest chose{}",
                hint("If the real value belongs there")
            ),
            (Kind::Leak, _) => format!("leak: {reason} was sent to {place}"),
            (Kind::Error, _) => format!("the connection to {place} failed ({reason})"),
            (_, Decision::Deny) => format!("blocked {place} ({reason}){}", hint("To allow it")),
            (_, Decision::Hold) => format!("holding {place} ({reason}){}", hint("To answer")),
            (_, Decision::Allow) => return None,
        };
        Some(printable(&line))
    }
}

/// Escapes everything but printable ASCII, so that a guest's text cannot act on a terminal.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            ' '..='~' => shown.push(c),
            _ => shown.extend(c.escape_default()),
        }
    }
    shown
}
