//! The parts of a policy that go into a build step's cache key.

use belljar_policy::{Policy, Rule, Sourced};
use serde_json::{Value, json};

/// The part of a policy that belongs in a step's cache key.
///
/// What a login fetched must not reach a sandbox that lacks the login. The [`rules`] are left out,
/// or each `--allow` would install everything again.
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

/// What decides whether a connection is refused. A step that met a refusal is cached under this too.
///
/// It may well have succeeded, as `curl … | sh` does, and other rules must not inherit its result.
pub(super) fn rules(policy: &Policy) -> String {
    let bare =
        |rules: &[Sourced<Rule>]| Value::from_iter(rules.iter().map(|rule| json!(rule.value)));
    let network = &policy.network;
    let ceiling = policy
        .ceiling
        .allow
        .as_ref()
        .map(|allow| bare(&allow.value));
    json!([
        network.mode,
        bare(&network.allow),
        bare(&network.deny),
        ceiling
    ])
    .to_string()
}
