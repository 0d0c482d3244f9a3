//! Makes each Java runtime trust the proxy when it starts, wherever and whenever it was installed.
//!
//! Java reads only the trust store in its own directory. `JAVA_TOOL_OPTIONS` could name another,
//! but every Java program would then print that variable, and scripts parse `java -version`. So the
//! guest agent watches a few files that a JVM opens long before its trust store, and then looks for
//! the runtimes of the running processes.
//!
//! A runtime on the guest's disk gets a `jssecacerts`. One in a share (a directory of the host)
//! must not change, so a store is mounted over its own for as long as the runtime is in use.

use std::collections::HashMap;
use std::fs;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use belljar_protocol::CA_BUNDLE;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{CWD, Mode, OFlags, inotify};
use rustix::mount::{MoveMountFlags, OpenTreeFlags, UnmountFlags};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use tracing::{debug, warn};

use crate::{files, java, mounts, threads};

/// HotSpot opens one of the first two as it starts, to find its container's limits. Every version's
/// class library opens the third before it loads TLS. Few other programs open any of them.
const WATCHED: [&str; 3] = [
    "/proc/cgroups",
    "/sys/fs/cgroup/cgroup.controllers",
    "/dev/random",
];
/// The name of the store that comes with a runtime.
const OWN_STORE: &str = "cacerts";
/// Where a store is written before it is mounted.
const STAGING: &str = "/run/belljar/java-store";

/// Starts the thread that watches for JVMs. It never ends.
pub fn start_watching() -> io::Result<()> {
    let events = inotify::init(inotify::CreateFlags::CLOEXEC | inotify::CreateFlags::NONBLOCK)?;
    // The kernel would otherwise replace a watched file of `/proc` once it has left the cache.
    let mut pinned = Vec::new();
    for path in WATCHED {
        // A kernel may lack one, and the others are enough.
        if let Ok(file) = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()) {
            inotify::add_watch(&events, path, inotify::WatchFlags::OPEN)?;
            pinned.push(file);
        }
    }
    threads::spawn(move || {
        let _pinned = pinned;
        let mut runtimes = Runtimes::default();
        loop {
            runtimes.wait_for_change(&events);
            runtimes.update();
        }
    })
}

/// The runtimes that are in use, by their `lib/security` directories.
#[derive(Default)]
struct Runtimes(HashMap<PathBuf, Runtime>);

#[derive(Default)]
struct Runtime {
    /// When its own store had last changed, at the time that ours was made from it.
    own_store_modified: Option<SystemTime>,
    /// The file that our store is mounted over.
    mount: Option<PathBuf>,
    /// One of the processes that use the runtime.
    process: Option<Pid>,
}

impl Runtimes {
    /// Blocks until a watched file is opened, or a process that needed a mount has ended.
    fn wait_for_change(&self, events: &OwnedFd) {
        let with_mounts = self.0.values().filter(|runtime| runtime.mount.is_some());
        let processes: Result<Vec<OwnedFd>, _> = with_mounts
            .filter_map(|runtime| runtime.process)
            .map(|process| pidfd_open(process, PidfdFlags::empty()))
            .collect();
        let processes = match processes {
            Err(rustix::io::Errno::SRCH) => return,
            // Without them, a mount only stays until the next event.
            processes => processes.unwrap_or_default(),
        };
        let all = processes.iter().chain([events]);
        let mut polled: Vec<_> = all.map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
        // An interrupted wait only causes a needless update.
        _ = poll(&mut polled, None);
        while rustix::io::read(events, &mut [0; 1024]).is_ok() {}
    }

    /// Gives each running runtime its store, and removes the mounts of the others.
    fn update(&mut self) {
        let mut unused = std::mem::take(&mut self.0);
        for (directory, process) in running_runtimes() {
            let mut runtime = unused.remove(&directory).unwrap_or_default();
            runtime.process = Some(process);
            if let Err(error) = runtime.provide_store(&directory) {
                let error = format!("{error:#}");
                warn!(%error, "cannot make a Java runtime trust the proxy");
            }
            self.0.insert(directory, runtime);
        }
        for mount in unused.into_values().filter_map(|runtime| runtime.mount) {
            let flags = UnmountFlags::DETACH | UnmountFlags::NOFOLLOW;
            if let Err(error) = rustix::mount::unmount(mount, flags) {
                debug!(%error, "cannot unmount a Java trust store");
            }
        }
    }
}

impl Runtime {
    /// Makes the runtime with the `lib/security` at `directory` trust the system's certificates as
    /// well as its own. Does nothing if it still does from an earlier call.
    fn provide_store(&mut self, directory: &Path) -> Result<()> {
        let own = directory.join(OWN_STORE);
        let preferred = directory.join(java::STORE_NAME);
        let is_shared = !mounts::is_outside_shares(directory);
        let modified = fs::metadata(&own).and_then(|own| own.modified()).ok();
        let is_current = match &self.mount {
            // The kernel drops a mount when the host replaces the file beneath it.
            Some(mount) => fs::symlink_metadata(mount)?.dev() != fs::metadata(directory)?.dev(),
            None => modified.is_some() && modified == self.own_store_modified && preferred.exists(),
        };
        if is_current {
            return Ok(());
        }

        let earlier = fs::read(&preferred).ok();
        if earlier.as_deref().is_some_and(|store| !java::is_jks(store)) {
            debug!("leaving a Java trust store of another format alone");
            return Ok(());
        }
        // On Debian this is a link, which leads nowhere during the installation.
        let own_contents = fs::read(&own).unwrap_or_default();
        let bundle = fs::read(CA_BUNDLE).context("read the system's certificates")?;
        let kept = earlier.as_deref().unwrap_or_default();
        let store = java::merged_store(&bundle, &own_contents, kept)?;

        if is_shared {
            let target = if earlier.is_some() { preferred } else { own };
            mount_over(&target, &store)?;
            self.mount = Some(target);
            return Ok(());
        }
        if kept != store {
            // A JVM may be reading the file.
            let temporary = preferred.with_added_extension("new");
            files::replace(&temporary, store)?;
            fs::rename(temporary, preferred)?;
        }
        self.own_store_modified = modified;
        Ok(())
    }
}

/// Mounts a read-only file with `contents` over `target`, even if that is a symlink.
fn mount_over(target: &Path, contents: &[u8]) -> Result<()> {
    files::replace(STAGING, contents)?;
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let mount = rustix::mount::open_tree(CWD, STAGING, flags)?;
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH;
    rustix::mount::move_mount(mount, "", CWD, target, flags).context("mount the store")?;
    Ok(mounts::remount_read_only(target)?)
}

/// Returns the `lib/security` directory of each runtime whose program is running, with one of its
/// processes.
fn running_runtimes() -> HashMap<PathBuf, Pid> {
    let mut programs = HashMap::new();
    // A process may end at any time, and the kernel's threads have no program.
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        let number = entry.file_name().to_string_lossy().parse().ok();
        if let Some(process) = number.and_then(Pid::from_raw)
            && let Ok(program) = fs::read_link(entry.path().join("exe"))
        {
            programs.insert(program, process);
        }
    }

    let mut runtimes = HashMap::new();
    for (program, process) in programs {
        let Some(home) = program.ancestors().nth(2) else {
            continue;
        };
        for directory in java::security_directories(home) {
            // `keytool` edits the runtime's own store, which a mount would hide.
            let is_editor =
                || program.ends_with("keytool") && !mounts::is_outside_shares(&directory);
            if fs::symlink_metadata(directory.join(OWN_STORE)).is_ok() && !is_editor() {
                runtimes.insert(directory, process);
            }
        }
    }
    runtimes
}
