use std::io::Read;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use rustix::process::{Resource, getrlimit, setrlimit};
use zerocopy::FromBytes;

use super::credit::WINDOW_BYTES;
use super::mux::{HOST_PORT, MAX_CONNECTIONS, MAX_RESETS};
use super::packet::*;
use super::*;
use crate::event::Event;
use crate::virtio::testing::*;

const PORT: u32 = 50_000;
const GUEST_WINDOW: u32 = 10_000;

/// A socket device, with the guest's drivers and the supervisor's socket.
struct Guest {
    vsock: Vsock,
    rings: [Ring; 2],
    receive: Driver,
    transmit: Driver,
    supervisor: Supervisor,
    /// Whether an empty buffer is waiting in the receive queue.
    has_buffer: bool,
}

/// Returns a valid header from the guest's `port` to the supervisor's port.
fn packet(port: u32, op: u16) -> Header {
    Header {
        src_cid: GUEST_CID.into(),
        dst_cid: HOST_CID.into(),
        src_port: port.into(),
        dst_port: HOST_PORT.into(),
        kind: TYPE_STREAM.into(),
        op: op.into(),
        buf_alloc: GUEST_WINDOW.into(),
        ..Header::default()
    }
}

impl Guest {
    fn new() -> Self {
        let (supervisor, events) = Supervisor::new();
        let ([receive, transmit], rings) = Driver::with_rings();
        Self {
            vsock: Vsock::new(events, None).unwrap(),
            rings,
            receive,
            transmit,
            supervisor,
            has_buffer: false,
        }
    }

    fn process(&mut self) {
        self.vsock.process(&mut self.rings).unwrap();
    }

    /// Sends a packet, with its payload split over descriptors as Linux does with a large one.
    fn send_raw(&mut self, header: Header, payload: &[u8]) {
        let (first, second) = payload.split_at(payload.len() / 3);
        self.transmit
            .offer(&[header.as_bytes(), first, second], &[]);
        self.process();
        assert!(self.transmit.take().is_some());
    }

    /// Sends a data packet from [`PORT`].
    fn send(&mut self, payload: &[u8]) {
        let len = u32::try_from(payload.len()).unwrap().into();
        self.send_raw(
            Header {
                len,
                ..packet(PORT, OP_DATA)
            },
            payload,
        );
    }

    fn shut_down(&mut self, flags: u32) {
        let flags = flags.into();
        self.send_raw(
            Header {
                flags,
                ..packet(PORT, OP_SHUTDOWN)
            },
            &[],
        );
    }

    /// Returns the device's next packet for the guest, if it has one.
    fn next(&mut self) -> Option<(Header, Vec<u8>)> {
        if !std::mem::replace(&mut self.has_buffer, true) {
            self.receive.offer(&[], &[20, 4096]);
        }
        self.process();
        let bytes = self.receive.take()?;
        self.has_buffer = false;
        let (header, payload) = Header::read_from_prefix(&bytes).unwrap();
        assert_eq!(header.len.get() as usize, payload.len());
        Some((header, payload.to_vec()))
    }

    fn next_op(&mut self) -> Option<u16> {
        self.next().map(|(header, _)| header.op.get())
    }

    /// Returns the flags of the next packet, which must be a shutdown.
    fn next_shutdown(&mut self) -> u32 {
        let (header, _) = self.next().unwrap();
        assert_eq!(header.op, OP_SHUTDOWN);
        header.flags.get()
    }

    /// Returns the next connection that reached the supervisor.
    fn accept(&self) -> Option<UnixStream> {
        match self.supervisor.event()? {
            Event::Connection(stream) => Some(stream),
            other => panic!("{other:?}"),
        }
    }

    /// Opens a connection from the guest's `port`, and returns the supervisor's socket.
    fn connect(&mut self, port: u32) -> UnixStream {
        self.send_raw(packet(port, OP_REQUEST), &[]);
        let (response, _) = self.next().unwrap();
        assert_eq!(
            (response.op.get(), response.dst_port.get()),
            (OP_RESPONSE, port)
        );
        assert_eq!(response.buf_alloc, WINDOW_BYTES);
        self.accept().unwrap()
    }

