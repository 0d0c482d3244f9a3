//! Warns about rules that allow more, or have less effect, than they appear to.
//!
//! The ceiling is the limit that the system policy (`/etc/belljar/policy.toml`) sets on what any
//! other policy file or flag may allow. A narrowed rule is limited to some requests, for example by
//! method or path. A tunnel passes TLS through without inspection.

use super::{Notice, NoticeKind};
use crate::network_rules::RuleIndex;
use crate::{
    HostName, HostPattern, Hosts, Layer, Method, NetworkRules, Policy, Ports, Sourced, Verdict,
};

/// The list of "open" hosts, on which anyone can receive data.
const OPEN_HOSTS: &str = include_str!("../../presets/open-hosts.txt");

/// Returns all warnings about `policy`.
pub(super) fn collect(policy: &Policy) -> Vec<Notice> {
    let mut notices = Vec::new();
    warn_about_open_hosts(policy, &mut notices);
    warn_about_ineffective_limits(policy, &mut notices);
    if policy.ceiling.allow.is_some() || !policy.network.tunnel.is_empty() {
        let rules = NetworkRules::new(policy);
        warn_about_rules_above_ceiling(policy, &rules, &mut notices);
        warn_about_unused_tunnels(policy, &rules, &mut notices);
    }
    notices
}

/// Returns one host and port that `pattern` matches, with which the rules can be queried. A
/// wildcard becomes the made-up label `_any`. A warning that tests only this example can miss other
/// hosts of the pattern.
fn example_endpoint(pattern: &HostPattern) -> Option<(HostName, u16)> {
    let host = match &pattern.hosts {
        Hosts::Exact(name) => name.clone(),
        Hosts::Subdomains(name) => format!("_any.{name}").parse().ok()?,
        Hosts::Range(range) => range.addr().into(),
        Hosts::Any => "_any".parse().ok()?,
    };
    let port = match pattern.ports {
        Ports::One(port) | Ports::Range(port, _) => port,
        Ports::Unstated | Ports::Any => 443,
    };
    Some((host, port))
}

/// Parses [`OPEN_HOSTS`]. Each host comes with whether even a `GET` can leak data to it.
fn listed_open_hosts() -> impl Iterator<Item = (Hosts, bool)> {
    let lines = OPEN_HOSTS.lines().filter(|line| !line.starts_with('#'));
    lines.filter_map(|line| {
        let (kind, host) = line.split_once(' ')?;
        Some((host.parse::<HostPattern>().ok()?.hosts, kind == "any"))
    })
}

/// Warns about allow rules that let the sandbox send data to a host where anyone can receive it.
/// Rules with `paths` or `repos` are skipped.
fn warn_about_open_hosts(policy: &Policy, notices: &mut Vec<Notice>) {
    if policy.network.allow.is_empty() {
        return;
    }
    let open: Vec<_> = listed_open_hosts().collect();
    let download_methods = Method::get_and_head();
    // On a secret's hosts, the proxy refuses anyone else's credentials.
    let has_secret = |hosts: &Hosts| {
        policy
            .secrets
            .values()
            .flat_map(|secret| &secret.hosts)
            .any(|bound| bound.hosts.covers(hosts))
    };

    for Sourced {
        value: rule,
        origin,
    } in &policy.network.allow
    {
        if rule.paths.is_some() || rule.repos.is_some() {
            continue;
        }
        let hosts = &rule.host.hosts;
        let allows_uploads = rule.methods.as_ref().is_none_or(|methods| {
            methods
                .iter()
                .any(|method| !download_methods.contains(method))
        });
        // `None` if the rule covers no open host.
        let leaks_on_get = open
            .iter()
            .filter(|(listed, _)| hosts.covers(listed))
            .map(|&(_, leaks_on_get)| leaks_on_get)
            .max();

        let advice = match hosts {
            Hosts::Any => "Name the hosts that are needed; `--mode learn` finds them",
            Hosts::Subdomains(name) if !name.as_str().contains('.') && is_public_tld(name) => {
                "Name the hosts that are needed"
            }
            _ => match leaks_on_get {
                Some(true) => "Name only the hosts or `paths` that are yours",
                Some(false) if allows_uploads && !has_secret(hosts) => {
                    "Narrow it with `methods`, `paths` or `repos`, or bind your own secret to it"
                }
                _ => continue,
            },
        };
        let text = format!(
            "anyone can receive data on {}, so the sandbox can leak there. {advice}",
            rule.host
        );
        notices.push(Notice::new(NoticeKind::Warning, origin, text));
    }
}

