//! Finds the rules that bear on a request without looking at the others.
//!
//! Rules are filed by host, then port, then the literal start of their paths. A look-up costs one
//! probe for each label of the name and each segment of the path, however many rules there are.

use std::collections::{BTreeSet, HashMap};

use ipnet::IpNet;

use crate::Sourced;
use crate::network::{
    HostName, Hosts, PathPattern, Ports, RepoPattern, RequestPath, Rule, WEB_PORTS,
};

#[derive(Clone, Debug)]
pub(crate) struct RuleIndex {
    rules: Vec<Sourced<Rule>>,
    unstated_is_every_port: bool,
    exact: HashMap<String, ForHosts>,
    below: HashMap<String, ForHosts>,
    ranges: HashMap<IpNet, ForHosts>,
    range_lengths: BTreeSet<u8>,
    any: ForHosts,
    /// By [`ForHosts::id`]. One table for all hosts loads much faster than a small one for each.
    ports: HashMap<(usize, Ports), ForPort>,
    /// A number for each literal start of a path.
    prefixes: HashMap<String, usize>,
    /// Rules, by [`ForPort::id`] and the number of a prefix.
    by_prefix: HashMap<(usize, usize), Vec<usize>>,
}

#[derive(Clone, Debug, Default)]
struct ForHosts {
    /// The position of the first rule for these hosts.
    id: Option<usize>,
    narrowed: bool,
    /// The ports that cannot be looked up by their number.
    port_ranges: BTreeSet<(u16, u16)>,
}

/// Positions in `RuleIndex::rules`.
#[derive(Clone, Debug, Default)]
struct ForPort {
    /// The position of the first rule for these hosts and ports.
    id: usize,
    /// The first rule of each kind that matters to a connection: narrowed or not, private or not.
    samples: [[Option<usize>; 2]; 2],
    every_path: Vec<usize>,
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
            ports: HashMap::new(),
            prefixes: HashMap::new(),
            by_prefix: HashMap::new(),
        };
        let rules = rules.into_iter();
        index.rules.reserve(rules.size_hint().0);
        index.ports.reserve(rules.size_hint().0);
        rules.for_each(|rule| index.insert(rule));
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
        let key = (*hosts.id.get_or_insert(position), rule.host.ports);
        let port = self.ports.entry(key).or_insert_with(|| ForPort {
            id: position,
            ..ForPort::default()
        });
        port.samples[usize::from(rule.is_narrowed())][usize::from(rule.private)]
            .get_or_insert(position);
        if rule.paths.is_none() && rule.repos.is_none() {
            port.every_path.push(position);
        }
        let paths = rule.paths.iter().flatten().map(PathPattern::literal_prefix);
        for prefix in paths.chain(rule.repos.iter().flatten().map(RepoPattern::literal_prefix)) {
            port.longest_prefix = port.longest_prefix.max(prefix.len());
            let unused = self.prefixes.len();
            let prefix = *self.prefixes.entry(prefix.to_owned()).or_insert(unused);
            let filed = self.by_prefix.entry((port.id, prefix)).or_default();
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
                let by_prefix = prefixes.filter_map(|end| {
                    self.by_prefix
                        .get(&(filed.id, *self.prefixes.get(&path[..end])?))
                });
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
                .filter_map(|key| self.ports.get(&(hosts.id?, key)))
        })
    }
}
