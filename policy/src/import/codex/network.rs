//! Codex's network settings, which are spread over a switch, a proxy feature and a profile.

use std::collections::BTreeMap;

use crate::import::Outcome;
use crate::import::reader::Fate::{Grant, Holds, Read, Unenforceable, Unrelated};
use crate::import::reader::{Fate, Field, Reader, Table};
use crate::syntax::Value;
use crate::{Error, HostPattern, Hosts, Method, Ports, Rule, ValueError};

const LISTENER: Fate = Unrelated("it tunes Codex's own proxy, which belljar's replaces");
const SOCKETS: Fate = Grant("the guest cannot reach the host's sockets");

const NETWORK: &[(&str, Fate)] = &[
    ("enabled", Read),
    ("mode", Read),
    ("domains", Read),
    ("allowed_domains", Read),
    ("denied_domains", Read),
    ("allow_local_binding", Read),
    ("policy", Read),
    ("mitm", Read),
    ("unix_sockets", SOCKETS),
    ("allow_unix_sockets", SOCKETS),
    ("dangerously_allow_all_unix_sockets", SOCKETS),
    (
        "allow_upstream_proxy",
        Unrelated("the host's HTTPS_PROXY is used if it is set"),
    ),
    ("proxy_url", LISTENER),
    ("admin_url", LISTENER),
    ("socks_url", LISTENER),
    ("enable_socks5", LISTENER),
    ("enable_socks5_udp", LISTENER),
    ("dangerously_allow_non_loopback_proxy", LISTENER),
    ("dangerously_allow_non_loopback_admin", LISTENER),
];

const MITM: &[(&str, Fate)] = &[
    (
        "hooks",
        Unenforceable(
            "write each hook as a rule with `methods` and `paths`, and a secret, in a belljar policy",
        ),
    ),
    ("actions", Unrelated("only hooks use them")),
    ("version", Holds("TLS is inspected")),
];

#[derive(Default)]
pub(super) struct Network<'n> {
    /// The key that turns the network on, if it is on.
    on: Option<Field<'n>>,
    /// Without its proxy, Codex ignores the domains and leaves the network open.
    has_proxy: bool,
    is_limited: bool,
    /// Whether names may have private addresses. Every table that says must agree.
    private: Option<bool>,
    allowed: BTreeMap<String, Field<'n>>,
    /// A profile's denies, which one that extends it can override.
    denied: BTreeMap<String, Field<'n>>,
    always_denied: BTreeMap<String, Field<'n>>,
}

impl<'n> Network<'n> {
    pub fn switch(&mut self, reader: &mut Reader<'_>, field: &Field<'n>, on: bool) {
        if let Some(earlier) = self.on.take() {
            reader.unrelated(&earlier, "a profile that extends this one overrides it");
        }
        if on {
            self.on = Some(field.clone());
        } else {
            reader.holds(field, "nothing gets out without a rule");
        }
    }

    /// Reads the proxy's own settings: a Boolean or a table.
    pub fn read_proxy(&mut self, reader: &mut Reader<'_>, field: &Field<'n>) -> Result<(), Error> {
        let enabled = if matches!(field.node.value, Value::Bool(_)) {
            Some(field.clone())
        } else {
            let table = self.read_table(reader, field)?;
            if let Some(policy) = table.get("policy") {
                self.read_table(reader, policy)?;
            }
            self.always_denied.append(&mut self.denied);
            table.get("enabled").cloned()
        };
        if let Some(enabled) = enabled {
            self.has_proxy = reader.read(&enabled)?;
            reader.holds(&enabled, "everything goes through belljar's proxy");
        }
        Ok(())
    }

    pub fn read_profile(
        &mut self,
        reader: &mut Reader<'_>,
        field: &Field<'n>,
    ) -> Result<(), Error> {
        let table = self.read_table(reader, field)?;
        if let Some(policy) = table.get("policy") {
            return Err(reader.error(policy, "a profile has no such key: use `domains`"));
        }
        if let Some(enabled) = table.get("enabled") {
            self.switch(reader, enabled, reader.read(enabled)?);
        }
        Ok(())
    }

