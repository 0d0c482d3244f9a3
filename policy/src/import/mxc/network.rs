//! Imports the two network formats of Microsoft's MXC sandbox. Since version 1.0, the `egress`
//! table lists address ranges and ports. The older format lists host names.

use ipnet::IpNet;

use crate::import::Outcome;
use crate::import::reader::KeyAction::{AlreadyTrue, DroppedGrant, Parse, Unenforceable};
use crate::import::reader::{Field, KeyAction, Reader, Table};
use crate::import::srt::parse_address_range;
use crate::{Error, HostPattern, Hosts, Ports};

/// The action for a key that names the user's own proxy: the import fails.
pub(super) const CUSTOM_PROXY: KeyAction = Unenforceable(
    "your own proxy may refuse more than this file does. Remove the key, and name the proxy in HTTPS_PROXY",
);

const NETWORK: &[(&str, KeyAction)] = &[
    ("egress", Parse),
    ("ingress", Parse),
    ("defaultPolicy", Parse),
    ("allowOutbound", Parse),
    ("allowedHosts", Parse),
    ("blockedHosts", Parse),
    (
        "enforcementMode",
        AlreadyTrue("rules are enforced on the host"),
    ),
    (
        "allowLocalNetwork",
        DroppedGrant("allow a private host by its exact name, and publish a port with -p"),
    ),
    (
        "removeRulesOnExit",
        AlreadyTrue("belljar changes no firewall"),
    ),
    ("proxy", CUSTOM_PROXY),
];

const INGRESS: &[(&str, KeyAction)] = &[
    ("default", DroppedGrant("publish a port with -p")),
    (
        "hostLoopback",
        DroppedGrant("publish a port with -p, and open one of the host's with --host-port"),
    ),
];

/// The maximum number of rules. Each pair of an address range and a port range is one rule, after
/// the exceptions are subtracted.
const MAX_RULES: usize = 100_000;
/// The maximum number of entries in the `except` list of one address range.
const MAX_EXCEPTIONS: usize = 64;

/// Adds the rules in the `network` table to the reader's document. Fails if the table mixes the two
/// formats.
pub(super) fn import(reader: &mut Reader<'_>, table: Option<&Field<'_>>) -> Result<(), Error> {
    let network = reader.table(table, NETWORK)?;
    reader.table(network.get("ingress"), INGRESS)?;
    let older = [
        "defaultPolicy",
        "allowOutbound",
        "allowedHosts",
        "blockedHosts",
    ]
    .into_iter()
    .find_map(|key| network.get(key));
    match (network.get("egress"), older) {
        (Some(_), Some(older)) => Err(reader.error(
            older,
            "this key is from the older format, which cannot be mixed with `egress`",
        )),
        (Some(table), None) => import_egress(reader, table),
        (None, _) => import_host_lists(reader, &network),
    }
}

fn any_host_and_port() -> HostPattern {
    HostPattern {
        hosts: Hosts::Any,
        ports: Ports::Any,
    }
}

/// Imports `allowedHosts`, `blockedHosts` and the default policy of the older format. A default
/// that opens the network allows every host only if `allowedHosts` is empty. Fails if a blocked
/// host cannot be converted.
fn import_host_lists(reader: &mut Reader<'_>, network: &Table<'_>) -> Result<(), Error> {
    let allowed = reader.items(network.get("allowedHosts"))?;
    let outbound = reader.read_bool(network.get("allowOutbound"))?;
    let policy = network
        .get("defaultPolicy")
        .map(|field| reader.read_keyword(field, &["allow", "block"]))
        .transpose()?;
    let is_open = outbound != Some(false) && policy != Some("block");
    for field in ["defaultPolicy", "allowOutbound"]
        .into_iter()
        .filter_map(|key| network.get(key))
    {
        if !is_open {
            reader.report_already_true(field, "the network is blocked unless a rule allows it");
        } else if allowed.is_empty() {
            reader.allow(field, any_host_and_port().into());
        } else {
            reader.report_outcome(
                field,
                Outcome::CarriedOver,
                true,
                "only `allowedHosts` can be reached",
            );
        }
    }

    for entry in allowed {
        let text: String = reader.read(&entry)?;
        match text.parse::<HostPattern>() {
            _ if outbound == Some(false) => reader.report_dropped(&entry, "`allowOutbound` is off"),
            Ok(HostPattern {
                hosts,
                ports: Ports::Unstated,
            }) if !text.contains('*') && !text.contains("://") => {
                reader.allow(
                    &entry,
                    HostPattern {
                        hosts,
                        ports: Ports::Any,
                    }
                    .into(),
                );
            }
            Ok(_) => reader.report_dropped(
                &entry,
                "MXC accepts only a name, an address or a range here",
            ),
            Err(error) => reader.report_dropped(&entry, error.to_string()),
        }
    }
    for entry in reader.items(network.get("blockedHosts"))? {
        let host: HostPattern = reader
            .read::<String>(&entry)?
            .parse()
            .map_err(|error| reader.unenforceable_error(&entry, error))?;
        reader.deny(&entry, host.into());
    }
    Ok(())
}

