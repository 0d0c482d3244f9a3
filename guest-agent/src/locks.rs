//! Does the tasks that the host's file server needs for file locks. `belljar_protocol::locks`
//! describes them.
//!
//! The server names a file by its FUSE node id. A file handle of a FUSE file system is that id, so
//! `open_by_handle_at` reaches the file even if it has no name.

#![expect(
    unsafe_code,
    reason = "file handles and a private ioctl have no safe wrappers"
)]

use std::ffi::CString;
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result};
use belljar_protocol::frame;
use belljar_protocol::locks::{Answer, BUFFER_BYTES, IOCTL, Task};
use rustix::fs::{AtFlags, Mode, OFlags, StatxFlags};
use tracing::{debug, warn};

use crate::{share_cache, threads};

/// The pause after a failed call to the server.
const RETRY_DELAY: Duration = Duration::from_secs(1);
/// How often, and how long apart, to look for a thread that is about to fall asleep.
const SLEEP_CHECKS: u32 = 5000;
const SLEEP_CHECK_INTERVAL: Duration = Duration::from_millis(1);
/// `FILEID_INO64_GEN`, the type of FUSE's file handles.
const FUSE_HANDLE_TYPE: i32 = 0x81;

/// A `struct file_handle` with the contents that FUSE gives it.
#[repr(C)]
struct FileHandle {
    bytes: u32,
    kind: i32,
    node_high: u32,
    node_low: u32,
    generation: u32,
}

impl FileHandle {
    fn new(node: u64) -> Self {
        Self {
            bytes: 12,
            kind: FUSE_HANDLE_TYPE,
            node_high: (node >> 32) as u32,
            node_low: (node & 0xffff_ffff) as u32,
            generation: 0,
        }
    }
}

/// Starts the thread that does the tasks. `shares_root` is the root of the shares' file system.
pub fn start(shares_root: &OwnedFd) -> Result<()> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let root = rustix::fs::openat(shares_root, ".", flags, Mode::empty())
        .context("open the root of the shares")?;
    threads::spawn(move || serve(&root)).context("start a thread")
}

/// Does the server's tasks until the file system is aborted.
fn serve(root: &OwnedFd) {
    let mut answers = Vec::new();
    loop {
        match exchange(root, &std::mem::take(&mut answers)) {
            Ok(tasks) => answers.extend(tasks.into_iter().map(|task| run(root, task))),
            Err(error) if error.kind() == ErrorKind::NotConnected => return,
            Err(error) => {
                warn!(%error, "cannot get tasks from the file server");
                thread::sleep(RETRY_DELAY);
            }
        }
    }
}

/// Sends the answers to the last tasks, and waits for the next ones.
fn exchange(root: &OwnedFd, answers: &[Answer]) -> io::Result<Vec<Task>> {
    let mut buffer = [0; BUFFER_BYTES];
    buffer.as_mut_slice().write_all(&frame::encode(&answers)?)?;
    // SAFETY: the command's number limits the kernel to `BUFFER_BYTES` of the buffer.
    check(unsafe {
        libc::syscall(
            libc::SYS_ioctl,
            root.as_raw_fd(),
            IOCTL,
            buffer.as_mut_ptr(),
        )
    })?;
    frame::read(buffer.as_slice(), BUFFER_BYTES)
}

fn run(root: &OwnedFd, task: Task) -> Answer {
    let yes_or_no = |is_so| if is_so { Answer::Yes } else { Answer::No };
    let result = match task {
        Task::Refresh { node, drop_names } => refresh(root, node, drop_names).map(|()| Answer::Yes),
        Task::IsInterrupted { thread } => is_interrupted(thread).map(yes_or_no),
        Task::FindPosixDescriptor { thread } => find_posix_descriptor(thread),
        Task::IsClosed { process, fd, node } => is_closed(process, fd, node).map(yes_or_no),
    };
    result.unwrap_or_else(|error| {
        debug!(%error, ?task, "a task for the file server failed");
        Answer::Failed
    })
}

/// Opens the file, which writes its dirty pages and drops its cached ones, fetches its attributes,
/// and closes it, which waits for the writes that are still in flight.
fn refresh(root: &OwnedFd, node: u64, drop_names: bool) -> io::Result<()> {
    let handle = FileHandle::new(node);
    let flags = libc::O_RDONLY | libc::O_CLOEXEC;
    // SAFETY: the handle is as long as it says, and is only read.
    let fd = check(unsafe {
        libc::syscall(
            libc::SYS_open_by_handle_at,
            root.as_raw_fd(),
            &raw const handle,
            flags,
        )
    })?;
    // SAFETY: the call returned a new descriptor, which nothing else owns.
    let file = unsafe { OwnedFd::from_raw_fd(fd) };

    // The kernel ignores a reply if it has used another since it sent the request. That other one
    // may answer a `stat` from before the lock. None that old can follow it, so ask twice.
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_FORCE_SYNC;
    let fetch = || rustix::fs::statx(&file, "", flags, StatxFlags::BASIC_STATS);
    fetch()?;
    if fetch()?.stx_nlink == 0 {
        // Programs that delete their lock files check that the name still leads to the locked one.
        let path = fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
        share_cache::refresh_directory_entry_at(root, path.strip_prefix("/").unwrap_or(&path));
    }
    if drop_names {
        share_cache::drop_unused_entries(root)?;
    }
    Ok(())
}