    fn read_table(
        &mut self,
        reader: &mut Reader<'_>,
        field: &Field<'n>,
    ) -> Result<Table<'n>, Error> {
        let table = reader.table(Some(field), NETWORK)?;
        if let Some(mode) = table.get("mode") {
            self.is_limited |= reader.word(mode, &["full", "limited"])? == "limited";
            reader.carried(
                mode,
                if self.is_limited {
                    "only GET, HEAD and OPTIONS are allowed"
                } else {
                    "every method is allowed"
                },
            );
        }
        if let Some(field) = table.get("allow_local_binding") {
            let private = reader.read::<bool>(field)? && self.private != Some(false);
            self.private = Some(private);
            reader.carried(
                field,
                if private {
                    "exact names may have private addresses"
                } else {
                    "names may not have private addresses"
                },
            );
        }
        match table.get("mitm") {
            Some(mitm) if matches!(mitm.node.value, Value::Bool(_)) => {
                reader.holds(mitm, "TLS is inspected")
            }
            mitm => drop(reader.table(mitm, MITM)?),
        }
        let (mut allowed, mut denied) = (Vec::new(), Vec::new());
        for (pattern, field) in reader.entries(table.get("domains"))? {
            let list = if reader.word(&field, &["allow", "deny", "none"])? == "allow" {
                &mut allowed
            } else {
                &mut denied
            };
            list.push((normalise(pattern), field));
        }
        for (key, list) in [
            ("allowed_domains", &mut allowed),
            ("denied_domains", &mut denied),
        ] {
            for field in reader.items(table.get(key))? {
                list.push((normalise(&reader.read::<String>(&field)?), field));
            }
        }
        // Denies come second, so that within one table they win.
        for (pattern, field) in allowed {
            let replaced = [
                self.denied.remove(&pattern),
                self.allowed.insert(pattern, field),
            ];
            replaced
                .iter()
                .flatten()
                .for_each(|field| reader.unrelated(field, "a later entry overrides it"));
        }
        for (pattern, field) in denied {
            let replaced = [
                self.allowed.remove(&pattern),
                self.denied.insert(pattern, field),
            ];
            replaced
                .iter()
                .flatten()
                .for_each(|field| reader.unrelated(field, "another entry overrides it"));
        }
        Ok(table)
    }

    pub fn finish(self, reader: &mut Reader<'_>) -> Result<(), Error> {
        for (pattern, field) in self.denied.iter().chain(&self.always_denied) {
            for hosts in hosts(pattern).map_err(|error| reader.unenforceable(field, error))? {
                reader.deny(field, HostPattern::from(hosts).into());
            }
        }
        let Some(switch) = &self.on else {
            self.allowed
                .values()
                .for_each(|field| reader.dropped(field, "this file leaves Codex's network off"));
            return Ok(());
        };
        if self.has_proxy {
            reader.carried(switch, "the allowed domains can be reached");
        } else if self.allowed.is_empty() {
            reader.allow(switch, self.rule(Hosts::Any));
        } else {
            let result = "only the allowed domains can be reached. Codex ignores them and leaves the network open, since `features.network_proxy` is off";
            reader.note(switch, Outcome::CarriedOver, true, result);
        }
        for (pattern, field) in &self.allowed {
            match hosts(pattern) {
                Ok(list) => list
                    .into_iter()
                    .for_each(|hosts| reader.allow(field, self.rule(hosts))),
                Err(error) => reader.dropped(field, error.to_string()),
            }
        }
        Ok(())
    }

    fn rule(&self, hosts: Hosts) -> Rule {
        let is_name = matches!(&hosts, Hosts::Exact(name) if name.ip().is_none());
        Rule {
            methods: self.is_limited.then(Method::get_head_and_options),
            private: !is_name || self.private == Some(true),
            ..HostPattern {
                hosts,
                ports: Ports::Any,
            }
            .into()
        }
    }
}

/// Codex drops a pattern's case, trailing dot and port.
fn normalise(pattern: &str) -> String {
    let pattern = pattern.trim().to_lowercase();
    let host = match pattern.strip_prefix('[') {
        Some(rest) => rest.split_once(']').map(|(address, _)| address),
        None => pattern
            .split_once(':')
            .filter(|(_, port)| !port.contains([':', '/']))
            .map(|(host, _)| host),
    };
    host.unwrap_or(&pattern).trim_end_matches('.').to_owned()
}

fn hosts(pattern: &str) -> Result<Vec<Hosts>, ValueError> {
    if pattern.contains('/') {
        return Err(ValueError::new(
            pattern,
            "a host as Codex reads one",
            "write the name alone",
        ));
    }
    let spellings = match pattern.strip_prefix("**.") {
        Some(apex) => vec![apex.to_owned(), format!("*.{apex}")],
        None => vec![pattern.to_owned()],
    };
    spellings
        .iter()
        .map(|text| Ok(text.parse::<HostPattern>()?.hosts))
        .collect()
}
