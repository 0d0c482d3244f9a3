//! What the supervisor does when the file server runs into the host's reserve: the part of each
//! file system that a guest may not fill.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::io::Errno;
use tracing::{debug, warn};

use crate::common::disk::{fail, proc_fd_path};
use crate::supervisor::journal::RunningJournal;

type Listener = Box<dyn Fn(&Path) + Send + Sync>;

/// Handles the server's [`MakeRoom`](crate::common::messages::Call::MakeRoom) and
/// [`ThinJournal`](crate::common::messages::Call::ThinJournal) calls.
pub(super) struct Shortages {
    listener: OnceLock<Listener>,
    is_reported: AtomicBool,
    journal: Option<RunningJournal>,
}

impl Shortages {
    pub(super) fn new(journal: Option<RunningJournal>) -> Self {
        Self {
            listener: OnceLock::new(),
            is_reported: AtomicBool::new(false),
            journal,
        }
    }

    pub(super) fn thin_journal(&self) -> io::Result<()> {
        self.journal
            .as_ref()
            .ok_or(Errno::INVAL)?
            .thin_after_growth()
    }

    pub(super) fn set_listener(&self, listener: Listener) {
        if self.listener.set(listener).is_err() {
            debug!("ignoring a second listener for shortages of space");
        }
    }

    /// Handles a shortage on the file system of `passed`. Fails with `ENOSPC` if nothing was freed,
    /// and then tells the listener, the first time.
    pub(super) fn make_room(&self, passed: Option<OwnedFd>) -> io::Result<()> {
        let file = File::from(passed.ok_or(Errno::BADF)?);
        if self.journal.as_ref().is_some_and(|it| it.make_room(&file)) {
            return Ok(());
        }
        if !self.is_reported.swap(true, Relaxed) {
            let file_system = mount_point(&file)?;
            warn!(
                ?file_system,
                "only the host's reserve is left, so the guest's writes fail"
            );
            if let Some(listener) = self.listener.get() {
                listener(&file_system);
            }
        }
        fail(Errno::NOSPC)
    }
}

/// Returns the highest directory above `file` that is on the same file system.
pub fn mount_point(file: &File) -> io::Result<PathBuf> {
    let device = file.metadata()?.dev();
    let path = fs::read_link(proc_fd_path(file))?;
    let is_on_device = |dir: &&Path| fs::metadata(dir).is_ok_and(|meta| meta.dev() == device);
    let top = path.ancestors().skip(1).take_while(is_on_device).last();
    Ok(top.unwrap_or(&path).into())
}
