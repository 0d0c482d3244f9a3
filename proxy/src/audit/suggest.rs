//! Computes the smallest policy that allows the traffic in a run's audit log.
//!
//! Most hosts get a rule for the whole host. A host that had a narrowed rule (one that is limited
//! to methods or paths) gets more narrowed rules instead, so that it keeps its limits.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fmt;

use belljar_policy::{
    Document, HostName, HostPattern, Layer, NetworkRules, Policy, RequestPath, Rule, Verdict,
};

use super::{Decision, Kind, Record};
use crate::target::HTTPS_PORT;

/// Above this many paths for one host and method, each path is widened to its first segment.
const MAX_EXACT_PATHS: usize = 16;

/// A suggested policy, which displays as a policy file. It leaves out traffic that a deny rule or
/// one of the proxy's own checks refused, since no allow rule would change that.
pub struct Suggestion {
    /// The run's rules, with those that the user added while it ran.
    rules: NetworkRules,
    /// The run's allow rules, keyed by the text with which a verdict names them.
    run_rules: HashMap<String, Rule>,
    /// The rules to print, and whether each is new.
    needed: BTreeMap<String, (Rule, bool)>,
    /// The paths that the run's narrowed rules did not allow, keyed by host and method.
    requests: BTreeMap<(String, String), (HostPattern, BTreeSet<String>)>,
    /// The hosts whose TLS the run's policy forwards without decrypting it.
    tunnels: BTreeSet<String>,
    /// The hosts that were sent a fake credential (a placeholder or decoy) that was not for them.
    leaked_to: HashSet<HostPattern>,
}

impl Suggestion {
    /// Starts an empty suggestion for a run under `policy`.
    pub fn new(policy: &Policy) -> Self {
        let run_rules = policy
            .network
            .allow
            .iter()
            .map(|rule| (format!("allow {}", rule.value), rule.value.clone()));
        Self {
            rules: NetworkRules::new(policy),
            run_rules: run_rules.collect(),
            needed: BTreeMap::new(),
            requests: BTreeMap::new(),
            tunnels: BTreeSet::new(),
            leaked_to: HashSet::new(),
        }
    }

    /// Takes account of the run's next record. Records must come in order, because the user can add
    /// rules during a run. The proxy's own requests are ignored.
    pub fn add(&mut self, record: &Record) {
        let host = record
            .host
            .as_deref()
            .and_then(|host| host.parse::<HostName>().ok());
        // The rule for a DNS query needs no port.
        let port = record.port.unwrap_or(HTTPS_PORT);
        match (record.kind, host.map(|host| (host, port))) {
            (Kind::Lookup, Some((host, _))) => self.add_lookup(record, &host),
            (Kind::Rule, _) => {
                let text = record.rule.clone().unwrap_or_default();
                if let Some(rule) = text.strip_prefix("allow ").and_then(parse_rule) {
                    self.rules.add_allow(rule.clone(), Layer::Flags.into());
                    self.run_rules.insert(text, rule);
                } else if let Some(rule) = text.strip_prefix("remove allow ").and_then(parse_rule) {
                    self.rules.remove_allow(&rule);
                }
            }
            (Kind::Leak, Some((host, port))) => {
                self.leaked_to
                    .insert(HostPattern::for_connection(&host, port));
            }
            (Kind::Connect | Kind::Request, Some((host, port))) if !record.by_host => {
                self.add_traffic(record, &host, port)
            }
            _ => {}
        }
    }

    /// Adds the rule that a DNS query needs: the run's own, or else one for the name.
    fn add_lookup(&mut self, record: &Record, host: &HostName) {
        let run_rule = match self.rules.lookup(host) {
            Verdict::Allow(terms) => self.run_rules.get(&terms.rule.text).cloned(),
            Verdict::Deny(_) | Verdict::NoRule => None,
        };
        if record.no_rule {
            self.require(HostPattern::for_connection(host, HTTPS_PORT).into(), true);
        } else if let Some(rule) = run_rule {
            self.require(rule, false);
        }
    }

