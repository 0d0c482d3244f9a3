//! The shares on a machine with no virtio-fs device: FUSE requests are relayed over vsock.
//!
//! Each thread has a connection, and takes one request at a time to the host. They are threads of
//! init, so nothing that the command kills can take the shares away.

use std::ffi::CString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use anyhow::{Context, Result};
use belljar_protocol::{FILES_PORT, SHARES_TAG};
use rustix::fs::{Mode, OFlags};
use socket2::Socket;

use super::{DATA_ONLY, attach};
use crate::host;

/// How many requests can be in flight.
const CONNECTIONS: usize = 8;
/// The file server's largest write, with its headers. The kernel refuses a smaller buffer.
const MESSAGE_BYTES: usize = (1 << 20) + 4096;

// From `linux/fuse.h`.
const REPLY_HEADER_BYTES: usize = 16;
const OPCODE_OFFSET: usize = 4;
const RELEASE_FLAGS_OFFSET: usize = 48;
const RELEASE: u32 = 18;
/// `FORGET`, `INTERRUPT` and `BATCH_FORGET`.
const UNANSWERED: [u32; 3] = [2, 36, 42];

/// The root of the shares, if they are relayed.
static ROOT: OnceLock<OwnedFd> = OnceLock::new();

struct Fuse {
    device: File,
    /// Held by the thread that is to get the next request.
    turn: Mutex<()>,
}

/// Mounts the root of the shares on `target`, with the options that virtio-fs implies.
pub fn mount(target: &str) -> Result<()> {
    let device = File::options().read(true).write(true).open("/dev/fuse");
    let device = device.context("open /dev/fuse")?;
    let options = CString::new(format!(
        "fd={},rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions",
        device.as_raw_fd()
    ))?;
    attach(SHARES_TAG, target, "fuse", DATA_ONLY, &options)?;
    let turn = Mutex::default();
    let fuse = Arc::new(Fuse { device, turn });
    for _ in 0..CONNECTIONS {
        let host = host::connect(FILES_PORT).context("call the host's file server")?;
        let fuse = Arc::clone(&fuse);
        crate::spawn(move || fuse.relay(&host)).context("start a thread")?;
    }
    let root = rustix::fs::open(target, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    ROOT.get_or_init(|| root);
    Ok(())
}

/// Waits until the host knows of every written file that has been closed.
pub fn settle() {
    // This request is never cached, and queues behind those. Its answer does not matter.
    let _ = ROOT.get().map(rustix::fs::fstatfs);
}

impl Fuse {
    fn relay(&self, host: &Socket) {
        // Reclaiming memory for this thread must not wait for a write that it has to carry.
        let _ = rustix::process::configure_io_flusher_behavior(true);
        let mut buffer = vec![0; MESSAGE_BYTES];
        let error = loop {
            match self.carry_one(host, &mut buffer) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => break error,
                _ => {}
            }
        };
        // That one means that the guest's root has cut the mount off.
        if error.raw_os_error() != Some(libc::ENODEV) {
            // A request would now wait for ever, so the guest ends.
            eprintln!("guest agent: relay a file system request: {error}");
            std::process::exit(1);
        }
    }

    fn carry_one(&self, mut host: &Socket, buffer: &mut [u8]) -> io::Result<()> {
        let turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        let length = (&self.device).read(buffer)?;
        let request = &buffer[..length];
        // Unlike virtio-fs, FUSE lets `close` return before the host has heard of it. The host acts
        // on a file when its last writer has gone, so nothing may overtake that news.
        let _turn = closes_a_writer(request).then_some(turn);
        host.write_all(request)?;
        if UNANSWERED.contains(&word(request, OPCODE_OFFSET)) {
            return Ok(());
        }

        host.read_exact(&mut buffer[..REPLY_HEADER_BYTES])?;
        let length = word(buffer, 0) as usize;
        let body = buffer.get_mut(REPLY_HEADER_BYTES..length);
        host.read_exact(body.ok_or(io::ErrorKind::InvalidData)?)?;
        // The kernel refuses the reply to a request that it has given up.
        let _ = (&self.device).write(&buffer[..length]);
        Ok(())
    }
}

fn closes_a_writer(request: &[u8]) -> bool {
    word(request, OPCODE_OFFSET) == RELEASE
        && word(request, RELEASE_FLAGS_OFFSET).cast_signed() & libc::O_ACCMODE != libc::O_RDONLY
}

fn word(message: &[u8], offset: usize) -> u32 {
    let bytes = message.get(offset..).and_then(<[u8]>::first_chunk);
    bytes.copied().map_or(0, u32::from_le_bytes)
}

#[cfg(test)]
mod tests {
    use socket2::{Domain, Type};

    use super::*;

    /// Whether the next request could be taken while the host has this one.
    fn can_be_overtaken(opcode: u32, flags: i32) -> bool {
        let (device, mut kernel) = Socket::pair(Domain::UNIX, Type::DGRAM, None).unwrap();
        let (connection, mut host) = Socket::pair(Domain::UNIX, Type::STREAM, None).unwrap();
        let fuse = Fuse {
            device: OwnedFd::from(device).into(),
            turn: Mutex::default(),
        };
        let (mut request, mut reply) = ([0; 64], [0; REPLY_HEADER_BYTES]);
        request[OPCODE_OFFSET..][..4].copy_from_slice(&opcode.to_le_bytes());
        request[RELEASE_FLAGS_OFFSET..][..4].copy_from_slice(&flags.to_le_bytes());
        reply[0] = 16;
        kernel.write_all(&request).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| fuse.carry_one(&connection, &mut [0; 100]).unwrap());
            host.read_exact(&mut request).unwrap();
            let is_free = fuse.turn.try_lock().is_ok();
            host.write_all(&reply).unwrap();
            assert_eq!(kernel.read(&mut request).unwrap(), reply.len());
            is_free
        })
    }

    #[test]
    fn only_a_writers_close_holds_up_the_next_request() {
        const WRITE: u32 = 16;
        assert!(!can_be_overtaken(RELEASE, libc::O_WRONLY | libc::O_APPEND));
        assert!(!can_be_overtaken(RELEASE, libc::O_RDWR));
        assert!(can_be_overtaken(RELEASE, libc::O_RDONLY));
        assert!(can_be_overtaken(WRITE, libc::O_RDWR));
    }
}