/// Returns whether a signal has woken a thread that waits for a FUSE reply. Such a thread goes from
/// an interruptible sleep to an uninterruptible one.
///
/// The masks of pending signals would not do, because another thread may take a signal that was
/// sent to the process. A thread that gets `EINTR` without a signal returns `ERESTARTSYS` to its
/// program.
fn is_interrupted(thread: u32) -> io::Result<bool> {
    let stat = fs::read(format!("/proc/{thread}/task/{thread}/stat"))?;
    // The state follows the command's name, which is in parentheses and may contain any byte.
    let after_name = stat.rsplit(|&byte| byte == b')').next();
    Ok(after_name.is_some_and(|fields| fields.starts_with(b" D")))
}

/// Reads the arguments of the `fcntl` in which `thread` waits.
fn find_posix_descriptor(thread: u32) -> io::Result<Answer> {
    for _ in 0..SLEEP_CHECKS {
        let call = fs::read_to_string(format!("/proc/{thread}/syscall"))?;
        if !call.starts_with("running") {
            return parse_fcntl(&call).ok_or(ErrorKind::InvalidData.into());
        }
        thread::sleep(SLEEP_CHECK_INTERVAL);
    }
    Err(ErrorKind::TimedOut.into())
}

/// Parses a line of `/proc/PID/syscall`: the call's number, and then its arguments in hexadecimal.
fn parse_fcntl(call: &str) -> Option<Answer> {
    let mut arguments = call.split(' ').skip(1).map(|argument| {
        let register = u64::from_str_radix(argument.strip_prefix("0x")?, 16).ok()?;
        Some((register & 0xffff_ffff) as u32)
    });
    let fd = arguments.next()??;
    Some(match arguments.next()??.cast_signed() {
        libc::F_OFD_SETLK | libc::F_OFD_SETLKW => Answer::No,
        _ => Answer::Descriptor(fd),
    })
}

/// Returns whether no thread of `process` has `node` open as `fd`. The first thread alone does not
/// tell, because it may exit before the others.
fn is_closed(process: u32, fd: u32, node: u64) -> io::Result<bool> {
    let threads = match fs::read_dir(format!("/proc/{process}/task")) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(true),
        other => other?,
    };
    for thread in threads {
        if node_at(&thread?.path().join(format!("fd/{fd}")))? == Some(node) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Returns the node that `link` leads to, or `None` if it does not lead to a FUSE file.
fn node_at(link: &Path) -> io::Result<Option<u64>> {
    let link = CString::new(link.as_os_str().as_bytes())?;
    let mut handle = FileHandle::new(0);
    let mut mount_id = 0i32;
    // SAFETY: the path is terminated, and the kernel writes no more to the handle than it says it
    // has room for.
    let result = check(unsafe {
        libc::syscall(
            libc::SYS_name_to_handle_at,
            libc::AT_FDCWD,
            link.as_ptr(),
            &raw mut handle,
            &raw mut mount_id,
            libc::AT_SYMLINK_FOLLOW,
        )
    });
    let node = u64::from(handle.node_high) << 32 | u64::from(handle.node_low);
    match result {
        Ok(_) => Ok((handle.kind == FUSE_HANDLE_TYPE).then_some(node)),
        Err(error) => match error.raw_os_error() {
            // The descriptor or the thread is gone, or the file is in another file system.
            Some(libc::ENOENT | libc::ESRCH | libc::EOPNOTSUPP | libc::EOVERFLOW) => Ok(None),
            _ => Err(error),
        },
    }
}

/// Converts the result of a system call.
fn check(result: libc::c_long) -> io::Result<i32> {
    match i32::try_from(result) {
        Ok(value) if value >= 0 => Ok(value),
        _ => Err(io::Error::last_os_error()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fcntl_arguments() {
        let posix = "72 0xffffffff0000001a 0x7 0x7ffd0 0x0 0x0 0x0 0x7ffc0 0x7f00\n";
        assert_eq!(parse_fcntl(posix), Some(Answer::Descriptor(26)));
        assert_eq!(parse_fcntl("72 0x3 0x26 0x0"), Some(Answer::No));
        assert_eq!(parse_fcntl("-1 0x7ffc0"), None);
    }
}
