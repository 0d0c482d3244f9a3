//! Which addresses an allowed name may lead to.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{Ipv4Net, Ipv6Net};

use crate::resolver::{Resolver, SystemResolver};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    Public,
    /// Open only to a rule that names the host exactly.
    Private,
    /// Never open. Says what the address is.
    Closed(&'static str),
}

const LOOPBACK: Class = Class::Closed("a loopback address");
const LINK_LOCAL: Class = Class::Closed("a link-local address");
const METADATA: Class = Class::Closed("a cloud's metadata address");
const RESERVED: Class = Class::Closed("a reserved address");
const OWN: Class = Class::Closed("one of the host's own addresses");

const fn v4(octets: [u8; 4], prefix: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::from_octets(octets), prefix)
}

const fn v6(segments: [u16; 8], prefix: u8) -> Ipv6Net {
    Ipv6Net::new_assert(Ipv6Addr::from_segments(segments), prefix)
}

/// The first range that holds an address decides.
const V4_RANGES: &[(Ipv4Net, Class)] = &[
    (v4([169, 254, 169, 254], 32), METADATA),
    (v4([100, 100, 100, 200], 32), METADATA), // Alibaba
    (v4([168, 63, 129, 16], 32), METADATA),   // Azure's host agent
    (v4([192, 0, 0, 0], 24), RESERVED),       // protocol assignments, and Oracle's metadata
    (v4([0, 0, 0, 0], 8), RESERVED),          // Linux sends 0.0.0.0 to the host itself
    (v4([224, 0, 0, 0], 3), RESERVED),        // multicast, future use, broadcast
    (v4([127, 0, 0, 0], 8), LOOPBACK),
    (v4([169, 254, 0, 0], 16), LINK_LOCAL),
    (v4([10, 0, 0, 0], 8), Class::Private),
    (v4([172, 16, 0, 0], 12), Class::Private),
    (v4([192, 168, 0, 0], 16), Class::Private),
    (v4([100, 64, 0, 0], 10), Class::Private), // carriers' NAT, and mesh VPNs
    (v4([198, 18, 0, 0], 15), Class::Private), // benchmarking, and some VPNs
    (v4([0, 0, 0, 0], 0), Class::Public),
];

const V6_RANGES: &[(Ipv6Net, Class)] = &[
    (v6([0xfd00, 0xec2, 0, 0, 0, 0, 0, 0], 32), METADATA), // AWS
    (v6([0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254], 128), METADATA), // Google
    (
        v6([0xfd00, 0xc1, 0, 0, 0, 0, 0xa9fe, 0xa9fe], 128),
        METADATA,
    ), // Oracle
    (v6([0, 0, 0, 0, 0, 0, 0, 1], 128), LOOPBACK),
    (v6([0xfe80, 0, 0, 0, 0, 0, 0, 0], 10), LINK_LOCAL),
    (v6([0x2001, 0, 0, 0, 0, 0, 0, 0], 32), RESERVED), // Teredo
    (v6([0xfc00, 0, 0, 0, 0, 0, 0, 0], 7), Class::Private),
    (v6([0xfec0, 0, 0, 0, 0, 0, 0, 0], 10), Class::Private),
    (v6([0x2000, 0, 0, 0, 0, 0, 0, 0], 3), Class::Public),
];

/// The IPv4 address that an IPv6 one stands for: mapped, behind NAT64, or by 6to4.
pub(super) fn unwrapped(ip: IpAddr) -> IpAddr {
    let IpAddr::V6(v6) = ip else { return ip };
    match v6.segments() {
        [0, 0, 0, 0, 0, 0xffff, high, low]
        | [0x64, 0xff9b, 0, 0, 0, 0, high, low]
        | [0x2002, high, low, ..] => {
            Ipv4Addr::from_bits(u32::from(high) << 16 | u32::from(low)).into()
        }
        _ => ip,
    }
}

pub(super) fn classify(ip: IpAddr, own: &[IpAddr]) -> Class {
    let inner = unwrapped(ip);
    let class = match inner {
        IpAddr::V4(ip) => V4_RANGES
            .iter()
            .find(|(net, _)| net.contains(&ip))
            .map(|range| range.1),
        IpAddr::V6(ip) => V6_RANGES
            .iter()
            .find(|(net, _)| net.contains(&ip))
            .map(|range| range.1),
    };
    match class.unwrap_or(RESERVED) {
        Class::Public | Class::Private if own.contains(&ip) || own.contains(&inner) => OWN,
        class => class,
    }
}

/// What the proxy has against `ip`, such as "a loopback address", if anything. `exact` says that
/// the rule which leads there names its host exactly. Nothing is dialled.
pub fn refused_address(ip: IpAddr, exact: bool) -> io::Result<Option<&'static str>> {
    Ok(match classify(ip, &SystemResolver.own_addresses()?) {
        Class::Closed(what) => Some(what),
        Class::Private if !exact => Some("a private address"),
        Class::Private | Class::Public => None,
    })
}

#[cfg(test)]
mod tests {

    use super::*;

    #[test]
    fn every_spelling_of_an_address_gets_its_class() {
        let own = ["203.0.113.7", "10.1.1.1", "2001:db8::7"].map(|ip| ip.parse().unwrap());
        for (class, addresses) in [
            (
                Class::Public,
                "203.0.113.8 172.32.0.1 100.128.0.1 2001:db8::8 64:ff9b::203.0.113.8",
            ),
            (
                Class::Private,
                "10.0.0.1 172.31.255.255 192.168.1.1 100.64.0.1 fd12::1 ::ffff:10.0.0.1",
            ),
            (
                LOOPBACK,
                "127.0.0.1 127.9.9.9 ::1 ::ffff:127.0.0.1 64:ff9b::7f00:1 2002:7f00:1::",
            ),
            (LINK_LOCAL, "169.254.170.2 fe80::1"),
            (
                METADATA,
                "169.254.169.254 ::ffff:a9fe:a9fe 100.100.100.200 168.63.129.16 fd00:ec2::254",
            ),
            (
                RESERVED,
                "0.0.0.0 0.1.2.3 :: ::127.0.0.1 224.0.0.1 255.255.255.255 ff02::1 64:ff9b:1::1",
            ),
            (OWN, "203.0.113.7 10.1.1.1 ::ffff:203.0.113.7 2001:db8::7"),
        ] {
            for address in addresses.split(' ') {
                assert_eq!(classify(address.parse().unwrap(), &own), class, "{address}");
            }
        }
    }
}