/// Imports the `egress` table of the current format, as one allow or deny rule for each pair of an
/// address range and a port range. Fails if that makes more than [`MAX_RULES`] rules.
fn import_egress(reader: &mut Reader<'_>, table: &Field<'_>) -> Result<(), Error> {
    let egress = reader.table(
        Some(table),
        &[("default", Parse), ("allow", Parse), ("deny", Parse)],
    )?;
    if let Some(field) = egress.get("default") {
        match reader.read_keyword(field, &["allow", "deny"])? {
            "allow" => reader.allow(field, any_host_and_port().into()),
            _ => {
                reader.report_already_true(field, "the network is blocked unless a rule allows it")
            }
        }
    }

    let mut remaining_rules = MAX_RULES;
    for (key, is_allow) in [("allow", true), ("deny", false)] {
        for entry in reader.items(egress.get(key))? {
            let rule = reader.table(Some(&entry), &[("to", Parse), ("ports", Parse)])?;
            let hosts = read_destinations(reader, rule.get("to"))?;
            let ports = read_tcp_ports(reader, rule.get("ports"), is_allow)?;
            remaining_rules = remaining_rules
                .checked_sub(hosts.len() * ports.len())
                .ok_or_else(|| {
                    reader.error(
                        &entry,
                        format_args!("the file expands to over {MAX_RULES} rules"),
                    )
                })?;
            if hosts.is_empty() {
                reader.report_already_true(&entry, "its exceptions leave no address");
            }
            for hosts in &hosts {
                for &ports in &ports {
                    let rule = HostPattern {
                        hosts: hosts.clone(),
                        ports,
                    }
                    .into();
                    if is_allow {
                        reader.allow(&entry, rule);
                    } else {
                        reader.deny(&entry, rule);
                    }
                }
            }
        }
    }
    Ok(())
}

/// Returns the items of a list, and fails if it is empty. In MXC an absent list means "all", and an
/// empty list is invalid.
fn non_empty_items<'n>(reader: &mut Reader<'_>, list: &Field<'n>) -> Result<Vec<Field<'n>>, Error> {
    let items = reader.items(Some(list))?;
    if items.is_empty() {
        Err(reader.error(list, "the list cannot be empty: leave it out to mean all"))
    } else {
        Ok(items)
    }
}

/// Reads a rule's `to` list, and returns its address ranges without their exceptions. Returns
/// [`Hosts::Any`] if the list is absent, or has both `0.0.0.0/0` and `::/0`.
fn read_destinations(
    reader: &mut Reader<'_>,
    list: Option<&Field<'_>>,
) -> Result<Vec<Hosts>, Error> {
    let Some(list) = list else {
        return Ok(vec![Hosts::Any]);
    };
    let range = |reader: &Reader<'_>, field: &Field<'_>| {
        let range = parse_address_range(&reader.read::<String>(field)?).map(|range| range.trunc());
        range.ok_or_else(|| {
            reader.error(field, "expected a range of addresses, such as 192.0.2.0/24")
        })
    };
    let mut all = Vec::new();
    for entry in non_empty_items(reader, list)? {
        let peer = reader.table(Some(&entry), &[("cidr", Parse), ("except", Parse)])?;
        let cidr = peer
            .get("cidr")
            .ok_or_else(|| reader.error(&entry, "`cidr` is missing"))?;
        let mut ranges = vec![range(reader, cidr)?];
        for (count, exception) in reader.items(peer.get("except"))?.iter().enumerate() {
            if count == MAX_EXCEPTIONS || all.len() > MAX_RULES {
                return Err(reader.error(
                    exception,
                    format_args!(
                        "a range can have {MAX_EXCEPTIONS} exceptions, and a file {MAX_RULES} rules"
                    ),
                ));
            }
            let excluded = range(reader, exception)?;
            ranges = ranges
                .into_iter()
                .flat_map(|range| subtract_range(range, excluded))
                .collect();
        }
        all.extend(ranges);
    }

    // Ranges that cover all of IPv4 and all of IPv6 mean every host, including those given by name.
    let has_all = |v4: bool| {
        all.iter()
            .any(|range| range.prefix_len() == 0 && range.addr().is_ipv4() == v4)
    };
    Ok(if has_all(true) && has_all(false) {
        vec![Hosts::Any]
    } else {
        all.into_iter().map(Hosts::from).collect()
    })
}

/// Returns the ranges that cover `range` without `excluded`.
fn subtract_range(range: IpNet, excluded: IpNet) -> Vec<IpNet> {
    if excluded.contains(&range) {
        Vec::new()
    } else if range.contains(&excluded) {
        let halves = range.subnets(range.prefix_len() + 1).into_iter().flatten();
        halves
            .flat_map(|half| subtract_range(half, excluded))
            .collect()
    } else {
        vec![range]
    }
}

/// Reads a rule's `ports` list, and returns the TCP ports. Entries for other protocols are reported
/// and skipped. An absent list means every port.
fn read_tcp_ports(
    reader: &mut Reader<'_>,
    list: Option<&Field<'_>>,
    is_allow: bool,
) -> Result<Vec<Ports>, Error> {
    let Some(list) = list else {
        return Ok(vec![Ports::Any]);
    };
    let mut all = Vec::new();
    for entry in non_empty_items(reader, list)? {
        let keys = reader.table(
            Some(&entry),
            &[("protocol", Parse), ("port", Parse), ("endPort", Parse)],
        )?;
        let protocol = keys
            .get("protocol")
            .map(|field| reader.read_keyword(field, &["any", "tcp", "udp", "icmp"]))
            .transpose()?;
        let number = |key| {
            keys.get(key)
                .map(|field| reader.read::<u16>(field))
                .transpose()
        };
        let ports = match (number("port")?, number("endPort")?) {
            (None, None) => Some(Ports::Any),
            (None, Some(_)) => None,
            (Some(first), last) => Ports::between(first, last.unwrap_or(first)),
        };
        let ports = ports.ok_or_else(|| {
            reader.error(
                &entry,
                "`port` is from 1 to 65535, and `endPort` is no lower",
            )
        })?;
        match protocol {
            None | Some("any" | "tcp") => all.push(ports),
            _ if is_allow => reader.report_dropped(&entry, "only TCP leaves the guest"),
            _ => reader.report_already_true(&entry, "only TCP leaves the guest"),
        }
    }
    Ok(all)
}
