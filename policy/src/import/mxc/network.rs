//! MXC's two network shapes: address ranges and ports since 1.0, host names before.

use ipnet::IpNet;

use crate::import::Outcome;
use crate::import::reader::Fate::{Grant, Holds, Read, Unenforceable};
use crate::import::reader::{Fate, Field, Reader, Table};
use crate::import::srt::address_range;
use crate::{Error, HostPattern, Hosts, Ports};

pub(super) const OWN_PROXY: Fate = Unenforceable(
    "your own proxy may refuse more than this file does. Remove the key, and name the proxy in HTTPS_PROXY",
);

const NETWORK: &[(&str, Fate)] = &[
    ("egress", Read),
    ("ingress", Read),
    ("defaultPolicy", Read),
    ("allowOutbound", Read),
    ("allowedHosts", Read),
    ("blockedHosts", Read),
    ("enforcementMode", Holds("rules are enforced on the host")),
    (
        "allowLocalNetwork",
        Grant("allow a private host by its exact name, and publish a port with -p"),
    ),
    ("removeRulesOnExit", Holds("belljar changes no firewall")),
    ("proxy", OWN_PROXY),
];

const INGRESS: &[(&str, Fate)] = &[
    ("default", Grant("publish a port with -p")),
    (
        "hostLoopback",
        Grant("publish a port with -p, and open one of the host's with --host-port"),
    ),
];

/// Ranges times ports, after exceptions are cut out.
const MAX_RULES: usize = 100_000;
const MAX_EXCEPTIONS: usize = 64;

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
            "this key is of the older shape, which cannot be mixed with `egress`",
        )),
        (Some(table), None) => egress(reader, table),
        (None, _) => host_lists(reader, &network),
    }
}

fn everything() -> HostPattern {
    HostPattern {
        hosts: Hosts::Any,
        ports: Ports::Any,
    }
}

