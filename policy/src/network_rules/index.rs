//! An index that finds the rules for a connection or a request without scanning all rules.
//!
//! Rules are indexed by host, then by port, then by the literal prefix of their paths. A lookup
//! costs one hash probe for each label of the host name and each segment of the path, however many
//! rules there are.
//!
//! A narrowed rule is one with a limit that only HTTP inspection can enforce, such as methods or
//! paths. A path's literal prefix is its whole segments before the first wildcard.

use std::collections::{BTreeSet, HashMap};

use ipnet::IpNet;

use crate::Sourced;
use crate::network::{
    HostName, Hosts, PathPattern, Ports, RepoPattern, RequestPath, Rule, WEB_PORTS,
};

/// A list of rules, indexed by host, port and path.
#[derive(Clone, Debug)]
pub(crate) struct RuleIndex {
    rules: Vec<Sourced<Rule>>,
    /// Whether a rule without a port applies to every port, instead of to 80 and 443.
    defaults_to_all_ports: bool,
    /// `exact`, `subdomains`, `ranges` and `any` hold the entries for each kind of host pattern.
    exact: HashMap<String, HostEntry>,
    subdomains: HashMap<String, HostEntry>,
    ranges: HashMap<IpNet, HostEntry>,
    /// The prefix lengths in `ranges`. A lookup masks the address to each of them.
    range_prefix_lengths: BTreeSet<u8>,
    any: HostEntry,
    /// Keyed by [`HostEntry::id`] and ports. One table for all hosts is much faster to build than a
    /// small table for each host.
    ports: HashMap<(usize, Ports), PortEntry>,
    /// A unique number for each literal path prefix.
    prefix_ids: HashMap<String, usize>,
    /// Positions in `rules`, keyed by [`PortEntry::id`] and the number of a prefix.
    by_prefix: HashMap<(usize, usize), Vec<usize>>,
}

/// A summary of the rules that share one host pattern.
#[derive(Clone, Debug, Default)]
struct HostEntry {
    /// The position of the first rule for these hosts.
    id: Option<usize>,
    /// Whether any of the rules is narrowed.
    narrowed: bool,
    /// The rules' port ranges, which cannot be found by hashing a port number.
    port_ranges: BTreeSet<(u16, u16)>,
}

/// The rules that share one host pattern and one port pattern, as positions in `RuleIndex::rules`.
#[derive(Clone, Debug, Default)]
struct PortEntry {
    /// The position of the first rule for these hosts and ports.
    id: usize,
    /// The first rule of each kind, indexed as `[is_narrowed][private]`. The verdict on a
    /// connection depends only on those two properties, so one rule of each kind is enough.
    representatives: [[Option<usize>; 2]; 2],
    /// The rules that have no limit on paths or repositories.
    every_path: Vec<usize>,
    /// The length of the longest literal path prefix among the rules.
    longest_prefix: usize,
}

impl RuleIndex {
    /// Builds an index in which a rule without a port applies to ports 80 and 443.
    pub fn with_web_ports(rules: impl IntoIterator<Item = Sourced<Rule>>) -> Self {
        Self::new(false, rules)
    }

    /// Builds an index in which a rule without a port applies to every port.
    pub fn with_all_ports(rules: impl IntoIterator<Item = Sourced<Rule>>) -> Self {
        Self::new(true, rules)
    }

    fn new(defaults_to_all_ports: bool, rules: impl IntoIterator<Item = Sourced<Rule>>) -> Self {
        let mut index = Self {
            rules: Vec::new(),
            defaults_to_all_ports,
            exact: HashMap::new(),
            subdomains: HashMap::new(),
            ranges: HashMap::new(),
            range_prefix_lengths: BTreeSet::new(),
            any: HostEntry::default(),
            ports: HashMap::new(),
            prefix_ids: HashMap::new(),
            by_prefix: HashMap::new(),
        };
        let rules = rules.into_iter();
        index.rules.reserve(rules.size_hint().0);
        index.ports.reserve(rules.size_hint().0);
        for rule in rules {
            index.insert(rule);
        }
        index
    }

    /// Adds a rule to the index. Duplicates are not detected.
    pub fn insert(&mut self, entry: Sourced<Rule>) {
        let position = self.rules.len();
        let rule = &entry.value;

        let hosts = match &rule.host.hosts {
            Hosts::Exact(name) => self.exact.entry(name.as_str().to_owned()).or_default(),
            Hosts::Subdomains(name) => self.subdomains.entry(name.as_str().to_owned()).or_default(),
            Hosts::Range(range) => {
                self.range_prefix_lengths.insert(range.prefix_len());
                self.ranges.entry(*range).or_default()
            }
            Hosts::Any => &mut self.any,
        };
        hosts.narrowed |= rule.is_narrowed();
        if let Ports::Range(first, last) = rule.host.ports {
            hosts.port_ranges.insert((first, last));
        }

        let key = (*hosts.id.get_or_insert(position), rule.host.ports);
        let port = self.ports.entry(key).or_insert_with(|| PortEntry {
            id: position,
            ..PortEntry::default()
        });
        port.representatives[usize::from(rule.is_narrowed())][usize::from(rule.private)]
            .get_or_insert(position);

        if rule.paths.is_none() && rule.repos.is_none() {
            port.every_path.push(position);
        }
        let paths = rule.paths.iter().flatten().map(PathPattern::literal_prefix);
        for prefix in paths.chain(rule.repos.iter().flatten().map(RepoPattern::literal_prefix)) {
            port.longest_prefix = port.longest_prefix.max(prefix.len());
            let next_id = self.prefix_ids.len();
            let prefix = *self.prefix_ids.entry(prefix.to_owned()).or_insert(next_id);
            let positions = self.by_prefix.entry((port.id, prefix)).or_default();
            if positions.last() != Some(&position) {
                positions.push(position);
            }
        }
        self.rules.push(entry);
    }

