//! The loopback's address and the route that makes every address local, set over rtnetlink(7).

use std::io;
use std::os::fd::OwnedFd;

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

use super::AGENT;

const LOOPBACK_INDEX: [u8; 4] = 1_u32.to_ne_bytes();
const AF_INET: u8 = 2;
const HEADER_LENGTH: usize = 16;
/// `NLM_F_REQUEST | NLM_F_ACK`.
const REQUEST: u16 = 0x0005;
/// `NLM_F_CREATE`.
const CREATE: u16 = 0x0400;

/// Does what these would: `ip link set lo up`, `ip address add AGENT/32 dev lo`, and
/// `ip route add local default dev lo src AGENT`.
pub fn install() -> io::Result<()> {
    let socket = rustix::net::socket_with(
        AddressFamily::NETLINK,
        SocketType::RAW,
        SocketFlags::CLOEXEC,
        None,
    )?;

    let up = libc::IFF_UP.to_ne_bytes();
    request(
        &socket,
        libc::RTM_NEWLINK,
        REQUEST,
        &[[0; 4], LOOPBACK_INDEX, up, up],
        &[],
    )?;

    let address = [[AF_INET, 32, 0, libc::RT_SCOPE_UNIVERSE], LOOPBACK_INDEX];
    request(
        &socket,
        libc::RTM_NEWADDR,
        REQUEST | CREATE,
        &address,
        &[(libc::IFA_LOCAL, AGENT.octets())],
    )?;

    let kind = [
        libc::RT_TABLE_LOCAL,
        libc::RTPROT_BOOT,
        libc::RT_SCOPE_HOST,
        libc::RTN_LOCAL,
    ];
    let through = [
        (libc::RTA_OIF, LOOPBACK_INDEX),
        (libc::RTA_PREFSRC, AGENT.octets()),
    ];
    request(
        &socket,
        libc::RTM_NEWROUTE,
        REQUEST | CREATE,
        &[[AF_INET, 0, 0, 0], kind, [0; 4]],
        &through,
    )
}

/// Sends one message, whose body and attributes are all 32-bit words, and awaits the verdict.
fn request(
    socket: &OwnedFd,
    kind: u16,
    flags: u16,
    body: &[[u8; 4]],
    attributes: &[(u16, [u8; 4])],
) -> io::Result<()> {
    let mut payload = body.concat();
    for (name, value) in attributes {
        payload.extend([&8_u16.to_ne_bytes()[..], &name.to_ne_bytes(), value].concat());
    }
    let length = u32::try_from(HEADER_LENGTH + payload.len()).map_err(io::Error::other)?;
    let message = [
        &length.to_ne_bytes()[..],
        &kind.to_ne_bytes(),
        &flags.to_ne_bytes(),
        &[0; 8],
        &payload,
    ]
    .concat();
    rustix::net::send(socket, &message, SendFlags::empty())?;

    let mut verdict = [0; HEADER_LENGTH + 4];
    rustix::net::recv(socket, &mut verdict, RecvFlags::empty())?;
    let [.., a, b, c, d] = verdict;
    match i32::from_ne_bytes([a, b, c, d]) {
        0 => Ok(()),
        errno => Err(io::Error::from_raw_os_error(-errno)),
    }
}