/// Returns whether anyone could register a name under this top-level domain. That is assumed for
/// all but the well-known private and reserved ones.
fn is_public_tld(name: &HostName) -> bool {
    ![
        "corp",
        "example",
        "home",
        "internal",
        "invalid",
        "lan",
        "local",
        "localhost",
        "test",
    ]
    .contains(&name.as_str())
}

/// Warns about a narrowed allow rule whose host another rule allows without limits. Allow rules are
/// additive, so the narrowed rule then limits nothing. The system policy's rules and the rules for
/// package indexes are skipped.
fn warn_about_ineffective_limits(policy: &Policy, notices: &mut Vec<Notice>) {
    let (narrowed, wide): (Vec<_>, Vec<_>) = policy
        .network
        .allow
        .iter()
        .partition(|rule| rule.value.is_narrowed());
    if narrowed.is_empty() || wide.is_empty() {
        return;
    }
    let wide = RuleIndex::with_web_ports(wide.into_iter().cloned());
    for rule in narrowed {
        if rule.origin.layer == Layer::Machine || rule.value.index.is_some() {
            continue;
        }
        let Some((host, port)) = example_endpoint(&rule.value.host) else {
            continue;
        };
        if let Some(wider) = wide.for_connection(&host, port).next() {
            let text = format!(
                "the limits on {} have no effect, because `allow {}` ({}) allows every request there",
                rule.value.host, wider.value, wider.origin
            );
            notices.push(Notice::new(NoticeKind::Warning, &rule.origin, text));
        }
    }
}

/// Warns about allow rules and secrets whose hosts the ceiling denies.
fn warn_about_rules_above_ceiling(
    policy: &Policy,
    rules: &NetworkRules,
    notices: &mut Vec<Notice>,
) {
    let Some(ceiling) = &policy.ceiling.allow else {
        return;
    };
    let allows = policy
        .network
        .allow
        .iter()
        .map(|rule| (&rule.value.host, &rule.origin));
    let secrets = policy
        .secrets
        .values()
        .flat_map(|secret| secret.hosts.iter().map(|host| (host, &secret.origin)));
    for (pattern, origin) in allows.chain(secrets) {
        if let Some((host, port)) = example_endpoint(pattern)
            && matches!(rules.connect(&host, port), Verdict::Deny(rule) if rule.origin == ceiling.origin)
        {
            let text = format!(
                "{pattern} exceeds what the system policy allows ({}), so that part is still denied",
                ceiling.origin
            );
            notices.push(Notice::new(NoticeKind::Ceiling, origin, text));
        }
    }
}

/// Warns about `tunnel` entries whose host must be inspected, or is not allowed.
fn warn_about_unused_tunnels(policy: &Policy, rules: &NetworkRules, notices: &mut Vec<Notice>) {
    for Sourced {
        value: pattern,
        origin,
    } in &policy.network.tunnel
    {
        let Some((host, port)) = example_endpoint(pattern) else {
            continue;
        };
        let reason = match rules.connect(&host, port) {
            Verdict::Allow(allowed) if allowed.narrowed => {
                "is not used: a secret or a narrowed rule there needs TLS to be inspected"
            }
            Verdict::NoRule
                if matches!(pattern.hosts, Hosts::Exact(_))
                    && policy
                        .network
                        .allow
                        .iter()
                        .all(|rule| !rule.value.host.hosts.matches(&host)) =>
            {
                "allows nothing by itself: allow the host too"
            }
            _ => continue,
        };
        notices.push(Notice::new(
            NoticeKind::Warning,
            origin,
            format!("tunnel {pattern} {reason}"),
        ));
    }
}
