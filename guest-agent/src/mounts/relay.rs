//! Serves the shares (the host's directories that the guest sees) in a VM that has no virtio-fs
//! device, by relaying FUSE over vsock.
//!
//! The guest agent mounts an ordinary FUSE file system. Each relay thread reads one request from
//! `/dev/fuse`, sends it to the host's file server on its own connection, and writes the reply
//! back. The threads belong to PID 1, so no command can break the shares by killing a process.
//!
//! The host *defers* a request that has to wait, such as one for a file lock. It then sends a
//! placeholder that frees the relay thread, and later the real reply on a further connection.

use std::ffi::CString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock};

use anyhow::{Context, Result};
use belljar_protocol::{FILES_PORT, SHARES_TAG};
use rustix::fs::{Mode, OFlags};
use socket2::Socket;
use tracing::{debug, warn};

use super::syscalls::{NOSUID_NODEV, mount};
use crate::{console, host, threads};

/// The number of relay threads, and so of requests that can be in flight.
const CONNECTIONS: usize = 8;
/// The file server's largest write, with its headers. The kernel refuses a smaller buffer.
const MAX_MESSAGE_BYTES: usize = (1 << 20) + 4096;

// From `linux/fuse.h`.
const REPLY_HEADER_BYTES: usize = 16;
const OPCODE_OFFSET: usize = 4;
const RELEASE_FLAGS_OFFSET: usize = 48;
const UNIQUE_RANGE: std::ops::Range<usize> = 8..16;
const REQUEST_HEADER_BYTES: usize = 40;
const RELEASE: u32 = 18;
/// The opcodes `GETLK`, `SETLK` and `SETLKW`.
const LOCK_OPCODES: [u32; 3] = [31, 32, 33];
/// The opcodes `FORGET`, `INTERRUPT` and `BATCH_FORGET`.
const OPCODES_WITHOUT_REPLY: [u32; 3] = [2, 36, 42];

/// The root of the shares, if they are relayed.
static ROOT: OnceLock<OwnedFd> = OnceLock::new();

struct FuseRelay {
    /// The open `/dev/fuse`.
    device: File,
    /// A thread must hold this lock to read the next request.
    read_lock: Mutex<()>,
    /// Each close holds this for reading until the host has handled it.
    closes: RwLock<()>,
}

/// Mounts the root of the shares on `target`, with the options that virtio-fs implies. Opens
/// [`CONNECTIONS`] connections to the host, and starts a relay thread for each.
pub fn mount_over_vsock(target: &str) -> Result<()> {
    let device = File::options().read(true).write(true).open("/dev/fuse");
    let device = device.context("open /dev/fuse")?;
    let options = CString::new(format!(
        "fd={},rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions",
        device.as_raw_fd()
    ))?;
    mount(SHARES_TAG, target, "fuse", NOSUID_NODEV, &options)?;

    let fuse = Arc::new(FuseRelay {
        device,
        read_lock: Mutex::default(),
        closes: RwLock::default(),
    });
    let host = host::connect(FILES_PORT).context("connect to the host's file server")?;
    let receiver = Arc::clone(&fuse);
    threads::spawn(move || receiver.receive_deferred(&host)).context("start a thread")?;
    for _ in 0..CONNECTIONS {
        let host = host::connect(FILES_PORT).context("connect to the host's file server")?;
        let fuse = Arc::clone(&fuse);
        threads::spawn(move || fuse.run(&host)).context("start a thread")?;
    }

    let root = rustix::fs::open(target, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    ROOT.get_or_init(|| root);
    Ok(())
}

/// Waits until the host has handled the close of every file that was open for writing.
///
/// Does nothing with virtio-fs, where `close` itself waits for the host.
pub fn wait_for_pending_closes() {
    if let Some(root) = ROOT.get() {
        // The kernel never answers `statfs` from its cache, so this request reaches the relay,
        // where it cannot overtake those closes. Its result does not matter.
        _ = rustix::fs::fstatfs(root);
    }
}

impl FuseRelay {
    /// Relays requests on the connection `host`.
    fn run(&self, host: &Socket) {
        Self::repeat(|buffer| self.relay_one(host, buffer));
    }

    /// Asks for the deferred replies on the connection `host`, and passes them to the kernel.
    fn receive_deferred(&self, mut host: &Socket) {
        // The request for them is a header with its length and the opcode 0.
        let mut request = (REQUEST_HEADER_BYTES as u64).to_le_bytes().to_vec();
        request.resize(REQUEST_HEADER_BYTES, 0);
        let mut unsent = Some(request);
        Self::repeat(|buffer| match unsent.take() {
            Some(request) => host.write_all(&request),
            None => self.relay_reply(host, buffer),
        });
    }

    /// Calls `step` with a buffer for one message, until the mount is aborted. After any other
    /// failure, this exits the guest agent, which ends the guest.
    fn repeat(mut step: impl FnMut(&mut [u8]) -> io::Result<()>) {
        // Memory reclaim in this thread must not wait for a write that this thread has to relay.
        if let Err(error) = rustix::process::configure_io_flusher_behavior(true) {
            warn!(%error, "cannot mark a FUSE relay thread as an I/O flusher");
        }

        let mut buffer = vec![0; MAX_MESSAGE_BYTES];
        let error = loop {
            match step(&mut buffer) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => break error,
                _ => {}
            }
        };
        if error.raw_os_error() == Some(libc::ENODEV) {
            debug!("root in the guest aborted or unmounted the shares");
            return;
        }

        // The request would never be answered, and its program would hang.
        let error = anyhow::Error::new(error).context("relay a file system request");
        console::report_fatal_error(&error);
        std::process::exit(1);
    }

    /// Waits for the kernel's next request, sends it to the host, and passes the reply back if
    /// there is one. While the request closes a written file, no other thread can read a request.
    fn relay_one(&self, mut host: &Socket, buffer: &mut [u8]) -> io::Result<()> {
        let guard = self
            .read_lock
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        let length = (&self.device).read(buffer)?;
        let request = &buffer[..length];
        // A close may release a file lock, so a lock request waits for all earlier closes.
        let opcode = read_u32(request, OPCODE_OFFSET);
        let _closing = (opcode == RELEASE).then(|| self.closes.read());
        if LOCK_OPCODES.contains(&opcode) {
            drop(self.closes.write());
        }
        // Unlike virtio-fs, FUSE lets `close` return before the host has received the request. The
        // host acts on a file when its last writer closes it, so no later request may overtake that
        // close. For such a close, the lock is held until the reply has arrived.
        if !is_writer_close(request) {
            drop(guard);
        }
        host.write_all(request)?;
        if OPCODES_WITHOUT_REPLY.contains(&opcode) {
            return Ok(());
        }
        self.relay_reply(host, buffer)
    }

    /// Reads one reply from the host and passes it to the kernel, unless it is the placeholder of a
    /// deferred reply, whose request number is 0.
    fn relay_reply(&self, mut host: &Socket, buffer: &mut [u8]) -> io::Result<()> {
        host.read_exact(&mut buffer[..REPLY_HEADER_BYTES])?;
        let length = read_u32(buffer, 0) as usize;
        let body = buffer.get_mut(REPLY_HEADER_BYTES..length);
        host.read_exact(body.ok_or(io::ErrorKind::InvalidData)?)?;
        if buffer[UNIQUE_RANGE] == [0; 8] {
            return Ok(());
        }
        // `ENOENT` means that the kernel has cancelled the request.
        if let Err(error) = (&self.device).write(&buffer[..length])
            && error.kind() != io::ErrorKind::NotFound
        {
            warn!(%error, "the kernel refused a FUSE reply");
        }
        Ok(())
    }
}

