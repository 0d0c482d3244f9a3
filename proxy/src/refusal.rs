//! Why the guest does not get what it asked for, in words for both the guest and the user.

use belljar_policy::RuleRef;
use hyper::StatusCode;

use crate::target::Target;

/// A connection or request that goes no further.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{reason}")]
pub(crate) struct Refusal {
    pub status: StatusCode,
    pub reason: String,
    pub rule: Option<String>,
    pub hint: Option<String>,
    /// One more allow rule would have let it through.
    pub no_rule: bool,
}

impl Refusal {
    pub fn new(status: StatusCode, reason: impl Into<String>) -> Self {
        Self {
            status,
            reason: reason.into(),
            rule: None,
            hint: None,
            no_rule: false,
        }
    }

    /// The policy, or one of the proxy's own checks, forbids it.
    pub fn forbidden(reason: impl Into<String>) -> Self {
        Self::new(StatusCode::FORBIDDEN, reason)
    }

    /// A deny rule or the machine's ceiling forbids it.
    pub fn denied(rule: &RuleRef) -> Self {
        let reason = format!("{}; {}", rule.text, rule.origin);
        Self {
            rule: Some(rule.to_string()),
            ..Self::forbidden(reason)
        }
    }

    /// Nothing forbids it, but nothing allows it either.
    pub fn no_rule(reason: impl Into<String>, sandbox: &str, target: &Target) -> Self {
        let mut rule = target.pattern().to_string();
        if rule.starts_with('[') {
            // To a shell, the brackets of an IPv6 literal are a pattern.
            rule = format!("'{rule}'");
        }
        let hint = format!("belljar allow {sandbox} {rule} (or run with --allow {rule})");
        Self {
            no_rule: true,
            ..Self::forbidden(reason).hint(hint)
        }
    }

    /// It is past one of the stated limits.
    pub fn over_limit(reason: impl Into<String>) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, reason)
    }

    /// It was allowed, but failed beyond the proxy.
    pub fn bad_gateway(reason: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_GATEWAY, reason)
    }

    /// It was allowed, but took too long beyond the proxy.
    pub fn timed_out(reason: impl Into<String>) -> Self {
        Self::new(StatusCode::GATEWAY_TIMEOUT, reason)
    }

    /// Adds what the user can do to allow it.
    pub fn hint(mut self, hint: impl Into<String>) -> Self {
        self.hint = Some(hint.into());
        self
    }
}
