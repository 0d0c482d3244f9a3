//! Decides whether a connection or an HTTP request is allowed. The proxy and `belljar policy check`
//! both use this module.
//!
//! Deny rules are checked first, then the ceiling, then the allow rules and the hosts of secrets.
//!
//! The ceiling is the limit that the system policy (`/etc/belljar/policy.toml`) sets on what any
//! other policy file or flag may allow. A narrowed rule has a limit that only HTTP inspection can
//! enforce, such as methods or paths. A tunnel passes TLS through without inspection.

mod index;
#[cfg(test)]
mod rules_test;

use std::collections::HashSet;
use std::fmt;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

pub(crate) use self::index::RuleIndex;
use crate::network::{
    GitLimits, HostName, HostPattern, Hosts, PathPattern, Ports, RefPattern, RequestPath, Rule,
    WEB_PORTS,
};
use crate::packages::{Download, IndexKind};
use crate::{Layer, Origin, Policy, Sourced};

const HTTPS_PORT: u16 = 443;
/// The maximum number of download locations that package indexes may add to one sandbox.
const MAX_DOWNLOADS: usize = 10_000;
/// The text that replaces the file name in the origin of a download's rule. It also marks such a
/// rule, so that [`NetworkRules::add_download`] can recognise a download's redirect.
const DOWNLOAD_ORIGIN: &str = "named by a package index";

/// Identifies the rule that caused a verdict.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RuleRef {
    /// The rule, such as `allow *.example.com`.
    pub text: String,
    /// Where the rule was written.
    pub origin: Origin,
}

impl RuleRef {
    fn new(verb: &str, rule: &Sourced<Rule>) -> Self {
        Self {
            text: format!("{verb} {}", rule.value),
            origin: rule.origin.clone(),
        }
    }
}

impl fmt::Display for RuleRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.text, self.origin)
    }
}

/// The result of removing an allow rule.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Removal {
    /// Whether there was such a rule.
    pub was_found: bool,
    /// Another rule that still allows its host.
    pub remaining: Option<RuleRef>,
}

/// The decision on a connection or a request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// A rule allows the connection or request.
    Allow(Allowed),
    /// A deny rule or the ceiling refuses it. No mode overrides this.
    Deny(RuleRef),
    /// No rule matches, so the [`Mode`](crate::Mode) decides.
    NoRule,
}

/// The conditions that apply to an allowed connection or request.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Allowed {
    /// The most specific allow rule that matches.
    pub rule: RuleRef,
    /// Whether a rule names the host exactly, which lets the host have a private address.
    pub exact: bool,
    /// Whether the host has a secret or a narrowed rule. If so, only HTTP may pass, on any port,
    /// and each request must be checked with [`NetworkRules::request`].
    pub narrowed: bool,
    /// Whether TLS passes without inspection. Never set together with `narrowed`.
    pub tunnel: bool,
    /// The limits on a git push, if there are any. Set only for a request, never for a connection.
    pub git: Option<GitLimits>,
    /// Set if the response comes from a package index, and must go through a
    /// [`LinkScanner`](crate::packages::LinkScanner). Set only for a request, never for a
    /// connection.
    pub index: Option<IndexKind>,
}

/// An allow rule that misses a request only because its `*` does not match `%2F`. It displays as
/// that cause.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct EncodedSlash {
    /// The rule's pattern.
    pub pattern: PathPattern,
    /// The same rule, with a pattern that matches the request.
    pub matching_rule: Rule,
}

impl fmt::Display for EncodedSlash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "a `*` in {} does not match `%2F`, which a server may read as `/`",
            self.pattern
        )
    }
}

/// A policy's network rules, indexed for fast decisions.
#[derive(Clone, Debug)]
pub struct NetworkRules {
    allow: RuleIndex,
    deny: RuleIndex,
    tunnel: RuleIndex,
    /// The allow rules that secrets imply. They apply only to hosts without a narrowed allow rule.
    secrets: RuleIndex,
    /// The hosts that have a secret, on any port.
    secret_hosts: RuleIndex,
    ceiling: Option<Sourced<RuleIndex>>,
    /// The rules for the downloads that package indexes have listed so far.
    downloads: RuleIndex,
    /// The locations that have a rule in `downloads`, so that none is added twice.
    known_downloads: HashSet<Download>,
}

