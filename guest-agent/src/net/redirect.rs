//! Redirects every outbound TCP connection to one listener, with a BPF socket lookup program.
//!
//! When a connection request arrives for a local address, the kernel looks for a socket that
//! listens on that address and port. A BPF program of type `sk_lookup` runs before that search, and
//! may choose the socket itself. Every IPv4 address is local in a guest, so our program sees every
//! connection:
//!
//! ```text
//! if the connection is TCP over IPv4, to an address outside 198.18.0.0/16 and 127.0.0.0/8:
//!     assign it to the listener
//! ```
//!
//! BPF can refer to a socket only through a map, so the listener is stored in a map with one entry.
//! The program is short, and is assembled here to avoid a BPF compiler and a loader library.
//!
//! Unlike a netfilter redirect, this needs no kernel module or connection tracking, leaves the
//! original destination on the accepted socket, and still works after a program flushes the
//! firewall. The constants are those of `linux/bpf.h`.

#![expect(unsafe_code, reason = "the bpf system call has no safe wrapper")]

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd, OwnedFd};

use socket2::Socket;
use zerocopy::{Immutable, IntoBytes};

const MAP_CREATE: u32 = 0;
const MAP_UPDATE_ELEM: u32 = 2;
const PROG_LOAD: u32 = 5;
const LINK_CREATE: u32 = 28;
const MAP_TYPE_SOCKMAP: u32 = 15;
const PROG_TYPE_SK_LOOKUP: u32 = 30;
const ATTACH_SK_LOOKUP: u32 = 36;

/// One BPF instruction: `struct bpf_insn`.
#[repr(C)]
#[derive(Clone, Copy, IntoBytes, Immutable)]
struct Instruction {
    code: u8,
    /// The source register in the high four bits, and the destination register in the low four.
    registers: u8,
    offset: i16,
    immediate: i32,
}

/// Assembles one instruction. `destination` and `source` are register numbers.
const fn op(code: u8, destination: u8, source: u8, offset: i16, immediate: i32) -> Instruction {
    Instruction {
        code,
        registers: source << 4 | destination,
        offset,
        immediate,
    }
}

/// Returns the instructions of the BPF program that this file's opening comment describes. `map`
/// holds the listener at key 0.
///
/// In BPF, a call takes its arguments in r1 to r5, returns its result in r0, and preserves r6 to
/// r9. r10 points to the stack. The program starts with a pointer to `struct bpf_sk_lookup` in r1.
fn program(map: &OwnedFd, guest_address: Ipv4Addr) -> Vec<Instruction> {
    // Opcodes. Each `PASS_*` is a conditional jump to the end, which leaves the lookup to the
    // kernel.
    const LOAD: u8 = 0x61;
    const STORE: u8 = 0x62;
    const LOAD_WIDE: u8 = 0x18;
    const COPY: u8 = 0xbf;
    const SET: u8 = 0xb7;
    const ADD: u8 = 0x07;
    const AND: u8 = 0x57;
    const PASS_IF_NULL: u8 = 0x15;
    const PASS_IF_EQUAL: u8 = 0x16;
    const PASS_UNLESS_EQUAL: u8 = 0x56;
    const CALL: u8 = 0x85;
    const EXIT: u8 = 0x95;
    // Offsets in `struct bpf_sk_lookup`.
    const FAMILY: i16 = 8;
    const PROTOCOL: i16 = 12;
    const LOCAL_IP4: i16 = 40;
    // The numbers of the kernel's helper functions.
    const MAP_LOOKUP_ELEM: i32 = 1;
    const SK_RELEASE: i32 = 86;
    const SK_ASSIGN: i32 = 124;
    // Marks the immediate value of `LOAD_WIDE` as a map's descriptor.
    const PSEUDO_MAP_FD: u8 = 1;
    // The return value that lets the connection proceed.
    const SK_PASS: i32 = 1;

    // Addresses are in network byte order, so the low bits of a loaded word are the first octets.
    let guest_network = i32::from_le_bytes(guest_address.octets()) & 0xffff;
    let mut program = vec![
        // Save the context in r6. Pass anything that is not TCP over IPv4.
        op(COPY, 6, 1, 0, 0),
        op(LOAD, 2, 6, FAMILY, 0),
        op(PASS_UNLESS_EQUAL, 2, 0, 0, libc::AF_INET),
        op(LOAD, 2, 6, PROTOCOL, 0),
        op(PASS_UNLESS_EQUAL, 2, 0, 0, libc::IPPROTO_TCP),
        // Pass the guest's own /16, which includes Docker's networks, and the loopback's /8.
        op(LOAD, 2, 6, LOCAL_IP4, 0),
        op(AND, 2, 0, 0, 0xffff),
        op(PASS_IF_EQUAL, 2, 0, 0, guest_network),
        op(AND, 2, 0, 0, 0xff),
        op(PASS_IF_EQUAL, 2, 0, 0, 127),
        // r0 = map_lookup_elem(map, &0). The key is on the stack, and `LOAD_WIDE` takes two slots.
        op(STORE, 10, 0, -4, 0),
        op(COPY, 2, 10, 0, 0),
        op(ADD, 2, 0, 0, -4),
        op(LOAD_WIDE, 1, PSEUDO_MAP_FD, 0, map.as_raw_fd()),
        op(0, 0, 0, 0, 0),
        op(CALL, 0, 0, 0, MAP_LOOKUP_ELEM),
        op(PASS_IF_NULL, 0, 0, 0, 0),
        // sk_assign(context, listener, 0), then sk_release(listener).
        op(COPY, 7, 0, 0, 0),
        op(COPY, 1, 6, 0, 0),
        op(COPY, 2, 7, 0, 0),
        op(SET, 3, 0, 0, 0),
        op(CALL, 0, 0, 0, SK_ASSIGN),
        op(COPY, 1, 7, 0, 0),
        op(CALL, 0, 0, 0, SK_RELEASE),
    ];

    // Point each jump at the two final instructions, which are appended below.
    for (to_end, instruction) in (0..).zip(program.iter_mut().rev()) {
        if matches!(
            instruction.code,
            PASS_IF_NULL | PASS_IF_EQUAL | PASS_UNLESS_EQUAL
        ) {
            instruction.offset = to_end;
        }
    }
    program.extend([op(SET, 0, 0, 0, SK_PASS), op(EXIT, 0, 0, 0, 0)]);
    program
}

