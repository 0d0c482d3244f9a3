//! The decision on a connection or a request. The proxy and `belljar policy check` both ask here.

mod index;
#[cfg(test)]
mod rules_test;

use std::collections::HashSet;
use std::fmt;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

pub(crate) use self::index::RuleIndex;
use crate::network::{GitLimits, HostName, HostPattern, Hosts, RefPattern, RequestPath, Rule};
use crate::packages::{Download, IndexKind};
use crate::{Layer, Origin, Policy, Sourced};

/// How many places to download from an index may name in one sandbox's life.
const MAX_DOWNLOADS: usize = 10_000;
/// Stands for the file in the origin of such a place.
const DOWNLOAD_SOURCE: &str = "named by a package index";

/// Names the rule behind a verdict.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RuleRef {
    /// The rule, such as `allow *.example.com`.
    pub text: String,
    /// Where it was written.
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

/// What the rules say.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// A rule allows it.
    Allow(Allowed),
    /// A deny rule or the machine's ceiling refuses it. No mode lifts this.
    Deny(RuleRef),
    /// No rule speaks of it, so the [`Mode`](crate::Mode) decides.
    NoRule,
}

/// The terms on which something is allowed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Allowed {
    /// The most specific rule that allows it.
    pub rule: RuleRef,
    /// A rule names the host exactly, which opens private address ranges.
    pub exact: bool,
    /// The host has a secret or a narrowed rule: on any port, only HTTP may pass, and each request
    /// must be put to [`NetworkRules::request`].
    pub narrowed: bool,
    /// TLS passes uninspected. Never set together with `narrowed`.
    pub tunnel: bool,
    /// The limits on a git push, if it has any. Given for a request, never for a connection.
    pub git: Option<GitLimits>,
    /// The answer comes from a package index, and goes through a
    /// [`LinkScanner`](crate::packages::LinkScanner). Given for a request, never for a connection.
    pub index: Option<IndexKind>,
}

/// A policy's network rules, indexed for deciding.
#[derive(Clone, Debug)]
pub struct NetworkRules {
    allow: RuleIndex,
    deny: RuleIndex,
    tunnel: RuleIndex,
    /// What secrets allow, which counts only where no narrowed rule speaks.
    secrets: RuleIndex,
    /// The hosts that have a secret, on whichever port.
    secret_hosts: RuleIndex,
    ceiling: Option<Sourced<RuleIndex>>,
    /// What package indexes have named so far.
    downloads: RuleIndex,
    known_downloads: HashSet<Download>,
}

#[derive(Clone, Copy)]
struct Question<'a> {
    host: &'a HostName,
    port: u16,
    request: Option<(&'a str, &'a RequestPath)>,
}

impl NetworkRules {
    /// Indexes the rules, secrets and ceiling of `policy`.
    pub fn new(policy: &Policy) -> Self {
        let rule = |host: &HostPattern, origin: &Origin| Sourced {
            value: Rule::from(host.clone()),
            origin: origin.clone(),
        };
        let bound = || {
            let secrets = policy.secrets.values();
            secrets.flat_map(|secret| secret.hosts.iter().map(move |host| (host, &secret.origin)))
        };
        let network = &policy.network;
        Self {
            allow: RuleIndex::of_allows(network.allow.iter().cloned()),
            deny: RuleIndex::on_every_port(network.deny.iter().cloned()),
            tunnel: RuleIndex::on_every_port(
                network
                    .tunnel
                    .iter()
                    .map(|host| rule(&host.value, &host.origin)),
            ),
            secrets: RuleIndex::of_allows(bound().map(|(host, origin)| rule(host, origin))),
            secret_hosts: RuleIndex::on_every_port(
                bound().map(|(host, origin)| rule(&host.hosts.clone().into(), origin)),
            ),
            downloads: RuleIndex::of_allows([]),
            known_downloads: HashSet::new(),
            ceiling: policy.ceiling.allow.as_ref().map(|allow| Sourced {
                value: RuleIndex::of_allows(allow.value.iter().cloned()),
                origin: allow.origin.clone(),
            }),
        }
    }

    /// Adds an allow to a running sandbox. Denies and the ceiling still come first.
    pub fn add_allow(&mut self, rule: Rule, origin: Origin) {
        self.allow.insert(Sourced {
            value: rule,
            origin,
        });
    }

    /// Allows a download that a package index has named. `origin` is that of the index's rule.
    /// Denies and the ceiling still come first.
    pub fn add_download(&mut self, download: Download, origin: &Origin) {
        // A download's rule follows redirects, which a plain allow must not come to do.
        let is_open = self
            .allow
            .for_connection(&download.host, download.port)
            .any(|rule| !rule.value.is_narrowed());
        if !is_open
            && self.downloads.len() < MAX_DOWNLOADS
            && !self.known_downloads.contains(&download)
        {
            // A download may redirect once more, as to a bucket. There the chain ends.
            let value = download.rule(origin.file.as_deref() != Some(DOWNLOAD_SOURCE));
            let origin = Origin {
                file: Some(DOWNLOAD_SOURCE.into()),
                ..origin.layer.into()
            };
            self.downloads.insert(Sourced { value, origin });
            self.known_downloads.insert(download);
        }
    }

