//! Configures the loopback interface, and routes every IPv4 address to it.
//!
//! The image may have no `ip` program, so this module sends the rtnetlink(7) messages itself. A
//! message is a 16-byte header, a fixed struct for its type, and a list of attributes.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

const LOOPBACK_INDEX: [u8; 4] = 1_u32.to_ne_bytes();
const AF_INET: u8 = 2;
/// The size of `struct nlmsghdr`.
const HEADER_BYTES: usize = 16;
/// The size of an attribute: its length, its type and a 32-bit value.
const ATTRIBUTE_BYTES: u16 = 8;
/// `NLM_F_REQUEST | NLM_F_ACK`.
const REQUEST: u16 = 0x0005;
/// `NLM_F_CREATE`.
const CREATE: u16 = 0x0400;

/// Brings the loopback up with the address `guest_address`, and makes every IPv4 address local.
pub fn install(guest_address: Ipv4Addr) -> io::Result<()> {
    let socket = rustix::net::socket_with(
        AddressFamily::NETLINK,
        SocketType::RAW,
        SocketFlags::CLOEXEC,
        None,
    )?;

    // `ip link set lo up`. The struct is `ifinfomsg`: family and type, index, flags, change mask.
    let up = libc::IFF_UP.to_ne_bytes();
    let link = [[0; 4], LOOPBACK_INDEX, up, up];
    send_request(&socket, libc::RTM_NEWLINK, REQUEST, &link, &[])?;

    // `ip address add ADDRESS/32 dev lo`. The struct is `ifaddrmsg`: family, prefix length, flags,
    // scope, index.
    let address = [[AF_INET, 32, 0, libc::RT_SCOPE_UNIVERSE], LOOPBACK_INDEX];
    let attributes = [(libc::IFA_LOCAL, guest_address.octets())];
    send_request(
        &socket,
        libc::RTM_NEWADDR,
        REQUEST | CREATE,
        &address,
        &attributes,
    )?;

    // `ip route add local default dev lo src ADDRESS`. The struct is `rtmsg`: family, two prefix
    // lengths, type of service, then table, protocol, scope, route type, and then flags.
    let route = [
        [AF_INET, 0, 0, 0],
        [
            libc::RT_TABLE_LOCAL,
            libc::RTPROT_BOOT,
            libc::RT_SCOPE_HOST,
            libc::RTN_LOCAL,
        ],
        [0; 4],
    ];
    let attributes = [
        (libc::RTA_OIF, LOOPBACK_INDEX),
        (libc::RTA_PREFSRC, guest_address.octets()),
    ];
    send_request(
        &socket,
        libc::RTM_NEWROUTE,
        REQUEST | CREATE,
        &route,
        &attributes,
    )
}

/// Sends one message and waits for the kernel's acknowledgement. Fails with the errno in the
/// acknowledgement, if it has one. The message's `body` and its attribute values are all 32-bit
/// words.
fn send_request(
    socket: &OwnedFd,
    message_type: u16,
    flags: u16,
    body: &[[u8; 4]],
    attributes: &[(u16, [u8; 4])],
) -> io::Result<()> {
    let mut payload = body.concat();
    for (attribute_type, value) in attributes {
        payload.extend(ATTRIBUTE_BYTES.to_ne_bytes());
        payload.extend(attribute_type.to_ne_bytes());
        payload.extend(value);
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
