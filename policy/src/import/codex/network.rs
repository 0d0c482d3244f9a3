//! Imports Codex's network settings, which are spread over an on/off key, the proxy feature and the
//! permission profile.
//!
//! The importer collects all of them in [`NetworkSettings`], and only then adds rules to the
//! policy, because a later table can override an earlier one.

use std::collections::BTreeMap;

use crate::import::Outcome;
use crate::import::reader::KeyAction::{
    AlreadyTrue, DroppedGrant, Parse, Unenforceable, Unrelated,
};
use crate::import::reader::{Field, KeyAction, Reader, Table};
use crate::syntax::Value;
use crate::{Error, HostPattern, Hosts, Method, Ports, Rule, ValueError};

const LISTENER: KeyAction = Unrelated("it tunes Codex's own proxy, which belljar's replaces");
const SOCKETS: KeyAction = DroppedGrant("the guest cannot reach the host's sockets");

const NETWORK: &[(&str, KeyAction)] = &[
    ("enabled", Parse),
    ("mode", Parse),
    ("domains", Parse),
    ("allowed_domains", Parse),
    ("denied_domains", Parse),
    ("allow_local_binding", Parse),
    ("policy", Parse),
    ("mitm", Parse),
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

const MITM: &[(&str, KeyAction)] = &[
    (
        "hooks",
        Unenforceable(
            "write each hook as a rule with `methods` and `paths`, and a secret, in a belljar policy",
        ),
    ),
    ("actions", Unrelated("only hooks use them")),
    ("version", AlreadyTrue("TLS is inspected")),
];

/// The network settings collected from all of the file's tables.
#[derive(Default)]
pub(super) struct NetworkSettings<'n> {
    /// The key that enables the network, or `None` if the network is off.
    enabled_by: Option<Field<'n>>,
    /// Whether Codex's proxy is on. Without it, Codex ignores the domains and leaves the network
    /// open.
    has_proxy: bool,
    /// Whether `mode = "limited"` is set, which allows only `GET`, `HEAD` and `OPTIONS`.
    is_limited: bool,
    /// Whether host names may resolve to private addresses. This is true only if every table that
    /// sets `allow_local_binding` sets it to true.
    private: Option<bool>,
    allowed: BTreeMap<String, Field<'n>>,
    /// A profile's denied domains, which a profile that extends it can override.
    denied: BTreeMap<String, Field<'n>>,
    /// The proxy's denied domains, which no profile can override.
    always_denied: BTreeMap<String, Field<'n>>,
}

impl<'n> NetworkSettings<'n> {
    /// Enables or disables the network, and overrides any earlier setting.
    pub fn set_enabled(&mut self, reader: &mut Reader<'_>, field: &Field<'n>, enabled: bool) {
        if let Some(earlier) = self.enabled_by.take() {
            reader.report_unrelated(&earlier, "a profile that extends this one overrides it");
        }
        if enabled {
            self.enabled_by = Some(field.clone());
        } else {
            reader.report_already_true(field, "the network is blocked unless a rule allows it");
        }
    }

