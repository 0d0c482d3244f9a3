//! Configures the interfaces, and routes every IPv4 address to the loopback.
//!
//! Programs look for an interface with an address and a default route, to tell that they are online
//! or to print their own URL. So the guest has a dummy `eth0`, which never carries a connection.
//!
//! The image may have no `ip` program, so this module sends the rtnetlink(7) messages itself. A
//! message is a 16-byte header, a fixed struct for its type, and a list of attributes.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netdevice};

const LOOPBACK_INDEX: [u8; 4] = 1_u32.to_ne_bytes();
const AF_INET: u8 = 2;
/// The size of `struct nlmsghdr`.
const HEADER_BYTES: usize = 16;
/// The size of an attribute's length and type.
const ATTRIBUTE_HEADER_BYTES: usize = 4;
/// The interface that the kernel's dummy driver starts with.
const DUMMY: &str = "dummy0";
const PREFIX_LENGTH: u8 = 24;
/// `NLM_F_REQUEST | NLM_F_ACK`.
const REQUEST: u16 = 0x0005;
/// `NLM_F_CREATE`.
const CREATE: u16 = 0x0400;

/// Brings the interfaces up, gives the guest `guest_address`, and makes every IPv4 address local.
/// On a kernel without the dummy driver, the loopback gets the address.
pub fn install(guest_address: Ipv4Addr) -> io::Result<()> {
    let socket = rustix::net::socket_with(
        AddressFamily::NETLINK,
        SocketType::RAW,
        SocketFlags::CLOEXEC,
        None,
    )?;
    let own = guest_address.octets();
    let [a, b, c, _] = own;
    let add_local_route = |network: [u8; 4], prefix_length| {
        let attributes = [
            (libc::RTA_DST, &network[..]),
            (libc::RTA_OIF, &LOOPBACK_INDEX),
            (libc::RTA_PREFSRC, &own),
        ];
        add_route(&socket, LOCAL_ROUTE, prefix_length, &attributes)
    };

    set_link_up(&socket, LOOPBACK_INDEX, &[])?;
    if let Ok(index) = netdevice::name_to_index(&socket, DUMMY).map(u32::to_ne_bytes) {
        set_link_up(&socket, index, &[(libc::IFLA_IFNAME, b"eth0\0")])?;
        let attributes = [
            (libc::IFA_LOCAL, &own[..]),
            (libc::IFA_BROADCAST, &[a, b, c, 255]),
        ];
        add_address(&socket, index, PREFIX_LENGTH, &attributes)?;
        // This is only for show. The local routes take precedence, but must be added later, since
        // the kernel refuses a local gateway.
        let gateway = [a, b, c, 254];
        let attributes = [(libc::RTA_GATEWAY, &gateway[..]), (libc::RTA_OIF, &index)];
        add_route(&socket, GATEWAY_ROUTE, 0, &attributes)?;
        add_local_route([a, b, c, 0], PREFIX_LENGTH)?;
    } else {
        add_address(&socket, LOOPBACK_INDEX, 32, &[(libc::IFA_LOCAL, &own)])?;
    }
    add_local_route([0; 4], 0)
}

/// A message's attributes, as types and values.
type Attributes<'a> = &'a [(u16, &'a [u8])];

/// A route's table, protocol, scope and type.
type RouteKind = [u8; 4];
const LOCAL_ROUTE: RouteKind = [
    libc::RT_TABLE_LOCAL,
    libc::RTPROT_BOOT,
    libc::RT_SCOPE_HOST,
    libc::RTN_LOCAL,
];
const GATEWAY_ROUTE: RouteKind = [
    libc::RT_TABLE_MAIN,
    libc::RTPROT_BOOT,
    libc::RT_SCOPE_UNIVERSE,
    libc::RTN_UNICAST,
];

/// `ip link set`. The struct is `ifinfomsg`: family and type, index, flags, change mask.
fn set_link_up(socket: &OwnedFd, index: [u8; 4], attributes: Attributes<'_>) -> io::Result<()> {
    let up = libc::IFF_UP.to_ne_bytes();
    let link = [[0; 4], index, up, up];
    send_request(socket, libc::RTM_NEWLINK, REQUEST, &link, attributes)
}

/// `ip address add`. The struct is `ifaddrmsg`: family, prefix length, flags, scope, index.
fn add_address(
    socket: &OwnedFd,
    index: [u8; 4],
    prefix_length: u8,
    attributes: Attributes<'_>,
) -> io::Result<()> {
    let body = [[AF_INET, prefix_length, 0, libc::RT_SCOPE_UNIVERSE], index];
    send_request(
        socket,
        libc::RTM_NEWADDR,
        REQUEST | CREATE,
        &body,
        attributes,
    )
}

/// `ip route add`. The struct is `rtmsg`: family, two prefix lengths, type of service, then the
/// kind, and then flags.
fn add_route(
    socket: &OwnedFd,
    kind: RouteKind,
    prefix_length: u8,
    attributes: Attributes<'_>,
) -> io::Result<()> {
    let body = [[AF_INET, prefix_length, 0, 0], kind, [0; 4]];
    send_request(
        socket,
        libc::RTM_NEWROUTE,
        REQUEST | CREATE,
        &body,
        attributes,
    )
}

/// Sends one message and waits for the kernel's acknowledgement. Fails with the errno in the
/// acknowledgement, if it has one. The message's `body` is in 32-bit words.
fn send_request(
    socket: &OwnedFd,
    message_type: u16,
    flags: u16,
    body: &[[u8; 4]],
    attributes: Attributes<'_>,
) -> io::Result<()> {
    let mut payload = body.concat();
    for &(attribute_type, value) in attributes {
        let length = u16::try_from(ATTRIBUTE_HEADER_BYTES + value.len());
        payload.extend(length.map_err(io::Error::other)?.to_ne_bytes());
        payload.extend(attribute_type.to_ne_bytes());
        payload.extend(value);
        payload.resize(payload.len().next_multiple_of(4), 0);
    }

    let length = u32::try_from(HEADER_BYTES + payload.len()).map_err(io::Error::other)?;
    let sequence_and_port = [0; 8];
    let message = [
        &length.to_ne_bytes()[..],
        &message_type.to_ne_bytes(),
        &flags.to_ne_bytes(),
        &sequence_and_port,
        &payload,
    ]
    .concat();
    rustix::net::send(socket, &message, SendFlags::empty())?;

    // The acknowledgement is a header, followed by 0 or a negated errno.
    let mut reply = [0; HEADER_BYTES + 4];
    rustix::net::recv(socket, &mut reply, RecvFlags::empty())?;
    let [.., a, b, c, d] = reply;
    match i32::from_ne_bytes([a, b, c, d]) {
        0 => Ok(()),
        errno => Err(io::Error::from_raw_os_error(-errno)),
    }
}