/// A connection or a request to decide on.
#[derive(Clone, Copy)]
struct Query<'a> {
    host: &'a HostName,
    port: u16,
    /// The method and path, or `None` for a connection.
    request: Option<(&'a str, &'a RequestPath)>,
}

impl NetworkRules {
    /// Indexes the rules, secrets and ceiling of `policy`.
    pub fn new(policy: &Policy) -> Self {
        let rule = |host: &HostPattern, origin: &Origin| Sourced {
            value: Rule::from(host.clone()),
            origin: origin.clone(),
        };
        let secret_patterns = || {
            let secrets = policy.secrets.values();
            secrets.flat_map(|secret| secret.hosts.iter().map(move |host| (host, &secret.origin)))
        };
        let network = &policy.network;
        Self {
            allow: RuleIndex::with_web_ports(network.allow.iter().cloned()),
            deny: RuleIndex::with_all_ports(network.deny.iter().cloned()),
            tunnel: RuleIndex::with_all_ports(
                network
                    .tunnel
                    .iter()
                    .map(|host| rule(&host.value, &host.origin)),
            ),
            secrets: RuleIndex::with_web_ports(
                secret_patterns().map(|(host, origin)| rule(host, origin)),
            ),
            secret_hosts: RuleIndex::with_all_ports(
                secret_patterns().map(|(host, origin)| rule(&host.hosts.clone().into(), origin)),
            ),
            downloads: RuleIndex::with_web_ports([]),
            known_downloads: HashSet::new(),
            ceiling: policy.ceiling.allow.as_ref().map(|allow| Sourced {
                value: RuleIndex::with_web_ports(allow.value.iter().cloned()),
                origin: allow.origin.clone(),
            }),
        }
    }

    /// Adds an allow rule to a running sandbox. Deny rules and the ceiling still take precedence.
    pub fn add_allow(&mut self, rule: Rule, origin: Origin) {
        self.allow.insert(Sourced {
            value: rule,
            origin,
        });
    }

    /// Removes an allow rule from a running sandbox. A narrowed rule is never removed, because a
    /// secret's host would then lose its limits.
    pub fn remove_allow(&mut self, rule: &Rule) -> Removal {
        Removal {
            was_found: !rule.is_narrowed() && self.allow.remove(rule),
            remaining: self.rule_allowing(&rule.host),
        }
    }

    /// Returns a rule that allows a connection to `pattern`, if that is a single host. Only the
    /// first port of a range is tried, and only the web's ports for `*`.
    pub fn rule_allowing(&self, pattern: &HostPattern) -> Option<RuleRef> {
        let host = pattern.exact()?;
        let ports = match &pattern.ports {
            Ports::One(port) | Ports::Range(port, _) => std::slice::from_ref(port),
            Ports::Unstated | Ports::Any => &WEB_PORTS,
        };
        ports
            .iter()
            .find_map(|&port| match self.connect(host, port) {
                Verdict::Allow(allowed) => Some(allowed.rule),
                Verdict::Deny(_) | Verdict::NoRule => None,
            })
    }

    /// Adds the host of a secret to a running sandbox. As at the start, that allows the host, unless
    /// a narrowed rule limits it.
    pub fn add_secret_host(&mut self, host: &HostPattern, origin: &Origin) {
        let rule = |host: HostPattern| Sourced {
            value: Rule::from(host),
            origin: origin.clone(),
        };
        self.secrets.insert(rule(host.clone()));
        self.secret_hosts.insert(rule(host.hosts.clone().into()));
    }

    /// Allows a download that a package index has listed. `origin` is the origin of the rule that
    /// allowed the index's response. Deny rules and the ceiling still take precedence.
    ///
    /// Does nothing if the download is already known, if a rule without limits allows its host, or
    /// if `MAX_DOWNLOADS` have been added. Returns whether it has added a rule.
    pub fn add_download(&mut self, download: Download, origin: &Origin) -> bool {
        // A download's rule also allows its redirects. A host that a plain rule already allows must
        // not gain that ability.
        let is_already_allowed = self
            .allow
            .for_connection(&download.host, download.port)
            .any(|rule| !rule.value.is_narrowed());
        if is_already_allowed
            || self.downloads.len() >= MAX_DOWNLOADS
            || self.known_downloads.contains(&download)
        {
            return false;
        }

        // A download may redirect once, for example to a storage bucket, and no further.
        let is_redirect_of_download = origin.file.as_deref() == Some(DOWNLOAD_ORIGIN);
        let value = download.rule(!is_redirect_of_download);
        let origin = Origin {
            file: Some(DOWNLOAD_ORIGIN.into()),
            ..origin.layer.into()
        };
        self.downloads.insert(Sourced { value, origin });
        self.known_downloads.insert(download)
    }

