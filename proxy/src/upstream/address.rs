//! Classifies IP addresses, to decide which ones an allowed name may resolve to.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{Ipv4Net, Ipv6Net};

use crate::resolver::{Resolver, SystemResolver};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum AddressClass {
    Public,
    /// Allowed only by a rule that names the host exactly.
    Private,
    /// Never allowed. The text describes the address.
    Forbidden(&'static str),
}

const LOOPBACK: AddressClass = AddressClass::Forbidden("a loopback address");
const LINK_LOCAL: AddressClass = AddressClass::Forbidden("a link-local address");
const METADATA: AddressClass = AddressClass::Forbidden("a cloud's metadata address");
const RESERVED: AddressClass = AddressClass::Forbidden("a reserved address");
const OWN: AddressClass = AddressClass::Forbidden("one of the host's own addresses");

const fn v4(octets: [u8; 4], prefix: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::from_octets(octets), prefix)
}

const fn v6(segments: [u16; 8], prefix: u8) -> Ipv6Net {
    Ipv6Net::new_assert(Ipv6Addr::from_segments(segments), prefix)
}

/// The first range that contains an address decides its class.
const V4_RANGES: &[(Ipv4Net, AddressClass)] = &[
    (v4([169, 254, 169, 254], 32), METADATA),
    (v4([100, 100, 100, 200], 32), METADATA), // Alibaba
    (v4([168, 63, 129, 16], 32), METADATA),   // Azure's host agent
    (v4([192, 0, 0, 0], 24), RESERVED),       // protocol assignments, and Oracle's metadata
    (v4([0, 0, 0, 0], 8), RESERVED),          // Linux sends 0.0.0.0 to the host itself
    (v4([224, 0, 0, 0], 3), RESERVED),        // multicast, future use, broadcast
    (v4([127, 0, 0, 0], 8), LOOPBACK),
    (v4([169, 254, 0, 0], 16), LINK_LOCAL),
    (v4([10, 0, 0, 0], 8), AddressClass::Private),
    (v4([172, 16, 0, 0], 12), AddressClass::Private),
    (v4([192, 168, 0, 0], 16), AddressClass::Private),
    (v4([100, 64, 0, 0], 10), AddressClass::Private), // carriers' NAT, and mesh VPNs
    (v4([198, 18, 0, 0], 15), AddressClass::Private), // benchmarking, and some VPNs
    (v4([0, 0, 0, 0], 0), AddressClass::Public),
];

/// An address that none of these ranges contains is reserved.
const V6_RANGES: &[(Ipv6Net, AddressClass)] = &[
    (v6([0xfd00, 0xec2, 0, 0, 0, 0, 0, 0], 32), METADATA), // AWS
    (v6([0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254], 128), METADATA), // Google
    (
        v6([0xfd00, 0xc1, 0, 0, 0, 0, 0xa9fe, 0xa9fe], 128),
        METADATA,
    ), // Oracle
    (v6([0, 0, 0, 0, 0, 0, 0, 1], 128), LOOPBACK),
    (v6([0xfe80, 0, 0, 0, 0, 0, 0, 0], 10), LINK_LOCAL),
    (v6([0x2001, 0, 0, 0, 0, 0, 0, 0], 32), RESERVED), // Teredo
    (v6([0xfc00, 0, 0, 0, 0, 0, 0, 0], 7), AddressClass::Private),
    (v6([0xfec0, 0, 0, 0, 0, 0, 0, 0], 10), AddressClass::Private),
    (v6([0x2000, 0, 0, 0, 0, 0, 0, 0], 3), AddressClass::Public),
];

/// Returns the IPv4 address inside an IPv4-mapped, NAT64 or 6to4 address. Returns any other address
/// unchanged.
pub(super) fn embedded_ipv4(ip: IpAddr) -> IpAddr {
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

/// Returns the class of `ip`. `own` lists the host's own addresses. An IPv6 address that embeds an
/// IPv4 address gets the class of that one.
pub(super) fn classify(ip: IpAddr, own: &[IpAddr]) -> AddressClass {
    let inner = embedded_ipv4(ip);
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
        AddressClass::Public | AddressClass::Private
            if own.contains(&ip) || own.contains(&inner) =>
        {
            OWN
        }
        class => class,
    }
}

/// Returns why the proxy would refuse `ip`, such as "a loopback address", or `None` if it would
/// not. `exact` says that the allow rule names its host with no wildcard, which permits a private
/// address. This dials nothing. Deny rules are not checked. Fails if the host's own addresses
/// cannot be listed.
pub fn refused_address(ip: IpAddr, exact: bool) -> io::Result<Option<&'static str>> {
    Ok(match classify(ip, &SystemResolver.own_addresses()?) {
        AddressClass::Forbidden(what) => Some(what),
        AddressClass::Private if !exact => Some("a private address"),
        AddressClass::Private | AddressClass::Public => None,
    })
}

#[cfg(test)]
mod tests {

    use super::*;

    #[test]
    fn classifies_every_address_form() {
        let own = ["203.0.113.7", "10.1.1.1", "2001:db8::7"].map(|ip| ip.parse().unwrap());
        for (class, addresses) in [
            (
                AddressClass::Public,
                "203.0.113.8 172.32.0.1 100.128.0.1 2001:db8::8 64:ff9b::203.0.113.8",
            ),
            (
                AddressClass::Private,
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
