//! Finds the rules that bear on a request without looking at the others.
//!
//! Rules are filed by host, then port, then the literal start of their paths. A look-up costs one
//! probe for each label of the name and each segment of the path, however many rules there are.

use std::collections::{BTreeSet, HashMap};

use ipnet::IpNet;

use super::pattern::WEB_PORTS;
use super::{HostName, Hosts, PathPattern, Ports, RepoPattern, RequestPath, Rule};
use crate::Sourced;

#[derive(Clone, Debug)]
pub(crate) struct RuleIndex {
    rules: Vec<Sourced<Rule>>,
    unstated_is_every_port: bool,
    exact: HashMap<String, ForHosts>,
    below: HashMap<String, ForHosts>,
    ranges: HashMap<IpNet, ForHosts>,
    range_lengths: BTreeSet<u8>,
    any: ForHosts,
}

#[derive(Clone, Debug, Default)]
struct ForHosts {
    narrowed: bool,
    ports: HashMap<Ports, ForPort>,
    /// The keys of `ports` that cannot be looked up by one port.
    port_ranges: BTreeSet<(u16, u16)>,
}

/// Positions in `RuleIndex::rules`.
#[derive(Clone, Debug, Default)]
struct ForPort {
    /// The first rule of each kind that matters to a connection: narrowed or not, private or not.
    samples: [[Option<usize>; 2]; 2],
    every_path: Vec<usize>,
    by_prefix: HashMap<String, Vec<usize>>,
    longest_prefix: usize,
}

impl RuleIndex {
    /// An index in which a rule without a port is about 80 and 443.
    pub fn of_allows(rules: impl IntoIterator<Item = Sourced<Rule>>) -> Self {
        Self::new(false, rules)
    }

    /// An index in which a rule without a port is about every port.
    pub fn on_every_port(rules: impl IntoIterator<Item = Sourced<Rule>>) -> Self {
        Self::new(true, rules)
    }

    fn new(unstated_is_every_port: bool, rules: impl IntoIterator<Item = Sourced<Rule>>) -> Self {
        let mut index = Self {
            rules: Vec::new(),
            unstated_is_every_port,
            exact: HashMap::new(),
            below: HashMap::new(),
            ranges: HashMap::new(),
            range_lengths: BTreeSet::new(),
            any: ForHosts::default(),
        };
        rules.into_iter().for_each(|rule| index.insert(rule));
        index
    }

    pub fn insert(&mut self, entry: Sourced<Rule>) {
        let (position, rule) = (self.rules.len(), &entry.value);
        let hosts = match &rule.host.hosts {
            Hosts::Exact(name) => self.exact.entry(name.as_str().to_owned()).or_default(),
            Hosts::Below(name) => self.below.entry(name.as_str().to_owned()).or_default(),
            Hosts::Range(range) => {
                self.range_lengths.insert(range.prefix_len());
                self.ranges.entry(*range).or_default()
            }
            Hosts::Any => &mut self.any,
        };
        hosts.narrowed |= rule.is_narrowed();
        if let Ports::Range(first, last) = rule.host.ports {
            hosts.port_ranges.insert((first, last));
        }
        let port = hosts.ports.entry(rule.host.ports).or_default();
        port.samples[usize::from(rule.is_narrowed())][usize::from(rule.private)]
            .get_or_insert(position);
        if rule.paths.is_none() && rule.repos.is_none() {
            port.every_path.push(position);
        }
        let paths = rule.paths.iter().flatten().map(PathPattern::literal_prefix);
        for prefix in paths.chain(rule.repos.iter().flatten().map(RepoPattern::literal_prefix)) {
            port.longest_prefix = port.longest_prefix.max(prefix.len());
            let filed = port.by_prefix.entry(prefix.to_owned()).or_default();
            if filed.last() != Some(&position) {
                filed.push(position);
            }
        }
        self.rules.push(entry);
    }

    pub fn len(&self) -> usize {
        self.rules.len()
    }

    /// Whether some rule for `host`, on any port, needs requests to be read.
    pub fn narrows(&self, host: &HostName) -> bool {
        self.for_hosts(host).any(|hosts| hosts.narrowed)
    }

    /// Enough of the rules for a host and port to judge a connection, most specific host first.
    pub fn for_connection(
        &self,
        host: &HostName,
        port: u16,
    ) -> impl Iterator<Item = &Sourced<Rule>> {
        self.for_port(host, port)
            .flat_map(|filed| filed.samples.iter().flatten().flatten())
            .map(|&position| &self.rules[position])
    }

    /// Every rule for a host and port that could match `path`, most specific host first.
    pub fn for_request(
        &self,
        host: &HostName,
        port: u16,
        path: &RequestPath,
    ) -> impl Iterator<Item = &Sourced<Rule>> {
        let path = path.loosest_reading();
        self.for_port(host, port)
            .flat_map(move |filed| {
                let ends = path
                    .match_indices('/')
                    .map(|(at, _)| at)
                    .chain([path.len()]);
                let prefixes = ends.take_while(|&end| end <= filed.longest_prefix);
                let by_prefix = prefixes.filter_map(|end| filed.by_prefix.get(&path[..end]));
                filed.every_path.iter().chain(by_prefix.flatten())
            })
            .map(|&position| &self.rules[position])
    }

    fn for_hosts(&self, host: &HostName) -> impl Iterator<Item = &ForHosts> {
        let below = host.parents().filter_map(|parent| self.below.get(parent));
        let lengths = self.range_lengths.iter().rev();
        let ranges = lengths.filter_map(|&length| {
            self.ranges
                .get(&IpNet::new(host.ip()?, length).ok()?.trunc())
        });
        self.exact
            .get(host.as_str())
            .into_iter()
            .chain(below)
            .chain(ranges)
            .chain([&self.any])
    }

    fn for_port(&self, host: &HostName, port: u16) -> impl Iterator<Item = &ForPort> {
        let unstated = self.unstated_is_every_port || WEB_PORTS.contains(&port);
        let keys = [
            Some(Ports::One(port)),
            unstated.then_some(Ports::Unstated),
            Some(Ports::Any),
        ];
        self.for_hosts(host).flat_map(move |hosts| {
            let ranges = hosts
                .port_ranges
                .range(..=(port, u16::MAX))
                .filter(move |&&(_, last)| port <= last);
            let ranges = ranges.map(|&(first, last)| Ports::Range(first, last));
            keys.into_iter()
                .flatten()
                .chain(ranges)
                .filter_map(|key| hosts.ports.get(&key))
        })
    }
}
