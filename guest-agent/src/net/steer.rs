//! A BPF socket lookup program that hands every outbound TCP connection to one listener.
//!
//! Unlike a netfilter redirect this needs no module or connection tracking, leaves the dialled
//! address on the accepted socket, and survives a program that flushes the firewall. The
//! constants are those of `linux/bpf.h`.

#![expect(unsafe_code, reason = "the bpf system call has no safe wrapper")]

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd, OwnedFd};

use socket2::Socket;
use zerocopy::{Immutable, IntoBytes};

use super::AGENT;

const MAP_CREATE: u32 = 0;
const MAP_UPDATE_ELEM: u32 = 2;
const PROG_LOAD: u32 = 5;
const LINK_CREATE: u32 = 28;
const MAP_TYPE_SOCKMAP: u32 = 15;
const PROG_TYPE_SK_LOOKUP: u32 = 30;
const ATTACH_SK_LOOKUP: u32 = 36;

#[repr(C)]
#[derive(Clone, Copy, IntoBytes, Immutable)]
struct Instruction {
    code: u8,
    registers: u8,
    offset: i16,
    immediate: i32,
}

const fn op(code: u8, destination: u8, source: u8, offset: i16, immediate: i32) -> Instruction {
    Instruction {
        code,
        registers: source << 4 | destination,
        offset,
        immediate,
    }
}

fn program(map: &OwnedFd) -> Vec<Instruction> {
    const LOAD: u8 = 0x61;
    const STORE: u8 = 0x62;
    const LOAD_WIDE: u8 = 0x18;
    const COPY: u8 = 0xbf;
    const SET: u8 = 0xb7;
    const ADD: u8 = 0x07;
    const AND: u8 = 0x57;
    const PASS_IF_NULL: u8 = 0x15;
    const PASS_IF: u8 = 0x16;
    const PASS_UNLESS: u8 = 0x56;
    const CALL: u8 = 0x85;
    const EXIT: u8 = 0x95;
    // Offsets in `struct bpf_sk_lookup`, then helper numbers.
    const FAMILY: i16 = 8;
    const PROTOCOL: i16 = 12;
    const LOCAL_IP4: i16 = 40;
    const MAP_LOOKUP_ELEM: i32 = 1;
    const SK_RELEASE: i32 = 86;
    const SK_ASSIGN: i32 = 124;
    const PSEUDO_MAP_FD: u8 = 1;
    const SK_PASS: i32 = 1;

    let mut program = vec![
        // Leave alone all but TCP over IPv4, and the guest's own addresses.
        op(COPY, 6, 1, 0, 0),
        op(LOAD, 2, 6, FAMILY, 0),
        op(PASS_UNLESS, 2, 0, 0, libc::AF_INET),
        op(LOAD, 2, 6, PROTOCOL, 0),
        op(PASS_UNLESS, 2, 0, 0, libc::IPPROTO_TCP),
        op(LOAD, 2, 6, LOCAL_IP4, 0),
        // Those are the agent's /16, where Docker's networks are too, and the loopback's /8.
        op(AND, 2, 0, 0, 0xffff),
        op(
            PASS_IF,
            2,
            0,
            0,
            i32::from_le_bytes(AGENT.octets()) & 0xffff,
        ),
        op(AND, 2, 0, 0, 0xff),
        op(PASS_IF, 2, 0, 0, 127),
        // Fetch the listener, which is the map's entry 0.
        op(STORE, 10, 0, -4, 0),
        op(COPY, 2, 10, 0, 0),
        op(ADD, 2, 0, 0, -4),
        op(LOAD_WIDE, 1, PSEUDO_MAP_FD, 0, map.as_raw_fd()),
        op(0, 0, 0, 0, 0),
        op(CALL, 0, 0, 0, MAP_LOOKUP_ELEM),
        op(PASS_IF_NULL, 0, 0, 0, 0),
        // Give it the connection.
        op(COPY, 7, 0, 0, 0),
        op(COPY, 1, 6, 0, 0),
        op(COPY, 2, 7, 0, 0),
        op(SET, 3, 0, 0, 0),
        op(CALL, 0, 0, 0, SK_ASSIGN),
        op(COPY, 1, 7, 0, 0),
        op(CALL, 0, 0, 0, SK_RELEASE),
    ];
    for (to_end, instruction) in (0..).zip(program.iter_mut().rev()) {
        if matches!(instruction.code, PASS_IF_NULL | PASS_IF | PASS_UNLESS) {
            instruction.offset = to_end;
        }
    }
    program.extend([op(SET, 0, 0, 0, SK_PASS), op(EXIT, 0, 0, 0, 0)]);
    program
}