    /// Sends data to a host that does not read, until the credit is used up. Returns that data.
    fn fill(&mut self) -> Vec<u8> {
        let mut sent = Vec::new();
        let mut forwarded = 0;
        while sent.len() < (forwarded + WINDOW_BYTES) as usize {
            let room = (forwarded + WINDOW_BYTES) as usize - sent.len();
            let chunk = random_bytes(sent.len() as u64, room.min(MAX_PAYLOAD_BYTES));
            self.send(&chunk);
            sent.extend(chunk);
            self.send_raw(packet(PORT, OP_CREDIT_REQUEST), &[]);
            let (update, _) = self.next().unwrap();
            assert_eq!(update.op, OP_CREDIT_UPDATE);
            forwarded = update.fwd_cnt.get();
        }
        sent
    }

    /// Reads `host` until the device closes it, and runs the device meanwhile.
    fn read_to_end(&mut self, mut host: &UnixStream) -> Vec<u8> {
        let mut received = Vec::new();
        host.set_nonblocking(true).unwrap();
        while host.read_to_end(&mut received).is_err() {
            wait_readable(self.vsock.wakeup_fd().unwrap());
            self.process();
        }
        received
    }
}

/// The reply arrives whole after the guest half closes.
#[test]
fn reply_after_guest_half_close() {
    let mut guest = Guest::new();
    let mut host = guest.connect(PORT);
    let request = random_bytes(1, MAX_PAYLOAD_BYTES);
    guest.send(&request);
    guest.shut_down(SHUTDOWN_SEND);
    assert!(guest.read_to_end(&host) == request);

    host.write_all(b"reply").unwrap();
    drop(host);
    assert_eq!(guest.next().unwrap().1, b"reply");
    assert_eq!(guest.next_shutdown(), SHUTDOWN_BOTH);
    assert_eq!(guest.next_op(), None);
}

/// The guest can still send after the host half closes.
#[test]
fn send_after_host_half_close() {
    let mut guest = Guest::new();
    let host = guest.connect(PORT);
    host.shutdown(Shutdown::Write).unwrap();
    assert_eq!(guest.next_shutdown(), SHUTDOWN_SEND);
    guest.send(b"more");
    guest.shut_down(SHUTDOWN_BOTH);
    assert_eq!(guest.next_op(), Some(OP_RESET));
    assert_eq!(guest.read_to_end(&host), b"more");
}

/// The host sends no more than the guest has room for.
#[test]
fn host_respects_guest_credit() {
    let mut guest = Guest::new();
    let data = random_bytes(2, 25_000);
    guest.connect(PORT).write_all(&data).unwrap();
    let mut received = Vec::new();
    for expected in [10_000, 20_000, 25_000u32] {
        while let Some((_, payload)) = guest.next() {
            received.extend(payload);
        }
        assert_eq!(received.len(), expected as usize);
        let fwd_cnt = expected.into();
        guest.send_raw(
            Header {
                fwd_cnt,
                ..packet(PORT, OP_CREDIT_UPDATE)
            },
            &[],
        );
    }
    assert!(received == data);
}

/// The guest gets credit again once a stalled host reads.
#[test]
fn credit_returns_when_host_reads() {
    let mut guest = Guest::new();
    let mut host = guest.connect(PORT);
    let sent = guest.fill();
    assert_eq!(guest.next_op(), None);
    let mut first = vec![0; sent.len() - WINDOW_BYTES as usize];
    host.read_exact(&mut first).unwrap();
    assert_eq!(guest.next_op(), Some(OP_CREDIT_UPDATE));
    guest.shut_down(SHUTDOWN_SEND);
    assert!([first, guest.read_to_end(&host)].concat() == sent);
}

/// Sending past the credit resets the connection, but the data that was accepted is still
/// delivered.
#[test]
fn exceeding_credit_resets() {
    let mut guest = Guest::new();
    let host = guest.connect(PORT);
    let sent = guest.fill();
    guest.send(b"x");
    assert_eq!(guest.next_op(), Some(OP_RESET));
    // The port is free again while the old connection drains.
    let _second = guest.connect(PORT);
    assert!(guest.read_to_end(&host) == sent);
}