/// Returns whether `request` closes a file that was open for writing.
fn is_writer_close(request: &[u8]) -> bool {
    let open_flags = read_u32(request, RELEASE_FLAGS_OFFSET).cast_signed();
    read_u32(request, OPCODE_OFFSET) == RELEASE && open_flags & libc::O_ACCMODE != libc::O_RDONLY
}

/// Returns the little-endian number at `offset`, or 0 if `message` is too short.
fn read_u32(message: &[u8], offset: usize) -> u32 {
    let bytes = message.get(offset..).and_then(<[u8]>::first_chunk);
    bytes.copied().map_or(0, u32::from_le_bytes)
}

#[cfg(test)]
mod tests {
    use socket2::{Domain, Type};

    use super::*;

    /// Returns whether another thread could read a request while the host handles this one.
    fn can_be_overtaken(opcode: u32, flags: i32) -> bool {
        let (device, mut kernel) = Socket::pair(Domain::UNIX, Type::DGRAM, None).unwrap();
        let (connection, mut host) = Socket::pair(Domain::UNIX, Type::STREAM, None).unwrap();
        let fuse = FuseRelay {
            device: OwnedFd::from(device).into(),
            read_lock: Mutex::default(),
            closes: RwLock::default(),
        };
        let mut request = [0; 64];
        let mut reply = [0; REPLY_HEADER_BYTES];
        request[OPCODE_OFFSET..][..4].copy_from_slice(&opcode.to_le_bytes());
        request[RELEASE_FLAGS_OFFSET..][..4].copy_from_slice(&flags.to_le_bytes());
        reply[0] = 16;
        reply[UNIQUE_RANGE.start] = 1;
        kernel.write_all(&request).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| fuse.relay_one(&connection, &mut [0; 100]).unwrap());
            host.read_exact(&mut request).unwrap();
            let is_free = fuse.read_lock.try_lock().is_ok();
            host.write_all(&reply).unwrap();
            assert_eq!(kernel.read(&mut request).unwrap(), reply.len());
            is_free
        })
    }

    /// Only the close of a file that was open for writing blocks the next request.
    #[test]
    fn writer_close_blocks_requests() {
        const WRITE: u32 = 16;
        assert!(!can_be_overtaken(RELEASE, libc::O_WRONLY | libc::O_APPEND));
        assert!(!can_be_overtaken(RELEASE, libc::O_RDWR));
        assert!(can_be_overtaken(RELEASE, libc::O_RDONLY));
        assert!(can_be_overtaken(WRITE, libc::O_RDWR));
    }
}