fn host_lists(reader: &mut Reader<'_>, network: &Table<'_>) -> Result<(), Error> {
    let allowed = reader.items(network.get("allowedHosts"))?;
    let outbound = reader.flag(network.get("allowOutbound"))?;
    let policy = network
        .get("defaultPolicy")
        .map(|field| reader.word(field, &["allow", "block"]))
        .transpose()?;
    let is_open = outbound != Some(false) && policy != Some("block");
    for field in ["defaultPolicy", "allowOutbound"]
        .into_iter()
        .filter_map(|key| network.get(key))
    {
        if !is_open {
            reader.holds(field, "nothing gets out without a rule");
        } else if allowed.is_empty() {
            reader.allow(field, everything().into());
        } else {
            reader.note(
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
            _ if outbound == Some(false) => reader.dropped(&entry, "`allowOutbound` is off"),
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
            Ok(_) => reader.dropped(&entry, "MXC takes only a name, an address or a range here"),
            Err(error) => reader.dropped(&entry, error.to_string()),
        }
    }
    for entry in reader.items(network.get("blockedHosts"))? {
        let host: HostPattern = reader
            .read::<String>(&entry)?
            .parse()
            .map_err(|error| reader.unenforceable(&entry, error))?;
        reader.deny(&entry, host.into());
    }
    Ok(())
}

fn egress(reader: &mut Reader<'_>, table: &Field<'_>) -> Result<(), Error> {
    let egress = reader.table(
        Some(table),
        &[("default", Read), ("allow", Read), ("deny", Read)],
    )?;
    if let Some(field) = egress.get("default") {
        match reader.word(field, &["allow", "deny"])? {
            "allow" => reader.allow(field, everything().into()),
            _ => reader.holds(field, "nothing gets out without a rule"),
        }
    }
    let mut room = MAX_RULES;
    for (key, is_allow) in [("allow", true), ("deny", false)] {
        for entry in reader.items(egress.get(key))? {
            let rule = reader.table(Some(&entry), &[("to", Read), ("ports", Read)])?;
            let hosts = destinations(reader, rule.get("to"))?;
            let ports = tcp_ports(reader, rule.get("ports"), is_allow)?;
            room = room.checked_sub(hosts.len() * ports.len()).ok_or_else(|| {
                reader.error(
                    &entry,
                    format_args!("the file comes to over {MAX_RULES} rules"),
                )
            })?;
            if hosts.is_empty() {
                reader.holds(&entry, "its exceptions leave no address");
            }
            for (hosts, &ports) in hosts
                .iter()
                .flat_map(|hosts| ports.iter().map(move |ports| (hosts, ports)))
            {
                let rule = HostPattern {
                    hosts: hosts.clone(),
                    ports,
                }
                .into();
                if is_allow {
                    reader.allow(&entry, rule)
                } else {
                    reader.deny(&entry, rule)
                }
            }
        }
    }
    Ok(())
}

/// In MXC a list that is left out means all, and an empty one is invalid.
fn non_empty<'n>(reader: &mut Reader<'_>, list: &Field<'n>) -> Result<Vec<Field<'n>>, Error> {
    let items = reader.items(Some(list))?;
    if items.is_empty() {
        Err(reader.error(list, "the list cannot be empty: leave it out to mean all"))
    } else {
        Ok(items)
    }
}

fn destinations(reader: &mut Reader<'_>, list: Option<&Field<'_>>) -> Result<Vec<Hosts>, Error> {
    let Some(list) = list else {
        return Ok(vec![Hosts::Any]);
    };
    let range = |reader: &Reader<'_>, field: &Field<'_>| {
        let range = address_range(&reader.read::<String>(field)?).map(|range| range.trunc());
        range.ok_or_else(|| {
            reader.error(field, "expected a range of addresses, such as 192.0.2.0/24")
        })
    };
    let mut all = Vec::new();
    for entry in non_empty(reader, list)? {
        let peer = reader.table(Some(&entry), &[("cidr", Read), ("except", Read)])?;
        let mut ranges = vec![range(
            reader,
            peer.get("cidr")
                .ok_or_else(|| reader.error(&entry, "`cidr` is missing"))?,
        )?];
        for (count, exception) in reader.items(peer.get("except"))?.iter().enumerate() {
            if count == MAX_EXCEPTIONS || all.len() > MAX_RULES {
                return Err(reader.error(
                    exception,
                    format_args!(
                        "a range can have {MAX_EXCEPTIONS} exceptions, and a file {MAX_RULES} rules"
                    ),
                ));
            }
            let hole = range(reader, exception)?;
            ranges = ranges
                .into_iter()
                .flat_map(|range| without(range, hole))
                .collect();
        }
        all.extend(ranges);
    }
    // Every address of both families is every host, so names are covered too.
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

/// What is left of `range` when `hole` is cut out.
fn without(range: IpNet, hole: IpNet) -> Vec<IpNet> {
    if hole.contains(&range) {
        Vec::new()
    } else if range.contains(&hole) {
        let halves = range.subnets(range.prefix_len() + 1).into_iter().flatten();
        halves.flat_map(|half| without(half, hole)).collect()
    } else {
        vec![range]
    }
}

fn tcp_ports(
    reader: &mut Reader<'_>,
    list: Option<&Field<'_>>,
    is_allow: bool,
) -> Result<Vec<Ports>, Error> {
    let Some(list) = list else {
        return Ok(vec![Ports::Any]);
    };
    let mut all = Vec::new();
    for entry in non_empty(reader, list)? {
        let keys = reader.table(
            Some(&entry),
            &[("protocol", Read), ("port", Read), ("endPort", Read)],
        )?;
        let protocol = keys
            .get("protocol")
            .map(|field| reader.word(field, &["any", "tcp", "udp", "icmp"]))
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
            _ if is_allow => reader.dropped(&entry, "only TCP leaves the guest"),
            _ => reader.holds(&entry, "only TCP leaves the guest"),
        }
    }
    Ok(all)
}