    /// Returns the deny rule that refuses all traffic to `ip` and `port`, if any. Narrowed deny
    /// rules are ignored. Call this after resolving an allowed name.
    pub fn denies_address(&self, ip: IpAddr, port: u16) -> Option<RuleRef> {
        let host = ip.into();
        let rule = self
            .deny
            .for_connection(&host, port)
            .find(|rule| !rule.value.is_narrowed())?;
        Some(RuleRef::new("deny", rule))
    }

    /// Decides whether a connection may be opened, which is so if some request on it could be
    /// allowed.
    pub fn connect(&self, host: &HostName, port: u16) -> Verdict {
        self.decide(Query {
            host,
            port,
            request: None,
        })
    }

    /// Decides whether an HTTP request may be sent.
    pub fn request(&self, host: &HostName, port: u16, method: &str, path: &RequestPath) -> Verdict {
        self.decide(Query {
            host,
            port,
            request: Some((method, path)),
        })
    }

    /// Decides whether the DNS records of `host` may be looked up. A query tells the name's owner
    /// the whole name, so a wildcard is not enough: a rule must name `host` exactly, and be in force.
    pub fn lookup(&self, host: &HostName) -> Verdict {
        let exact = self.allow.for_exact_host(host);
        for Sourced { value, origin } in exact.chain(self.secrets.for_exact_host(host)) {
            let port = match value.host.ports {
                Ports::One(port) | Ports::Range(port, _) => port,
                Ports::Unstated | Ports::Any => HTTPS_PORT,
            };
            if let Verdict::Allow(terms) = self.connect(host, port) {
                let rule = RuleRef {
                    text: format!("allow {value}"),
                    origin: origin.clone(),
                };
                return Verdict::Allow(Allowed { rule, ..terms });
            }
        }
        match self.connect(host, HTTPS_PORT) {
            Verdict::Deny(rule) => Verdict::Deny(rule),
            Verdict::Allow(_) | Verdict::NoRule => Verdict::NoRule,
        }
    }

    /// Explains a request that got [`Verdict::NoRule`], if a `%2F` in its path is the cause.
    pub fn encoded_slash(
        &self,
        host: &HostName,
        port: u16,
        method: &str,
        path: &RequestPath,
    ) -> Option<EncodedSlash> {
        for rule in self.allow.for_request(host, port, path) {
            for pattern in rule.value.paths.iter().flatten() {
                let Some(matching) = pattern.with_encoded_slashes_of(path) else {
                    continue;
                };
                let mut matching_rule = rule.value.clone();
                matching_rule.paths = Some(vec![matching]);
                if matching_rule.allows(method, path) {
                    return Some(EncodedSlash {
                        pattern: pattern.clone(),
                        matching_rule,
                    });
                }
            }
        }
        None
    }

    /// Returns whether any narrowed rule applies to `host`. If none does, every request gets the
    /// same verdict as its connection.
    pub fn has_narrowed_rule(&self, host: &HostName) -> bool {
        self.allow.has_narrowed_rule(host)
            || self.deny.has_narrowed_rule(host)
            || self.downloads.has_narrowed_rule(host)
            || self
                .ceiling
                .as_ref()
                .is_some_and(|ceiling| ceiling.value.has_narrowed_rule(host))
    }

    /// Returns the conditions for traffic that got [`Verdict::NoRule`], and that the mode or the
    /// user then allowed. Secrets, narrowed deny rules and the ceiling still apply to that traffic.
    pub fn allow_without_rule(
        &self,
        host: &HostName,
        port: u16,
        request: Option<(&str, &RequestPath)>,
    ) -> Allowed {
        let query = Query {
            host,
            port,
            request,
        };
        let rule = RuleRef {
            text: "no rule".into(),
            origin: Layer::Default.into(),
        };
        self.build_allowed(query, rule, &[])
    }