    /// Reads the settings of Codex's own proxy: a Boolean that turns the proxy on or off, or a
    /// table. After a table, no permission profile can override the domains that are denied so far.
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
            reader.report_already_true(&enabled, "everything goes through belljar's proxy");
        }
        Ok(())
    }

    /// Merges a permission profile's `network` table into these settings. Its `enabled` key turns
    /// the network on or off.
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
            self.set_enabled(reader, enabled, reader.read(enabled)?);
        }
        Ok(())
    }

    /// Merges the keys that the proxy's table and a profile's table share into these settings, and
    /// returns the table's fields for the caller to read the rest. Fails if the table has
    /// `mitm.hooks`, which belljar cannot enforce.
    fn read_table(
        &mut self,
        reader: &mut Reader<'_>,
        field: &Field<'n>,
    ) -> Result<Table<'n>, Error> {
        let table = reader.table(Some(field), NETWORK)?;
        if let Some(mode) = table.get("mode") {
            self.is_limited |= reader.read_keyword(mode, &["full", "limited"])? == "limited";
            reader.report_carried_over(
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
            reader.report_carried_over(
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
                reader.report_already_true(mitm, "TLS is inspected")
            }
            mitm => drop(reader.table(mitm, MITM)?),
        }
        self.read_domains(reader, &table)?;
        Ok(table)
    }

    /// Merges a table's allowed and denied domains into these settings. They override earlier
    /// entries for the same domain. The value `none` counts as a deny.
    fn read_domains(&mut self, reader: &mut Reader<'_>, table: &Table<'n>) -> Result<(), Error> {
        let mut allowed = Vec::new();
        let mut denied = Vec::new();
        for (pattern, field) in reader.entries(table.get("domains"))? {
            let list = if reader.read_keyword(&field, &["allow", "deny", "none"])? == "allow" {
                &mut allowed
            } else {
                &mut denied
            };
            list.push((normalize_domain(pattern), field));
        }
        for (key, list) in [
            ("allowed_domains", &mut allowed),
            ("denied_domains", &mut denied),
        ] {
            for field in reader.items(table.get(key))? {
                list.push((normalize_domain(&reader.read::<String>(&field)?), field));
            }
        }

        // Denies are applied second, so that they win within one table.
        for (pattern, field) in allowed {
            let replaced = [
                self.denied.remove(&pattern),
                self.allowed.insert(pattern, field),
            ];
            for field in replaced.iter().flatten() {
                reader.report_unrelated(field, "a later entry overrides it");
            }
        }
        for (pattern, field) in denied {
            let replaced = [
                self.allowed.remove(&pattern),
                self.denied.insert(pattern, field),
            ];
            for field in replaced.iter().flatten() {
                reader.report_unrelated(field, "another entry overrides it");
            }
        }
        Ok(())
    }

    /// Adds the collected rules to the reader's document. Denies are always added, and allows only
    /// if the network is on. A network that is on, with neither Codex's proxy nor an allowed
    /// domain, allows every host. Fails if a denied domain cannot be converted.
    pub fn finish(self, reader: &mut Reader<'_>) -> Result<(), Error> {
        for (pattern, field) in self.denied.iter().chain(&self.always_denied) {
            for hosts in
                parse_domain(pattern).map_err(|error| reader.unenforceable_error(field, error))?
            {
                reader.deny(field, HostPattern::from(hosts).into());
            }
        }

        let Some(enabled_by) = &self.enabled_by else {
            for field in self.allowed.values() {
                reader.report_dropped(field, "this file leaves Codex's network off");
            }
            return Ok(());
        };
        if self.has_proxy {
            reader.report_carried_over(enabled_by, "the allowed domains can be reached");
        } else if self.allowed.is_empty() {
            reader.allow(enabled_by, self.allow_rule(Hosts::Any));
        } else {
            let result = "only the allowed domains can be reached. Codex ignores them and leaves the network open, since `features.network_proxy` is off";
            reader.report_outcome(enabled_by, Outcome::CarriedOver, true, result);
        }
        for (pattern, field) in &self.allowed {
            match parse_domain(pattern) {
                Ok(list) => {
                    for hosts in list {
                        reader.allow(field, self.allow_rule(hosts));
                    }
                }
                Err(error) => reader.report_dropped(field, error.to_string()),
            }
        }
        Ok(())
    }

    /// Returns the allow rule for `hosts` on every port, with the limits that the settings impose.
    fn allow_rule(&self, hosts: Hosts) -> Rule {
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

/// Lower-cases a pattern and removes its port and trailing dot, as Codex does.
fn normalize_domain(pattern: &str) -> String {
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

/// Parses a Codex domain pattern. `**.a.com` matches both `a.com` and its subdomains.
fn parse_domain(pattern: &str) -> Result<Vec<Hosts>, ValueError> {
    if pattern.contains('/') {
        return Err(ValueError::new(
            pattern,
            "a Codex domain pattern",
            "write only the name",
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