#[test]
fn connections_take_turns() {
    let mut guest = Guest::new();
    let mut hosts = [guest.connect(1), guest.connect(2)];
    for host in &mut hosts {
        host.write_all(&[0; 8000]).unwrap();
    }
    let ports = [(); 4].map(|()| guest.next().unwrap().0.dst_port.get());
    assert_eq!(ports, [1, 2, 1, 2]);
}

/// Only a request for a stream to the supervisor's port is accepted.
#[test]
fn wrong_address_or_type_is_reset() {
    let changes: [fn(&mut Header); 6] = [
        |header| header.dst_port = 22.into(),
        |header| header.dst_port = crate::relay::FILES_PORT.into(),
        |header| header.dst_cid = 1.into(),
        |header| header.src_cid = 4.into(),
        |header| header.kind = 2.into(),
        |header| header.op = OP_DATA.into(),
    ];
    let mut guest = Guest::new();
    for change in changes {
        let mut header = packet(PORT, OP_REQUEST);
        change(&mut header);
        guest.send_raw(header, &[]);
        assert_eq!(guest.next_op(), Some(OP_RESET));
        assert!(guest.accept().is_none());
    }
    guest.send_raw(packet(PORT, OP_RESET), &[]);
    assert_eq!(guest.next_op(), None);
}

/// A packet that breaks the protocol resets its own connection and no other.
#[test]
fn bad_packet_resets_one_connection() {
    let mut guest = Guest::new();
    let mut bystander = guest.connect(1);
    let overlong = Header {
        len: u32::MAX.into(),
        ..packet(PORT, OP_DATA)
    };
    for header in [overlong, packet(PORT, OP_REQUEST), packet(PORT, 99)] {
        let host = guest.connect(PORT);
        guest.send_raw(header, b"abc");
        assert_eq!(guest.next_op(), Some(OP_RESET));
        assert_eq!(guest.read_to_end(&host), b"");
    }
    bystander.write_all(b"alive").unwrap();
    assert_eq!(guest.next().unwrap().1, b"alive");
}

/// Connections past the limit are refused, and a slow supervisor still gets all accepted ones.
#[test]
fn connection_limit() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    setrlimit(Resource::Nofile, limit).unwrap();
    let mut guest = Guest::new();
    for port in (1..).take(MAX_CONNECTIONS) {
        guest.send_raw(packet(port, OP_REQUEST), &[]);
        assert_eq!(guest.next_op(), Some(OP_RESPONSE));
    }
    guest.send_raw(packet(PORT, OP_REQUEST), &[]);
    assert_eq!(guest.next_op(), Some(OP_RESET));
    for _ in 0..MAX_CONNECTIONS {
        guest.process();
        assert!(guest.accept().is_some());
    }
    assert!(guest.accept().is_none());
    guest.send_raw(packet(1, OP_RESET), &[]);
    guest.send_raw(packet(PORT, OP_REQUEST), &[]);
    assert!(guest.accept().is_some());
}

/// Resets that the guest does not take are bounded.
#[test]
fn pending_resets_are_bounded() {
    let mut guest = Guest::new();
    for _ in 0..MAX_RESETS + 10 {
        guest.send(b"");
    }
    assert_eq!(std::iter::from_fn(|| guest.next()).count(), MAX_RESETS);
}

/// A device reset closes every connection.
#[test]
fn device_reset_closes_connections() {
    let mut guest = Guest::new();
    let host = guest.connect(PORT);
    guest.vsock.reset();
    assert_eq!(guest.read_to_end(&host), b"");
    guest.connect(PORT);
}

/// A truncated header is a fault, and so is a receive buffer with no space for data.
#[test]
fn short_header_or_buffer_is_a_fault() {
    let mut guest = Guest::new();
    guest.transmit.offer(&[&[0; 43]], &[]);
    assert!(guest.vsock.process(&mut guest.rings).is_err());
    guest.send(b"");
    guest.receive.offer(&[], &[44]);
    assert!(guest.vsock.process(&mut guest.rings).is_err());
}