    /// Adds the rule that a connection or request needs, and its host's tunnel setting. Adds
    /// nothing for traffic that was still waiting for an answer, or that no allow rule would help.
    fn add_traffic(&mut self, record: &Record, host: &HostName, port: u16) {
        let pattern = HostPattern::for_connection(host, port);
        let path = record
            .path
            .as_deref()
            .and_then(|path| RequestPath::parse(path).ok());
        let request = record.method.as_deref().zip(path.as_ref());
        let verdict = match request {
            Some((method, path)) => self.rules.request(host, port, method, path),
            None => self.rules.connect(host, port),
        };
        let narrowed =
            self.rules.has_narrowed_rule(host) && self.rules.connect(host, port) != Verdict::NoRule;

        match (verdict, record.decision, request) {
            (_, Decision::Hold, _) => return,
            // In a rule, a `*` from the guest's path would become a wildcard.
            (Verdict::NoRule, _, Some((_, path))) if narrowed && path.as_str().contains('*') => {
                return;
            }
            (Verdict::NoRule, _, Some((method, path))) if narrowed && record.no_rule => {
                let key = (pattern.to_string(), method.to_owned());
                let (_, paths) = self
                    .requests
                    .entry(key)
                    .or_insert((pattern.clone(), BTreeSet::new()));
                paths.insert(path.to_string());
            }
            _ if record.no_rule => self.require(pattern.clone().into(), true),
            // Traffic that a secret or a package index allowed needs no rule of its own.
            (Verdict::Allow(terms), Decision::Allow, _) => {
                match self.run_rules.get(&terms.rule.text) {
                    Some(rule) if rule.is_narrowed() || !rule.private => {
                        self.require(rule.clone(), false)
                    }
                    Some(_) => self.require(pattern.clone().into(), false),
                    None => return,
                }
            }
            _ => return,
        }

        if self.rules.allow_without_rule(host, port, None).tunnel {
            self.tunnels.insert(pattern.to_string());
        }
    }

    /// Adds `rule` to the output. `is_new` says that the run's policy did not have it.
    fn require(&mut self, rule: Rule, is_new: bool) {
        let (_, marked_new) = self
            .needed
            .entry(rule.to_string())
            .or_insert((rule, is_new));
        *marked_new |= is_new;
    }

    /// Returns a rule for each host and method in `requests`. Above [`MAX_EXACT_PATHS`] paths, each
    /// path is widened to `/FIRST-SEGMENT/**`. What does not parse as a method or path is left out.
    fn narrow_rules(&self) -> impl Iterator<Item = Rule> {
        self.requests
            .iter()
            .filter_map(|((_, method), (host, paths))| {
                let widen = |path: &String| match path.split('/').nth(1) {
                    Some(first) if paths.len() > MAX_EXACT_PATHS && !first.is_empty() => {
                        format!("/{first}/**")
                    }
                    _ => path.clone(),
                };
                let paths: BTreeSet<_> = paths.iter().map(widen).collect();
                let paths = paths.iter().filter_map(|path| path.parse().ok()).collect();
                Some(Rule::from(host.clone()).only(method.parse().ok()?, paths))
            })
    }
}

/// Parses a displayed [`Rule`]: a host, or an inline table.
fn parse_rule(text: &str) -> Option<Rule> {
    text.parse().ok().or_else(|| {
        let document = Document::parse("rule", &format!("network.allow = [{text}]")).ok()?;
        Some(document.network.allow?.pop()?.value)
    })
}

impl fmt::Display for Suggestion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "# What the sandbox reached or tried to reach. Read it before you use it."
        )?;
        writeln!(f, "[network]\nallow = [")?;
        let narrow_rules = self.narrow_rules().map(|rule| (rule, true));
        for (rule, is_new) in self.needed.values().cloned().chain(narrow_rules) {
            // A rule prints as a host, which holds no quote, or as an inline table.
            let text = rule.to_string();
            let quote = if text.starts_with('{') { "" } else { "\"" };
            let comment = if self.leaked_to.contains(&rule.host) {
                " # WARNING: a placeholder or decoy was sent here"
            } else if is_new {
                " # new"
            } else {
                ""
            };
            writeln!(f, "  {quote}{text}{quote},{comment}")?;
        }
        writeln!(f, "]")?;

        if !self.tunnels.is_empty() {
            writeln!(f, "tunnel = {:?}", Vec::from_iter(&self.tunnels))?;
        }
        Ok(())
    }
}
