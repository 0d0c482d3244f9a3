//! The error that the guest and the user see when a connection or request is refused or fails.

use belljar_policy::RuleRef;
use hyper::StatusCode;

use crate::target::Target;

/// The reason why a connection or request is not forwarded.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{reason}")]
pub(crate) struct Refusal {
    pub status: StatusCode,
    pub reason: String,
    /// The rule that caused the refusal, if one did.
    pub rule: Option<String>,
    /// How the user can allow the traffic.
    pub hint: Option<String>,
    /// Whether one more allow rule would have let the traffic through.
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

    /// Returns a 403: the policy, or one of the proxy's own checks, forbids the traffic.
    pub fn forbidden(reason: impl Into<String>) -> Self {
        Self::new(StatusCode::FORBIDDEN, reason)
    }

    /// Returns a 403 that names the deny rule, or the system policy's limit, which forbids the
    /// traffic.
    pub fn denied(rule: &RuleRef) -> Self {
        let reason = format!("{}; {}", rule.text, rule.origin);
        Self {
            rule: Some(rule.to_string()),
            ..Self::forbidden(reason)
        }
    }

    /// Returns a 403 for traffic that no rule matches, with a hint on how to allow it.
    pub fn no_rule(reason: impl Into<String>, sandbox: &str, target: &Target) -> Self {
        let mut rule = target.pattern().to_string();
        if rule.starts_with('[') {
            // A shell would read the brackets of an IPv6 address as a glob.
            rule = format!("'{rule}'");
        }
        let hint = format!("belljar allow {sandbox} {rule} (or run with --allow {rule})");
        Self {
            no_rule: true,
            ..Self::forbidden(reason).hint(hint)
        }
    }

    /// Returns a 503: the guest has exceeded a limit.
    pub fn over_limit(reason: impl Into<String>) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, reason)
    }

    /// Returns a 502: the traffic was allowed, but something outside the proxy failed.
    pub fn bad_gateway(reason: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_GATEWAY, reason)
    }

    /// Returns a 504: the traffic was allowed, but something outside the proxy timed out.
    pub fn timed_out(reason: impl Into<String>) -> Self {
        Self::new(StatusCode::GATEWAY_TIMEOUT, reason)
    }

    /// Returns whether the traffic was allowed, and failed outside the proxy.
    pub fn is_failure(&self) -> bool {
        matches!(
            self.status,
            StatusCode::BAD_GATEWAY | StatusCode::GATEWAY_TIMEOUT
        )
    }

    /// Adds a hint that tells the user how to allow the traffic.
    pub fn hint(mut self, hint: impl Into<String>) -> Self {
        self.hint = Some(hint.into());
        self
    }
}
