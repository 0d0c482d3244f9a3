//! Points out rules that are wider, or do less, than they look.

use super::{Notice, NoticeKind};
use crate::network_rules::RuleIndex;
use crate::{
    HostName, HostPattern, Hosts, Layer, Method, NetworkRules, Policy, Ports, Rule, Sourced,
    Verdict,
};

const OPEN_HOSTS: &str = include_str!("../../presets/open-hosts.txt");

pub(super) fn about(policy: &Policy) -> Vec<Notice> {
    let mut notices = Vec::new();
    open_hosts(policy, &mut notices);
    lifted_limits(policy, &mut notices);
    if policy.ceiling.allow.is_some() || !policy.network.tunnel.is_empty() {
        let rules = NetworkRules::new(policy);
        over_the_ceiling(policy, &rules, &mut notices);
        idle_tunnels(policy, &rules, &mut notices);
    }
    notices
}

/// One host and port that `pattern` covers, to put to the rules.
fn sample(pattern: &HostPattern) -> Option<(HostName, u16)> {
    let host = match &pattern.hosts {
        Hosts::Exact(name) => name.clone(),
        Hosts::Below(name) => format!("_any.{name}").parse().ok()?,
        Hosts::Range(range) => range.addr().into(),
        Hosts::Any => "_any".parse().ok()?,
    };
    Some((
        host,
        if let Ports::One(port) | Ports::Range(port, _) = pattern.ports {
            port
        } else {
            443
        },
    ))
}

/// Each host of the list, and whether even a `GET` reaches a stranger there.
fn listed_open_hosts() -> impl Iterator<Item = (Hosts, bool)> {
    OPEN_HOSTS.lines().filter_map(|line| {
        let (kind, host) = line.split_once(' ').filter(|(kind, _)| *kind != "#")?;
        Some((host.parse::<HostPattern>().ok()?.hosts, kind == "any"))
    })
}

fn open_hosts(policy: &Policy, notices: &mut Vec<Notice>) {
    if policy.network.allow.is_empty() {
        return;
    }
    let open: Vec<_> = listed_open_hosts().collect();
    let downloads = Method::get_and_head();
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
        let uploads = rule
            .methods
            .as_ref()
            .is_none_or(|methods| methods.iter().any(|method| !downloads.contains(method)));
        let advice = match hosts {
            Hosts::Any => "Name the hosts that are needed; `--mode learn` finds them",
            Hosts::Below(name) if !name.as_str().contains('.') && is_public_ending(name) => {
                "Name the hosts that are needed"
            }
            _ => match open
                .iter()
                .filter(|(listed, _)| hosts.covers(listed))
                .map(|&(_, any)| any)
                .max()
            {
                Some(true) => "Name only the hosts or `paths` that are yours",
                Some(false) if uploads && !has_secret(hosts) => {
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

/// Whether anyone could register a name under this top-level domain.
fn is_public_ending(name: &HostName) -> bool {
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

/// Allows add up, so a narrowed rule beside a wide one limits nothing.
fn lifted_limits(policy: &Policy, notices: &mut Vec<Notice>) {
    let (narrowed, wide): (Vec<_>, Vec<_>) = policy
        .network
        .allow
        .iter()
        .partition(|rule| rule.value.is_narrowed());
    if narrowed.is_empty() || wide.is_empty() {
        return;
    }
    let wide = RuleIndex::of_allows(wide.into_iter().cloned());
    let is_ceiling = |rule: &Sourced<Rule>| rule.origin.layer == Layer::Machine;
    for rule in narrowed
        .into_iter()
        .filter(|rule| !is_ceiling(rule) && rule.value.index.is_none())
    {
        let Some((host, port)) = sample(&rule.value.host) else {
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

fn over_the_ceiling(policy: &Policy, rules: &NetworkRules, notices: &mut Vec<Notice>) {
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
        if let Some((host, port)) = sample(pattern)
            && matches!(rules.connect(&host, port), Verdict::Deny(rule) if rule.origin == ceiling.origin)
        {
            let text = format!(
                "{pattern} goes beyond what this machine allows ({}), and that part stays closed",
                ceiling.origin
            );
            notices.push(Notice::new(NoticeKind::Ceiling, origin, text));
        }
    }
}

fn idle_tunnels(policy: &Policy, rules: &NetworkRules, notices: &mut Vec<Notice>) {
    for Sourced {
        value: pattern,
        origin,
    } in &policy.network.tunnel
    {
        let Some((host, port)) = sample(pattern) else {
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
