use std::os::fd::AsFd;
use std::sync::Barrier;
use std::time::Duration;

use super::*;

/// A request of `len` bytes, with `fill` in all but its length.
fn request(len: usize, fill: u8) -> Vec<u8> {
    let mut bytes = vec![fill; len];
    bytes[..LENGTH_BYTES].copy_from_slice(&u32::try_from(len).unwrap().to_le_bytes());
    bytes
}

fn finish(reply: &mut ReplyBytes<'_>, body: usize) -> io::Result<()> {
    reply.finish(
        request(REPLY_HEADER_BYTES + body, 0)[..16]
            .try_into()
            .unwrap(),
    )
}

/// Replies with what follows the request's header, unless the header ends with 0.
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
    let deadline = Some(Duration::from_secs(60));
    guest.set_read_timeout(deadline).unwrap();
    relay.serve(host);
    guest
}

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

#[test]
fn requests_of_every_size_are_answered_however_they_are_cut() {
    let guest = &mut connect(&mut Relay::new(Arc::new(echo)));
    let mut random = fastrand::Rng::with_seed(8);
    for (len, fill) in [(MAX_REQUEST_BYTES, 1), (40, 2), (41, 3), (70_000, 4)] {
        // The first of these gets no reply.
        let bytes = [request(50, 0), request(len, fill)].concat();
        let mut rest = bytes.as_slice();
        while !rest.is_empty() {
            let piece = rest.split_off(..random.usize(1..=rest.len())).unwrap();
            guest.write_all(piece).unwrap();
        }
        assert!(reply(guest) == vec![fill; len - REQUEST_HEADER_BYTES]);
    }
}

#[test]
fn a_length_out_of_range_closes_its_connection_alone() {
    let mut relay = Relay::new(Arc::new(echo));
    let other = connect(&mut relay);
    let too_long = u32::try_from(MAX_REQUEST_BYTES + 1).unwrap();
    for length in [0, 3, 39, too_long, u32::MAX] {
        let mut guest = connect(&mut relay);
        guest.write_all(&length.to_le_bytes()).unwrap();
        assert_closed(&guest);
    }
    assert_served(&other);
}

#[test]
fn connections_past_the_limit_are_closed_until_one_ends() {
    let mut relay = Relay::new(Arc::new(echo));
    let open: Vec<_> = (0..MAX_CONNECTIONS).map(|_| connect(&mut relay)).collect();
    assert_closed(&connect(&mut relay));
    open.iter().for_each(assert_served);

    open[0].shutdown(std::net::Shutdown::Write).unwrap();
    assert_closed(&open[0]);
    assert_served(&connect(&mut relay));
}

#[test]
fn every_connection_has_a_request_in_flight_at_once() {
    let all_here = Barrier::new(MAX_CONNECTIONS);
    let mut relay = Relay::new(Arc::new(move |_, reply| {
        all_here.wait();
        finish(reply, 0)
    }));
    let open: Vec<_> = (0..MAX_CONNECTIONS).map(|_| connect(&mut relay)).collect();
    for mut guest in &open {
        guest.write_all(&request(40, 1)).unwrap();
    }
    assert!(open.iter().all(|guest| reply(guest).is_empty()));
}

#[test]
fn a_connection_that_stalls_in_either_direction_holds_up_no_other() {
    let mut relay = Relay::new(Arc::new(echo));
    let (mut mute, mut deaf) = (connect(&mut relay), connect(&mut relay));
    mute.write_all(&request(100, 1)[..50]).unwrap();
    deaf.write_all(&request(MAX_REQUEST_BYTES, 1)).unwrap();
    assert_served(&connect(&mut relay));
}