/// Steers connections to `listener` for as long as the guest runs.
pub fn all_tcp_to(listener: &Socket) -> io::Result<()> {
    let word = |fd: &dyn AsRawFd| fd.as_raw_fd().cast_unsigned();
    let address = |bytes: &[u8]| bytes.as_ptr().expose_provenance().to_ne_bytes();

    let (key, value) = (0_u32, u64::from(word(listener)));
    let (key_size, value_size, entries) = (4, 8, 1);
    // SAFETY: this command takes no pointer, and returns a new descriptor.
    let map = unsafe {
        create(
            MAP_CREATE,
            [MAP_TYPE_SOCKMAP, key_size, value_size, entries].as_bytes(),
        )
    }?;
    let update = [
        [word(&map), 0].as_bytes(),
        &address(key.as_bytes()),
        &address(value.as_bytes()),
    ]
    .concat();
    // SAFETY: the key and the value are alive, have the map's sizes, and are only read.
    unsafe { bpf(MAP_UPDATE_ELEM, &update) }?;

    let code = program(&map);
    let length = u32::try_from(code.len()).map_err(io::Error::other)?;
    let licence = c"Apache-2.0".to_bytes_with_nul();
    // The log, the kernel version, the flags, the name and the device are left out.
    let unset = [0; 44];
    let load = [
        [PROG_TYPE_SK_LOOKUP, length].as_bytes(),
        &address(code.as_bytes()),
        &address(licence),
        &unset,
        ATTACH_SK_LOOKUP.as_bytes(),
    ]
    .concat();
    // SAFETY: `length` instructions and the terminated licence are alive and only read. The
    // command returns a new descriptor.
    let loaded = unsafe { create(PROG_LOAD, &load) }?;

    let namespace = std::fs::File::open("/proc/self/ns/net")?;
    // SAFETY: this command takes no pointer, and returns a new descriptor.
    let link = unsafe {
        create(
            LINK_CREATE,
            [word(&loaded), word(&namespace), ATTACH_SK_LOOKUP].as_bytes(),
        )
    }?;
    // Closing the link would detach the program, and closing the map would empty it.
    let _ = (link.into_raw_fd(), map.into_raw_fd());
    Ok(())
}

/// # Safety
///
/// As for [`bpf`], and `command` must return a new descriptor.
unsafe fn create(command: u32, attributes: &[u8]) -> io::Result<OwnedFd> {
    // SAFETY: the caller vouches for the attributes, and that nothing else owns the result.
    unsafe { Ok(OwnedFd::from_raw_fd(bpf(command, attributes)?)) }
}

/// # Safety
///
/// `attributes` must begin a `union bpf_attr` whose pointers are valid for `command`.
unsafe fn bpf(command: u32, attributes: &[u8]) -> io::Result<i32> {
    // SAFETY: the kernel reads no more than the given length, and the caller vouches for the rest.
    match unsafe {
        libc::syscall(
            libc::SYS_bpf,
            command,
            attributes.as_ptr(),
            attributes.len(),
        )
    } {
        -1 => Err(io::Error::last_os_error()),
        result => i32::try_from(result).map_err(io::Error::other),
    }
}
