//! The parts of a policy that go into a build step's cache key.

use belljar_policy::{Policy, Rule, Sourced};
use serde_json::{Value, json};

/// Describes the policy's secrets, without their values, for a step's cache key.
///
/// Files that were fetched with a login must not reach a sandbox that lacks the login. The
/// [`rules`] are left out, or each new allow rule would invalidate the cache.
pub(super) fn logins(policy: &Policy) -> Value {
    let secrets = policy.secrets.iter();
    secrets
        .map(|(name, secret)| {
            json!([
                name,
                format!("{:?}", secret.source),
                secret.field,
                secret.hosts
            ])
        })
        .collect()
}

/// Describes the network rules, with the system policy's limit on them (its ceiling). They join the
/// cache key of a step that had a connection refused.
///
/// Such a step can still succeed, as `curl … | sh` does, so its result must not be reused under
/// other rules.
pub(super) fn rules(policy: &Policy) -> String {
    let without_origins =
        |rules: &[Sourced<Rule>]| Value::from_iter(rules.iter().map(|rule| json!(rule.value)));
    let network = &policy.network;
    let ceiling = policy
        .ceiling
        .allow
        .as_ref()
        .map(|allow| without_origins(&allow.value));
    json!([
        network.mode,
        without_origins(&network.allow),
        without_origins(&network.deny),
        ceiling
    ])
    .to_string()
}