    /// Returns the verdict for a connection or a request, in the order that the module's comment
    /// gives. A narrowed deny rule refuses only requests, and never a connection.
    fn decide(&self, query: Query<'_>) -> Verdict {
        let Query {
            host,
            port,
            request,
        } = query;
        let denial = match request {
            None => self
                .deny
                .for_connection(host, port)
                .find(|rule| !rule.value.is_narrowed()),
            Some((method, path)) => self
                .deny
                .for_request(host, port, path)
                .find(|rule| rule.value.denies(method, path)),
        };
        if let Some(rule) = denial {
            return Verdict::Deny(RuleRef::new("deny", rule));
        }

        if let Some(ceiling) = &self.ceiling
            && matching_allows(&ceiling.value, query).is_empty()
        {
            let text = "not allowed by the system policy".into();
            return Verdict::Deny(RuleRef {
                text,
                origin: ceiling.origin.clone(),
            });
        }

        let mut rules = matching_allows(&self.allow, query);
        rules.extend(matching_allows(&self.downloads, query));
        let verb = if rules.is_empty() {
            "secret for"
        } else {
            "allow"
        };
        // A secret allows its hosts, but must not undo the limits of a narrowed allow rule there.
        let mut for_host = self
            .allow
            .for_connection(host, port)
            .map(|rule| &rule.value);
        if request.is_none() || !for_host.any(Rule::is_narrowed) {
            rules.extend(matching_allows(&self.secrets, query));
        }
        match rules.first() {
            Some(first) => {
                Verdict::Allow(self.build_allowed(query, RuleRef::new(verb, first), &rules))
            }
            None => Verdict::NoRule,
        }
    }

    /// Computes the conditions for an allowed query. `rules` are all the allow rules that match it,
    /// and `rule` is the one to report.
    fn build_allowed(&self, query: Query<'_>, rule: RuleRef, rules: &[&Sourced<Rule>]) -> Allowed {
        let Query {
            host,
            port,
            request,
        } = query;
        let ceiling = self.ceiling.as_ref().map(|ceiling| &ceiling.value);
        let ceiling_rules = ceiling.map(|ceiling| matching_allows(ceiling, query));
        let has_secret = self
            .secret_hosts
            .for_connection(host, port)
            .next()
            .is_some();
        let narrowed = has_secret || self.has_narrowed_rule(host);

        let opens_private =
            |rule: &Rule| rule.private && matches!(rule.host.hosts, Hosts::Exact(_));
        let exact = rules.iter().any(|rule| opens_private(&rule.value))
            && ceiling_rules
                .as_ref()
                .is_none_or(|rules| rules.iter().any(|rule| rule.value.private));

        let mut allowed = Allowed {
            rule,
            exact,
            narrowed,
            tunnel: !narrowed && self.tunnel.for_connection(host, port).next().is_some(),
            index: None,
            git: None,
        };
        if request.is_some() {
            allowed.index = rules.iter().filter_map(|rule| rule.value.index).max();
            allowed.git = GitLimits::new([
                push_limit(rules),
                ceiling_rules.as_deref().and_then(push_limit),
            ]);
        }
        allowed
    }
}

/// Returns the rules in `index` that allow `query`, with the most specific host pattern first.
fn matching_allows<'a>(index: &'a RuleIndex, query: Query<'_>) -> Vec<&'a Sourced<Rule>> {
    let Query {
        host,
        port,
        request,
    } = query;
    match request {
        None => index.for_connection(host, port).collect(),
        Some((method, path)) => index
            .for_request(host, port, path)
            .filter(|rule| rule.value.allows(method, path))
            .collect(),
    }
}

/// Returns the refs that `rules` allow a push to change, or `None` if they set no limit.
/// Allow rules are additive, so one rule without `push` removes the limit of the others.
fn push_limit(rules: &[&Sourced<Rule>]) -> Option<Vec<RefPattern>> {
    if rules.is_empty() {
        return None;
    }
    let mut refs = Vec::new();
    for rule in rules {
        refs.extend_from_slice(rule.value.push.as_ref()?);
    }
    Some(refs)
}