    /// The deny rule that covers an address, to which an allowed name has resolved.
    pub fn denies_address(&self, ip: IpAddr, port: u16) -> Option<RuleRef> {
        let host = ip.into();
        let rule = self
            .deny
            .for_connection(&host, port)
            .find(|rule| !rule.value.is_narrowed())?;
        Some(RuleRef::new("deny", rule))
    }

    /// Whether a connection may be opened: that is, whether some request on it could be allowed.
    pub fn connect(&self, host: &HostName, port: u16) -> Verdict {
        self.decide(Question {
            host,
            port,
            request: None,
        })
    }

    /// Whether an HTTP request may be sent.
    pub fn request(&self, host: &HostName, port: u16, method: &str, path: &RequestPath) -> Verdict {
        self.decide(Question {
            host,
            port,
            request: Some((method, path)),
        })
    }

    /// Whether a narrowed rule speaks of `host`. If none does, every request gets the verdict of
    /// its connection.
    pub fn judges_requests(&self, host: &HostName) -> bool {
        self.allow.narrows(host)
            || self.deny.narrows(host)
            || self.downloads.narrows(host)
            || self
                .ceiling
                .as_ref()
                .is_some_and(|ceiling| ceiling.value.narrows(host))
    }

    /// The terms for what got [`Verdict::NoRule`] and is let through by the mode or by the user's
    /// answer. Secrets, narrowed denies and the ceiling still apply to it.
    pub fn unruled(
        &self,
        host: &HostName,
        port: u16,
        request: Option<(&str, &RequestPath)>,
    ) -> Allowed {
        let question = Question {
            host,
            port,
            request,
        };
        let rule = RuleRef {
            text: "no rule".into(),
            origin: Layer::Default.into(),
        };
        self.terms(question, rule, &[])
    }

    fn decide(&self, question: Question<'_>) -> Verdict {
        let Question {
            host,
            port,
            request,
        } = question;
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
            && allowing(&ceiling.value, question).is_empty()
        {
            let text = "not among the hosts and requests that this machine allows".into();
            return Verdict::Deny(RuleRef {
                text,
                origin: ceiling.origin.clone(),
            });
        }
        let mut rules = allowing(&self.allow, question);
        rules.extend(allowing(&self.downloads, question));
        let verb = if rules.is_empty() {
            "secret for"
        } else {
            "allow"
        };
        let mut for_host = self
            .allow
            .for_connection(host, port)
            .map(|rule| &rule.value);
        if request.is_none() || !for_host.any(Rule::is_narrowed) {
            rules.extend(allowing(&self.secrets, question));
        }
        match rules.first() {
            Some(first) => Verdict::Allow(self.terms(question, RuleRef::new(verb, first), &rules)),
            None => Verdict::NoRule,
        }
    }

    fn terms(&self, question: Question<'_>, rule: RuleRef, rules: &[&Sourced<Rule>]) -> Allowed {
        let Question {
            host,
            port,
            request,
        } = question;
        let ceiling = self.ceiling.as_ref().map(|ceiling| &ceiling.value);
        let limits = ceiling.map(|ceiling| allowing(ceiling, question));
        let narrowed = self.judges_requests(host)
            || self
                .secret_hosts
                .for_connection(host, port)
                .next()
                .is_some();
        let opens_private =
            |rule: &Rule| rule.private && matches!(rule.host.hosts, Hosts::Exact(_));
        let pushes = [push_limit(rules), limits.as_deref().and_then(push_limit)];
        Allowed {
            rule,
            exact: rules.iter().any(|rule| opens_private(&rule.value))
                && limits.is_none_or(|limits| limits.iter().any(|rule| rule.value.private)),
            narrowed,
            tunnel: !narrowed && self.tunnel.for_connection(host, port).next().is_some(),
            index: request.and_then(|_| rules.iter().filter_map(|rule| rule.value.index).max()),
            git: request.and_then(|_| GitLimits::new(pushes)),
        }
    }
}

fn allowing<'a>(index: &'a RuleIndex, question: Question<'_>) -> Vec<&'a Sourced<Rule>> {
    let Question {
        host,
        port,
        request,
    } = question;
    match request {
        None => index.for_connection(host, port).collect(),
        Some((method, path)) => index
            .for_request(host, port, path)
            .filter(|rule| rule.value.allows(method, path))
            .collect(),
    }
}

/// Allows add up, so one rule without `push` lifts the limit of the others.
fn push_limit(rules: &[&Sourced<Rule>]) -> Option<Vec<RefPattern>> {
    let lists: Option<Vec<_>> = rules.iter().map(|rule| rule.value.push.clone()).collect();
    lists
        .filter(|lists| !lists.is_empty())
        .map(|lists| lists.concat())
}
