//! Works out the least that a policy must allow for a recorded run to pass.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fmt;

use belljar_policy::{
    Document, HostName, HostPattern, Layer, NetworkRules, Policy, RequestPath, Rule, Verdict,
};

use super::{Decision, Kind, Record};

/// Past this many paths for one host and method, only their first segments are kept.
const MAX_EXACT_PATHS: usize = 16;

/// Prints as a policy file. What a deny rule or one of the proxy's own checks refused is left
/// out, since no allow would help it.
pub struct Suggestion {
    rules: NetworkRules,
    /// The run's allow rules, by the text that a verdict names them with.
    written: HashMap<String, Rule>,
    /// The rules to print, and whether each is new.
    needed: BTreeMap<String, (Rule, bool)>,
    /// Paths by host and method, where the run's rules were narrower than the run.
    requests: BTreeMap<(String, String), (HostPattern, BTreeSet<String>)>,
    tunnels: BTreeSet<String>,
    leaked_to: HashSet<HostPattern>,
}

impl Suggestion {
    /// For a run under `policy`.
    pub fn new(policy: &Policy) -> Self {
        let written = policy
            .network
            .allow
            .iter()
            .map(|rule| (format!("allow {}", rule.value), rule.value.clone()));
        Self {
            rules: NetworkRules::new(policy),
            written: written.collect(),
            needed: BTreeMap::new(),
            requests: BTreeMap::new(),
            tunnels: BTreeSet::new(),
            leaked_to: HashSet::new(),
        }
    }

    /// Takes the next record into account.
    pub fn add(&mut self, record: &Record) {
        let host = record
            .host
            .as_deref()
            .and_then(|host| host.parse::<HostName>().ok());
        match (record.kind, host.zip(record.port)) {
            (Kind::Rule, _) => {
                let text = record.rule.clone().unwrap_or_default();
                if let Some(rule) = text.strip_prefix("allow ").and_then(read_rule) {
                    self.rules.add_allow(rule.clone(), Layer::Flags.into());
                    self.written.insert(text, rule);
                }
            }
            (Kind::Leak, Some((host, port))) => drop(
                self.leaked_to
                    .insert(HostPattern::for_connection(&host, port)),
            ),
            (Kind::Connect | Kind::Request, Some((host, port))) if !record.by_host => {
                self.add_traffic(record, &host, port)
            }
            _ => {}
        }
    }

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
            self.rules.judges_requests(host) && self.rules.connect(host, port) != Verdict::NoRule;
        match (verdict, record.decision, request) {
            (_, Decision::Hold, _) => return,
            // A `*` of the guest's would become a wildcard of the user's.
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
            _ if record.no_rule => self.need(pattern.clone().into(), true),
            // What a secret or a package index allowed comes with that secret or index.
            (Verdict::Allow(terms), Decision::Allow, _) => match self.written.get(&terms.rule.text)
            {
                Some(rule) if rule.is_narrowed() || !rule.private => self.need(rule.clone(), false),
                Some(_) => self.need(pattern.clone().into(), false),
                None => return,
            },
            _ => return,
        }
        if self.rules.unruled(host, port, None).tunnel {
            self.tunnels.insert(pattern.to_string());
        }
    }

    fn need(&mut self, rule: Rule, new: bool) {
        self.needed.entry(rule.to_string()).or_insert((rule, new)).1 |= new;
    }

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

/// Reads what a [`Rule`] prints: a host, or an inline table.
fn read_rule(text: &str) -> Option<Rule> {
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
        for (rule, new) in self
            .needed
            .values()
            .cloned()
            .chain(self.narrow_rules().map(|rule| (rule, true)))
        {
            // A rule prints as a host, which holds no quote, or as an inline table.
            let text = rule.to_string();
            let quote = if text.starts_with('{') { "" } else { "\"" };
            let comment = match (self.leaked_to.contains(&rule.host), new) {
                (true, _) => " # WARNING: a placeholder or decoy was sent here",
                (false, true) => " # new",
                (false, false) => "",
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
