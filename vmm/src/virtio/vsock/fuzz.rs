//! A fuzzing harness for the socket device.

#![allow(clippy::unwrap_used, clippy::indexing_slicing, clippy::panic)]

use std::collections::HashMap;
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use arbitrary::{Result, Unstructured};
use zerocopy::{FromBytes, IntoBytes};

use super::packet::{GUEST_CID, HOST_CID, Header, MAX_PAYLOAD_BYTES, OP_DATA, TYPE_STREAM};
use super::{HOST_PORT, Vsock};
use crate::event::Event;
use crate::virtio::Device;
use crate::virtio::fuzz::mostly_small_u32;
use crate::virtio::testing::{Driver, Supervisor};

const FROM_GUEST: u8 = b'g';
const FROM_HOST: u8 = b'h';

/// Sends arbitrary packets while the host reads, writes and closes its sockets. Checks that each
/// side receives only bytes that the other side sent.
pub fn vsock(input: &mut Unstructured<'_>) -> Result<()> {
    let (supervisor, events) = Supervisor::new();
    let mut vsock = Vsock::new(events, None).unwrap();
    let ([mut receive, mut transmit], mut rings) = Driver::with_rings();
    let mut sockets = HashMap::<u32, UnixStream>::new();
    let mut offered = 0;
    while !input.is_empty() {
        let port: u32 = input.int_in_range(0..=2)?;
        let len = *input.choose(&[0, 1, 100, 5000, 70_000])?;
        // 0 to 5: the guest sends a packet. 6 and 7: it adds a receive buffer. 8: the host writes.
        // 9: it reads. 10: it shuts down or closes. 11: the driver resets the device.
        match (input.int_in_range(0..=11)?, sockets.get_mut(&port)) {
            (0..=5, _) => {
                let mut header = arbitrary_header(input, port, len)?;
                if input.int_in_range(0..=7)? == 7 {
                    *input.choose_iter(header.as_mut_bytes().iter_mut())? = input.arbitrary()?;
                }
                transmit.offer(&[header.as_bytes(), &vec![FROM_GUEST; len]], &[]);
            }
            (6 | 7, _) if offered < 16 => {
                receive.offer(&[], &[20, 25 + len]);
                offered += 1;
            }
            (8, Some(socket)) => drop(socket.write(&vec![FROM_HOST; len])),
            (9, Some(socket)) => {
                let mut bytes = vec![0; len];
                let read = socket.read(&mut bytes).unwrap_or(0);
                assert!(bytes[..read] == vec![FROM_GUEST; read]);
            }
            (10, Some(socket)) if len > 0 => {
                let how = *input.choose(&[Shutdown::Read, Shutdown::Write])?;
                let _ = socket.shutdown(how);
            }
            (10, _) => drop(sockets.remove(&port)),
            (11, _) if len == 1 => vsock.reset(),
            _ => {}
        }

        vsock.process(&mut rings).unwrap();
        while transmit.take().is_some() {}
        while let Some(bytes) = receive.take() {
            let (header, payload) = Header::read_from_prefix(&bytes).unwrap();
            assert_eq!(header.len.get() as usize, payload.len());
            assert!(
                payload.len() <= MAX_PAYLOAD_BYTES && (payload.is_empty() || header.op == OP_DATA)
            );
            assert!(payload == vec![FROM_HOST; payload.len()]);
            offered -= 1;
        }
        while let Some(Event::Connection(socket)) = supervisor.event() {
            socket.set_nonblocking(true).unwrap();
            sockets.insert(port, socket);
        }
    }
    Ok(())
}

/// Returns a correctly addressed header with an arbitrary operation, flags and credit.
fn arbitrary_header(input: &mut Unstructured<'_>, port: u32, len: usize) -> Result<Header> {
    Ok(Header {
        src_cid: GUEST_CID.into(),
        dst_cid: HOST_CID.into(),
        src_port: port.into(),
        dst_port: HOST_PORT.into(),
        len: u32::try_from(len).unwrap().into(),
        kind: TYPE_STREAM.into(),
        op: (*input.choose(&[OP_DATA, OP_DATA, OP_DATA, 1, 1, 2, 3, 4, 6, 7, 8])?).into(),
        flags: input.int_in_range(0..=4)?.into(),
        buf_alloc: mostly_small_u32(input, 0xffff)?.wrapping_mul(4).into(),
        fwd_cnt: mostly_small_u32(input, 1)?.into(),
    })
}
