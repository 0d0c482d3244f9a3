use std::io::Read;
use std::os::unix::fs::FileExt;

use super::*;
use crate::virtio::testing::*;

const LOOKUP: u32 = 1;
const FSYNC: u32 = 20;

fn request(opcode: u32) -> Vec<u8> {
    [8u32.to_le_bytes(), opcode.to_le_bytes()].concat()
}

/// Returns the header of a reply that is `len` bytes long.
fn header(len: u8) -> [u8; 16] {
    let mut header = [0; 16];
    header[0] = len;
    header
}

/// Returns a device whose server replies with the opcode, and a sender. An `FSYNC` blocks until the
/// sender sends or is dropped.
fn with_blocking_fsync() -> (Fs, Sender<()>) {
    let (release, released) = channel();
    let released = Mutex::new(released);
    let fs = Fs::new(Arc::new(move |input, reply| {
        let [_, opcode]: [u32; 2] = input.read_value().unwrap();
        if opcode == FSYNC {
            let _ = released.lock().unwrap().recv();
        }
        reply.write_all(&opcode.to_le_bytes())?;
        reply.finish(header(20))
    }));
    (fs.unwrap(), release)
}

/// File data moves directly between the guest's buffers and a file.
#[test]
fn direct_file_io() {
    let file = Arc::new(tempfile::tempfile().unwrap());
    let served = file.clone();
    let mut fs = Fs::new(Arc::new(move |request, reply| {
        request.read_exact(&mut [0; 8])?;
        assert_eq!(request.write_to_file(served.as_fd(), 2, 5)?, 5);
        assert_eq!(reply.capacity(), 24);
        assert_eq!(reply.read_from_file(served.as_fd(), 3, 100)?, 4);
        assert!(reply.read_from_file(served.as_fd(), u64::MAX, 1).is_err());
        reply.finish(header(20))
    }))
    .unwrap();
    let ([_, mut driver], mut rings) = Driver::with_rings();
    driver.offer(&[&request(LOOKUP), b"hel", b"lo, world"], &[10, 8, 22]);
    fs.process(&mut rings).unwrap();
    assert_eq!(driver.take().unwrap(), [&header(20)[..], b"ello"].concat());
    let mut stored = [0; 16];
    assert_eq!(file.read_at(&mut stored, 0).unwrap(), 7);
    assert_eq!(&stored[..7], b"\0\0hello");
}

/// A request that has no reply is completed with a length of 0.
#[test]
fn request_without_reply() {
    let mut fs = Fs::new(Arc::new(|_, _| Ok(()))).unwrap();
    let ([mut high_priority, _], mut rings) = Driver::with_rings();
    high_priority.offer(&[&request(2)], &[]);
    fs.process(&mut rings).unwrap();
    assert_eq!(high_priority.take().unwrap(), b"");
}

/// A fast request is completed while an earlier slow one is still running.
#[test]
fn slow_request_delays_no_other() {
    let (mut fs, release) = with_blocking_fsync();
    let ([_, mut driver], mut rings) = Driver::with_rings();
    driver.offer(&[&request(FSYNC)], &[20]);
    driver.offer(&[&request(LOOKUP)], &[20]);
    fs.process(&mut rings).unwrap();
    assert_eq!(driver.take().unwrap()[16..], LOOKUP.to_le_bytes());
    assert_eq!(driver.take(), None);

    release.send(()).unwrap();
    wait_readable(fs.wakeup_fd().unwrap());
    fs.process(&mut rings).unwrap();
    assert_eq!(driver.take().unwrap()[16..], FSYNC.to_le_bytes());
}

/// After `drain`, no request is left in the pool.
#[test]
fn drain_waits_for_the_pool() {
    let (mut fs, release) = with_blocking_fsync();
    let ([_, mut driver], mut rings) = Driver::with_rings();
    driver.offer(&[&request(FSYNC)], &[20]);
    fs.process(&mut rings).unwrap();
    drop(release);
    fs.drain(&mut rings).unwrap();
    assert!(driver.take().is_some());
}

/// A guest cannot queue an unlimited number of slow requests.
#[test]
fn slow_requests_are_bounded() {
    let (mut fs, _release) = with_blocking_fsync();
    let ([_, mut driver], mut rings) = Driver::with_rings();
    let refused = (0..2000).position(|_| {
        driver.offer(&[&request(FSYNC)], &[20]);
        fs.process(&mut rings).is_err()
    });
    assert_eq!(refused, Some(1024));
}

/// An overlong request never reaches the server.
#[test]
fn overlong_request_is_a_fault() {
    let mut fs = Fs::new(Arc::new(|_, _| Ok(()))).unwrap();
    let ([_, mut driver], mut rings) = Driver::with_rings();
    driver.offer(&[&vec![0; MAX_FUSE_MESSAGE_BYTES + 1]], &[16]);
    let result = fs.process(&mut rings).and_then(|()| fs.drain(&mut rings));
    assert!(matches!(result, Err(Fault::Driver(_))));
}

/// Returns a device whose server defers every request that it can, and the functions that answer
/// those requests.
fn with_deferring_server() -> (Fs, Receiver<DeferredReply>) {
    let (sender, deferred) = channel();
    let fs = Fs::new(Arc::new(move |_, reply| match reply.defer() {
        Some(answer) => sender.send(answer).map_err(|_| pool_ended()),
        None => reply.finish(header(16)),
    }));
    (fs.unwrap(), deferred)
}

/// Deferred requests are answered in any order, and stopping the device fails the rest.
#[test]
fn deferred_replies() {
    let (mut fs, deferred) = with_deferring_server();
    let ([_, mut driver], mut rings) = Driver::with_rings();
    for unique in [7u64, 8] {
        driver.offer(&[&request(LOOKUP), &unique.to_le_bytes()], &[20]);
    }
    fs.process(&mut rings).unwrap();
    assert_eq!(driver.take(), None);

    let first = deferred.recv().unwrap();
    let message = [&header(20)[..], b"late"].concat();
    deferred.recv().unwrap()(message.clone());
    wait_readable(fs.wakeup_fd().unwrap());
    fs.process(&mut rings).unwrap();
    assert_eq!(driver.take().unwrap(), message);

    fs.drain(&mut rings).unwrap();
    let cancelled = driver.take().unwrap();
    assert_eq!(cancelled[4..8], (-libc::EIO).to_le_bytes());
    assert_eq!(cancelled[8..], 7u64.to_le_bytes());
    first(message);
    fs.process(&mut rings).unwrap();
    assert_eq!(driver.take(), None, "a request is completed only once");
}

#[test]
fn deferred_requests_are_bounded() {
    let (mut fs, _deferred) = with_deferring_server();
    let ([_, mut driver], mut rings) = Driver::with_rings();
    let answered = (0..2000).position(|_| {
        driver.offer(&[&request(LOOKUP)], &[20]);
        fs.process(&mut rings).unwrap();
        driver.take().is_some()
    });
    assert_eq!(answered, Some(MAX_DEFERRED_REPLIES));
}