    /// Removes every copy of `rule`, and returns whether there was one. This rebuilds the index.
    pub fn remove(&mut self, rule: &Rule) -> bool {
        let rules = std::mem::take(&mut self.rules);
        let count = rules.len();
        let others = rules.into_iter().filter(|other| other.value != *rule);
        *self = Self::new(self.defaults_to_all_ports, others);
        self.len() < count
    }

    pub fn len(&self) -> usize {
        self.rules.len()
    }

    /// Returns whether any rule for `host`, on any port, is narrowed.
    pub fn has_narrowed_rule(&self, host: &HostName) -> bool {
        self.host_entries(host).any(|hosts| hosts.narrowed)
    }

    /// Returns the rules that name `host` exactly, on any port.
    pub fn for_exact_host(&self, host: &HostName) -> impl Iterator<Item = &Sourced<Rule>> {
        let first = self.exact.get(host.as_str()).and_then(|entry| entry.id);
        let from_first = self.rules[first.unwrap_or(self.rules.len())..].iter();
        from_first.filter(move |rule| rule.value.host.exact() == Some(host))
    }

    /// Returns enough of the rules for `host` and `port` to decide on a connection, with the most
    /// specific host pattern first. Rules that are not among a [`PortEntry`]'s `representatives`
    /// are left out.
    pub fn for_connection(
        &self,
        host: &HostName,
        port: u16,
    ) -> impl Iterator<Item = &Sourced<Rule>> {
        self.port_entries(host, port)
            .flat_map(|entry| entry.representatives.iter().flatten().flatten())
            .map(|&position| &self.rules[position])
    }

    /// Returns every rule for `host` and `port` that could match `path`, with the most specific
    /// host pattern first. Only literal prefixes are compared, so the caller must still match the
    /// method and the whole path.
    pub fn for_request(
        &self,
        host: &HostName,
        port: u16,
        path: &RequestPath,
    ) -> impl Iterator<Item = &Sourced<Rule>> {
        let path = path.loose_form();
        self.port_entries(host, port)
            .flat_map(move |entry| {
                let slashes = path.match_indices('/').map(|(offset, _)| offset);
                let prefix_ends = slashes
                    .chain([path.len()])
                    .take_while(|&end| end <= entry.longest_prefix);
                let by_prefix = prefix_ends.filter_map(|end| {
                    let prefix_id = *self.prefix_ids.get(&path[..end])?;
                    self.by_prefix.get(&(entry.id, prefix_id))
                });
                entry.every_path.iter().chain(by_prefix.flatten())
            })
            .map(|&position| &self.rules[position])
    }

    /// Returns the entries whose host pattern matches `host`, most specific first.
    fn host_entries(&self, host: &HostName) -> impl Iterator<Item = &HostEntry> {
        let subdomains = host
            .parents()
            .filter_map(|parent| self.subdomains.get(parent));
        let lengths = self.range_prefix_lengths.iter().rev();
        let ranges = lengths.filter_map(|&length| {
            // A length that only IPv6 allows fails for an IPv4 address, and cannot match it.
            let network = IpNet::new(host.ip()?, length).ok()?.trunc();
            self.ranges.get(&network)
        });
        self.exact
            .get(host.as_str())
            .into_iter()
            .chain(subdomains)
            .chain(ranges)
            .chain([&self.any])
    }

    /// Returns the entries whose patterns match both `host` and `port`.
    fn port_entries(&self, host: &HostName, port: u16) -> impl Iterator<Item = &PortEntry> {
        let is_default_port = self.defaults_to_all_ports || WEB_PORTS.contains(&port);
        let keys = [
            Some(Ports::One(port)),
            is_default_port.then_some(Ports::Unstated),
            Some(Ports::Any),
        ];
        self.host_entries(host).flat_map(move |hosts| {
            let ranges = hosts
                .port_ranges
                .range(..=(port, u16::MAX))
                .filter(move |&&(_, last)| port <= last);
            let ranges = ranges.map(|&(first, last)| Ports::Range(first, last));
            keys.into_iter()
                .flatten()
                .chain(ranges)
                .filter_map(|key| self.ports.get(&(hosts.id?, key)))
        })
    }
}
