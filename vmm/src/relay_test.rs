use std::os::fd::AsFd;
use std::sync::Barrier;
use std::time::Duration;

use super::*;

/// Returns a request of `len` bytes, in which every byte after the length is `fill`.
fn request(len: usize, fill: u8) -> Vec<u8> {
    let mut bytes = vec![fill; len];
    bytes[..LENGTH_BYTES].copy_from_slice(&u32::try_from(len).unwrap().to_le_bytes());
    bytes
}

/// Writes the header of a reply whose body is `body` bytes long.
fn finish(reply: &mut ReplyBytes<'_>, body: usize) -> io::Result<()> {
    reply.finish(
        request(REPLY_HEADER_BYTES + body, 0)[..16]
            .try_into()
            .unwrap(),
    )
}

/// Replies with the request's body. Sends no reply if the request's header ends with 0.
fn echo(request: &mut RequestBytes<'_>, reply: &mut ReplyBytes<'_>) -> io::Result<()> {
    let mut header = [0; REQUEST_HEADER_BYTES];
    request.read_exact(&mut header)?;
    let file = tempfile::tempfile()?;
    let len = request.write_to_file(file.as_fd(), 7, usize::MAX)?;
    assert_eq!(reply.read_from_file(file.as_fd(), 7, usize::MAX)?, len);
    match header.last() {
        Some(0) => Ok(()),
        _ => finish(reply, len),
    }
}

fn connect(relay: &mut Relay) -> UnixStream {
    let (guest, host) = UnixStream::pair().unwrap();
    let timeout = Some(Duration::from_secs(60));
    guest.set_read_timeout(timeout).unwrap();
    relay.serve(host);
    guest
}

/// Reads one reply, and returns its body.
fn reply(mut guest: &UnixStream) -> Vec<u8> {
    let mut header = [0; REPLY_HEADER_BYTES];
    guest.read_exact(&mut header).unwrap();
    let len = u32::from_le_bytes(header[..4].try_into().unwrap()) as usize;
    let mut body = vec![0; len - REPLY_HEADER_BYTES];
    guest.read_exact(&mut body).unwrap();
    body
}

#[track_caller]
fn assert_served(mut guest: &UnixStream) {
    guest.write_all(&request(43, 9)).unwrap();
    assert_eq!(reply(guest), [9; 3]);
}

#[track_caller]
fn assert_closed(mut guest: &UnixStream) {
    assert_eq!(guest.read(&mut [0]).unwrap(), 0);
}

/// Requests of every size are answered, however the stream is split into writes.
#[test]
fn any_size_and_fragmentation() {
    let guest = &mut connect(&mut Relay::new(Arc::new(echo)));
    let mut random = fastrand::Rng::with_seed(8);
    for (len, fill) in [(MAX_FUSE_MESSAGE_BYTES, 1), (40, 2), (41, 3), (70_000, 4)] {
        // The first of these gets no reply.
        let mut bytes = [request(50, 0), request(len, fill)].concat();
        bytes[LENGTH_BYTES] = 1;
        let mut rest = bytes.as_slice();
        while !rest.is_empty() {
            let piece = rest.split_off(..random.usize(1..=rest.len())).unwrap();
            guest.write_all(piece).unwrap();
        }
        assert!(reply(guest) == vec![fill; len - REQUEST_HEADER_BYTES]);
    }
}

/// A length that is out of range closes its own connection and no other.
#[test]
fn bad_length_closes_one_connection() {
    let mut relay = Relay::new(Arc::new(echo));
    let other = connect(&mut relay);
    let too_long = u32::try_from(MAX_FUSE_MESSAGE_BYTES + 1).unwrap();
    for length in [0, 3, 39, too_long, u32::MAX] {
        let mut guest = connect(&mut relay);
        guest.write_all(&length.to_le_bytes()).unwrap();
        assert_closed(&guest);
    }
    assert_served(&other);
}

/// Connections past the limit are closed until one ends.
#[test]
fn connection_limit() {
    let mut relay = Relay::new(Arc::new(echo));
    let open: Vec<_> = (0..MAX_CONNECTIONS).map(|_| connect(&mut relay)).collect();
    assert_closed(&connect(&mut relay));
    open.iter().for_each(assert_served);

    open[0].shutdown(std::net::Shutdown::Write).unwrap();
    assert_closed(&open[0]);
    assert_served(&connect(&mut relay));
}

/// Every connection has a request in flight at once.
#[test]
fn connections_run_concurrently() {
    let barrier = Barrier::new(MAX_CONNECTIONS);
    let mut relay = Relay::new(Arc::new(move |_, reply| {
        barrier.wait();
        finish(reply, 0)
    }));
    let open: Vec<_> = (0..MAX_CONNECTIONS).map(|_| connect(&mut relay)).collect();
    for mut guest in &open {
        guest.write_all(&request(40, 1)).unwrap();
    }
    assert!(open.iter().all(|guest| reply(guest).is_empty()));
}

/// A connection that stalls in either direction does not delay the others.
#[test]
fn stall_delays_no_other_connection() {
    let mut relay = Relay::new(Arc::new(echo));
    let mut stalled_writer = connect(&mut relay);
    let mut stalled_reader = connect(&mut relay);
    stalled_writer.write_all(&request(100, 1)[..50]).unwrap();
    stalled_reader
        .write_all(&request(MAX_FUSE_MESSAGE_BYTES, 1))
        .unwrap();
    assert_served(&connect(&mut relay));
}

/// A deferred request frees its connection, and its reply arrives on the connection that asked for
/// those. Only a limited number can be outstanding.
#[test]
fn deferred_replies() {
    let (sender, deferred) = channel();
    let mut relay = Relay::new(Arc::new(move |_, reply| match reply.defer() {
        Some(answer) => sender.send(answer).map_err(|_| ErrorKind::Other.into()),
        None => reply.write_all(b"full").and_then(|()| finish(reply, 4)),
    }));
    let mut guest = connect(&mut relay);
    let refused = (0..2000).position(|_| {
        guest.write_all(&request(40, 1)).unwrap();
        reply(&guest) == b"full"
    });
    assert_eq!(refused, Some(MAX_DEFERRED_REPLIES));

    let mut receiver = connect(&mut relay);
    receiver.write_all(&request(40, 0)).unwrap();
    deferred.recv().unwrap()(request(19, 5));
    assert_eq!(reply(&receiver), [5; 3]);

    let mut second = connect(&mut relay);
    second.write_all(&request(40, 0)).unwrap();
    assert_closed(&second);
}