/// Redirects outbound TCP connections to `listener` for as long as the guest runs. Connections to
/// the loopback and to the /16 around `guest_address` are left alone.
pub fn install(listener: &Socket, guest_address: Ipv4Addr) -> io::Result<()> {
    let fd_number = |fd: &dyn AsRawFd| fd.as_raw_fd().cast_unsigned();
    let pointer_to = |bytes: &[u8]| bytes.as_ptr().expose_provenance().to_ne_bytes();

    // Create the map, and store the listener in it.
    let key = 0_u32;
    let value = u64::from(fd_number(listener));
    let key_size = 4;
    let value_size = 8;
    let entries = 1;
    // SAFETY: this command takes no pointer, and returns a new descriptor.
    let map = unsafe {
        bpf_create(
            MAP_CREATE,
            [MAP_TYPE_SOCKMAP, key_size, value_size, entries].as_bytes(),
        )
    }?;
    let update = [
        [fd_number(&map), 0].as_bytes(),
        &pointer_to(key.as_bytes()),
        &pointer_to(value.as_bytes()),
    ]
    .concat();
    // SAFETY: the key and the value are alive, have the map's sizes, and are only read.
    unsafe { bpf(MAP_UPDATE_ELEM, &update) }?;

    // Load the program.
    let code = program(&map, guest_address);
    let length = u32::try_from(code.len()).map_err(io::Error::other)?;
    let licence = c"Apache-2.0".to_bytes_with_nul();
    // The fields for the log, the kernel version, the flags, the name and the device stay zero.
    let unset = [0; 44];
    let load = [
        [PROG_TYPE_SK_LOOKUP, length].as_bytes(),
        &pointer_to(code.as_bytes()),
        &pointer_to(licence),
        &unset,
        ATTACH_SK_LOOKUP.as_bytes(),
    ]
    .concat();
    // SAFETY: `length` instructions and the terminated licence are alive and only read. The
    // command returns a new descriptor.
    let loaded = unsafe { bpf_create(PROG_LOAD, &load) }?;

    // Attach the program to the network namespace.
    let namespace = std::fs::File::open("/proc/self/ns/net")?;
    // SAFETY: this command takes no pointer, and returns a new descriptor.
    let link = unsafe {
        bpf_create(
            LINK_CREATE,
            [fd_number(&loaded), fd_number(&namespace), ATTACH_SK_LOOKUP].as_bytes(),
        )
    }?;

    // Leak both descriptors. Closing the link would detach the program, and closing the map would
    // empty it.
    let _ = (link.into_raw_fd(), map.into_raw_fd());
    Ok(())
}

/// Runs a `bpf` command that creates an object, and returns the object's descriptor.
///
/// # Safety
///
/// As for [`bpf`], and `command` must return a new descriptor.
unsafe fn bpf_create(command: u32, attributes: &[u8]) -> io::Result<OwnedFd> {
    // SAFETY: the caller guarantees that the attributes are valid, and that nothing else owns the
    // result.
    unsafe { Ok(OwnedFd::from_raw_fd(bpf(command, attributes)?)) }
}

/// Makes the `bpf` system call.
///
/// # Safety
///
/// `attributes` must begin a `union bpf_attr` whose pointers are valid for `command`.
unsafe fn bpf(command: u32, attributes: &[u8]) -> io::Result<i32> {
    // SAFETY: the kernel reads no more than the given length, and the caller guarantees the rest.
    let result = unsafe {
        libc::syscall(
            libc::SYS_bpf,
            command,
            attributes.as_ptr(),
            attributes.len(),
        )
    };
    if result == -1 {
        return Err(io::Error::last_os_error());
    }
    i32::try_from(result).map_err(io::Error::other)
}
