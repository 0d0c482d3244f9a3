//! Reads the packet that opens a TCP connection (a SYN), and builds the packets that answer it. See
//! RFC 9293, section 3.1.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

pub const SYN: u8 = 0x02;
pub const RST: u8 = 0x04;
pub const ACK: u8 = 0x10;
const TCP: u8 = 6;
const TCP_HEADER_BYTES: usize = 20;
const CHECKSUM: std::ops::Range<usize> = 16..18;
const HOP_LIMIT: u8 = 64;

/// The two ends of a connection.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Endpoints {
    pub client: SocketAddr,
    pub server: SocketAddr,
}

impl Endpoints {
    /// Takes the addresses of an accepted socket. Fails if they are not IP addresses.
    pub fn new(client: Option<SocketAddr>, server: Option<SocketAddr>) -> io::Result<Self> {
        let (client, server) = client.zip(server).ok_or(io::ErrorKind::AddrNotAvailable)?;
        // This drops an IPv6 address's flow label and scope, which a parsed SYN does not have.
        let [client, server] = [client, server].map(|end| SocketAddr::new(end.ip(), end.port()));
        Ok(Self { client, server })
    }
}

/// A client's request for a connection.
pub struct Syn {
    pub endpoints: Endpoints,
    sequence: u32,
    /// The TCP header, with its options.
    segment: Vec<u8>,
}

impl Syn {
    /// Parses what a raw socket received from `source`. For IPv4 that begins with the IP header.
    /// For IPv6 it does not, so the destination is `local`, to which the socket is bound.
    pub fn parse(packet: &[u8], source: IpAddr, local: IpAddr) -> Option<Self> {
        let (destination, segment) = if source.is_ipv4() {
            let header_bytes = usize::from(packet.first()? & 0xf) * 4;
            let destination = Ipv4Addr::from_octets(*packet.get(16..)?.first_chunk()?);
            (destination.into(), packet.get(header_bytes..)?)
        } else {
            (local, packet)
        };
        let header: &[u8; TCP_HEADER_BYTES] = segment.first_chunk()?;
        let port_at = |offset: usize| u16::from_be_bytes([header[offset], header[offset + 1]]);
        Some(Self {
            endpoints: Endpoints {
                client: SocketAddr::new(source, port_at(0)),
                server: SocketAddr::new(destination, port_at(2)),
            },
            sequence: u32::from_be_bytes(*header[4..].first_chunk()?),
            segment: segment.into(),
        })
    }

    /// Returns this SYN as an IP packet.
    pub fn repeat(&self) -> Vec<u8> {
        let Endpoints { client, server } = self.endpoints;
        ip_packet(client.ip(), server.ip(), self.segment.clone())
    }

    /// Returns the IP packet with which a server refuses this SYN.
    pub fn reset(&self) -> Vec<u8> {
        const FIVE_WORDS_OF_HEADER: u8 = 5 << 4;
        let Endpoints { client, server } = self.endpoints;
        let segment = [
            &server.port().to_be_bytes()[..],
            &client.port().to_be_bytes(),
            &0_u32.to_be_bytes(),
            &self.sequence.wrapping_add(1).to_be_bytes(),
            &[FIVE_WORDS_OF_HEADER, RST | ACK],
            // The window, the checksum and the urgent pointer.
            &[0; 6],
        ];
        ip_packet(server.ip(), client.ip(), segment.concat())
    }
}

/// Puts an IP header before `segment`, and sets the segment's checksum. The loopback leaves that of
/// a received segment unfinished.
fn ip_packet(source: IpAddr, destination: IpAddr, mut segment: Vec<u8>) -> Vec<u8> {
    let octets = |address| match address {
        IpAddr::V4(address) => address.octets().to_vec(),
        IpAddr::V6(address) => address.octets().to_vec(),
    };
    let addresses = [octets(source), octets(destination)].concat();
    let [.., high, low] = segment.len().to_be_bytes();

    segment[CHECKSUM].fill(0);
    let sum = checksum(&[&addresses[..], &[0, TCP, high, low], &segment].concat());
    segment[CHECKSUM].copy_from_slice(&sum);

    let header: &[u8] = if source.is_ipv4() {
        // The kernel fills in the length, the identifier and the header's checksum.
        &[0x45, 0, 0, 0, 0, 0, 0, 0, HOP_LIMIT, TCP, 0, 0]
    } else {
        &[0x60, 0, 0, 0, high, low, TCP, HOP_LIMIT]
    };
    [header, &addresses, &segment].concat()
}

/// Returns the Internet checksum of `bytes` (RFC 1071).
fn checksum(bytes: &[u8]) -> [u8; 2] {
    let word = |pair: &[u8]| u32::from(pair[0]) << 8 | u32::from(*pair.get(1).unwrap_or(&0));
    let mut sum: u32 = bytes.chunks(2).map(word).sum();
    while sum > 0xffff {
        sum = (sum >> 16) + (sum & 0xffff);
    }
    let [.., high, low] = (!sum).to_be_bytes();
    [high, low]
}
