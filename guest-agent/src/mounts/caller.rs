//! The thread that made an intercepted system call, as `/proc` shows it.

use std::ffi::{CStr, OsStr};
use std::fs::{self, File, Metadata};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use rustix::process::{Gid, Uid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

const MAX_PATH_BYTES: usize = 4096;
const DIRECTORY: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

/// Reads the path at `address` in a process's `memory`.
pub fn read_path(memory: &File, address: u64) -> io::Result<PathBuf> {
    let mut buffer = [0; MAX_PATH_BYTES];
    // The read stops early at a page that is not mapped.
    let length = memory.read_at(&mut buffer, address)?;
    let path = CStr::from_bytes_until_nul(&buffer[..length]).map_err(io::Error::other)?;
    Ok(OsStr::from_bytes(path.to_bytes()).into())
}

/// A thread, and the identity with which it accesses files.
pub struct Caller {
    thread: u32,
    pub process: u32,
    uid: Uid,
    gid: Gid,
    groups: Vec<Gid>,
}

impl Caller {
    pub fn inspect(thread: u32) -> io::Result<Self> {
        // The thread's name, which is in this file too, need not be UTF-8.
        let status = fs::read(format!("/proc/{thread}/status"))?;
        let status = String::from_utf8_lossy(&status);
        let numbers = |name| field(&status, name).filter_map(|word| word.parse::<u32>().ok());
        // The last id on a line is the one for file access.
        let last = |name| numbers(name).next_back().ok_or(io::ErrorKind::InvalidData);
        Ok(Self {
            thread,
            process: last("Tgid:")?,
            uid: Uid::from_raw(last("Uid:")?),
            gid: Gid::from_raw(last("Gid:")?),
            groups: numbers("Groups:").map(Gid::from_raw).collect(),
        })
    }

    /// Runs `action` with the caller's permissions. Use a thread that ends afterwards, because it
    /// keeps the caller's groups.
    pub fn impersonate<T>(&self, action: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        set_thread_groups(&self.groups)?;
        set_thread_res_gid(None, self.gid, None)?;
        set_thread_res_uid(None, self.uid, None)?;
        let result = action();
        set_thread_res_uid(None, Uid::ROOT, None)?;
        result
    }

    /// Opens the directory that contains `path`, as the caller would from its descriptor `base`.
    pub fn open_parent(&self, base: i32, path: &Path) -> io::Result<OwnedFd> {
        let (start, resolve) = if path.is_absolute() {
            ("root".into(), ResolveFlags::IN_ROOT)
        } else if base == libc::AT_FDCWD {
            ("cwd".into(), ResolveFlags::NO_MAGICLINKS)
        } else {
            (format!("fd/{base}"), ResolveFlags::NO_MAGICLINKS)
        };
        let start = format!("/proc/{}/{start}", self.thread);
        let start = rustix::fs::open(start, DIRECTORY, Mode::empty())?;
        let parent = Path::new(".").join(path.parent().unwrap_or(path));
        self.impersonate(|| Ok(openat2(start, parent, DIRECTORY, Mode::empty(), resolve)?))
    }
}

/// A descriptor that is open for writing.
pub struct Writer {
    pub process: u32,
    pub number: u32,
    pub flags: OFlags,
    pub position: u64,
}

/// Returns every descriptor in the guest that can write to the file `name` that `meta` describes.
///
/// Errors are skipped: not every entry of `/proc` is a process, and a process may exit at any time.
pub fn writers_of(name: &OsStr, meta: &Metadata) -> io::Result<Vec<Writer>> {
    let number_of = |entry: &fs::DirEntry| entry.file_name().to_str()?.parse::<u32>().ok();
    let inspect = |process: u32, link: &fs::DirEntry| {
        // Comparing the name first saves a `stat`, which may have to ask the host.
        if fs::read_link(link.path()).ok()?.file_name()? != name {
            return None;
        }
        let open = fs::metadata(link.path()).ok()?;
        let number = number_of(link)?;
        let info = fs::read_to_string(format!("/proc/{process}/fdinfo/{number}")).ok()?;
        let flags = u32::from_str_radix(field(&info, "flags:").next()?, 8).ok()?;
        let writer = Writer {
            process,
            number,
            flags: OFlags::from_bits_retain(flags),
            position: field(&info, "pos:").next()?.parse().ok()?,
        };
        let can_write = writer.flags.intersects(OFlags::WRONLY | OFlags::RDWR);
        (can_write && (open.dev(), open.ino()) == (meta.dev(), meta.ino())).then_some(writer)
    };

    let mut writers = Vec::new();
    for entry in fs::read_dir("/proc")?.flatten() {
        if let Some(process) = number_of(&entry)
            && let Ok(links) = fs::read_dir(entry.path().join("fd"))
        {
            writers.extend(links.flatten().filter_map(|link| inspect(process, &link)));
        }
    }
    Ok(writers)
}

/// Returns the words after `name` on the line of `text` that starts with it.
fn field<'a>(text: &'a str, name: &str) -> std::str::SplitWhitespace<'a> {
    let rest = text.lines().find_map(|line| line.strip_prefix(name));
    rest.unwrap_or_default().split_whitespace()
}
