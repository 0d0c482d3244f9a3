//! A sandbox's directory, while the process that runs the sandbox (its supervisor) has it locked.
//!
//! A kept sandbox is one whose disk stays after the run, so that it can be started again.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use belljar_protocol::Purpose;
use jiff::Timestamp;
use tracing::{debug, warn};

use super::record::Ended;
use super::{DISK, Record, Staging, sandboxes_dir, staging};
use crate::control::{Address, Listener};
use crate::dirs::Dirs;
use crate::error::{Error, Result};
use crate::name::Name;
use crate::process_id::ProcessId;
use crate::spec::Spec;

const MAX_LOCK_RETRIES: u32 = 50;
const LOCK_RETRY_DELAY: Duration = Duration::from_millis(10);

/// The locked directory of a sandbox that this process runs.
pub(crate) struct OwnedDir {
    name: Name,
    path: PathBuf,
    record: Record,
    listener: Option<Listener>,
    /// What to do on drop. This undoes a start that does not get as far as a running guest.
    undo: Option<Undo>,
    /// Whether this run created the directory.
    is_new: bool,
    /// Whether this run is for the sandbox's command, and not only to copy files.
    runs_command: bool,
    lock: File,
}

enum Undo {
    /// Removes the directory.
    Remove,
    /// Writes back how the previous run ended.
    Restore(Option<Ended>),
}

impl OwnedDir {
    /// Creates and locks a sandbox's directory, has `fill` put the files in it, writes `record`,
    /// and binds the control socket. `name` defaults to a random one, and is an error if it is
    /// taken.
    ///
    /// The directory gets its name only once all that is done. Dropping the result removes the
    /// directory again, unless [`commit`](Self::commit) has been called.
    pub fn create(
        dirs: &Dirs,
        name: Option<Name>,
        record: Record,
        fill: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<Self> {
        let parent = sandboxes_dir(dirs)?;
        let staged =
            Staging::new(&parent).map_err(Error::file("create a directory in", &parent))?;
        let listener =
            Listener::bind(&record.control).map_err(Error::io("open the control socket"))?;
        fill(staged.path())?;
        record.write(staged.path())?;

        let is_named_by_user = name.is_some();
        let mut attempt = 0;
        loop {
            let name = name.clone().unwrap_or_else(|| Name::random(attempt));
            let path = parent.join(name.as_str());
            match staged.rename(&path) {
                Ok(lock) => {
                    return Ok(Self {
                        name,
                        path,
                        record,
                        listener: Some(listener),
                        undo: Some(Undo::Remove),
                        is_new: true,
                        runs_command: true,
                        lock,
                    });
                }
                Err(error) if error.kind() != ErrorKind::AlreadyExists => {
                    return Err(Error::file("create", &path)(error));
                }
                Err(_) if is_named_by_user => return Err(Error::NameTaken(name)),
                Err(_) => {
                    debug!(%name, "the random name is taken; trying another");
                    attempt += 1;
                }
            }
        }
    }

    /// Locks the directory of a kept sandbox to run it again, binds a new control socket, and
    /// rewrites the record to say that the sandbox runs. A run that only copies files leaves the
    /// record of how the command ended.
    ///
    /// Blocks for up to half a second to get the lock, and then fails with [`Error::Running`].
    pub fn reopen(spec: &Spec, name: &Name) -> Result<Self> {
        let path = sandboxes_dir(&spec.dirs)?.join(name.as_str());
        let lock = File::open(&path).map_err(Error::file("open", &path))?;
        // A lock need not mean that the sandbox runs. Other processes take a shared one briefly to
        // check the status, and for as long as they apply the guest's changes.
        let mut retries = 0;
        while let Err(error) = lock.try_lock() {
            if retries == MAX_LOCK_RETRIES {
                return Err(Error::Running(name.clone()));
            }
            retries += 1;
            debug!(%error, retries, "cannot lock the sandbox's directory; retrying");
            std::thread::sleep(LOCK_RETRY_DELAY);
        }

        let mut record = Record::read(&path)?;
        let previous_end = record.ended;
        let runs_command = spec.guest.purpose != Purpose::Files;
        if runs_command {
            record.ended = None;
            record.backend = spec.machine.backend;
        }
        record.supervisor = ProcessId::current();
        record.control = Address::random();
        let listener =
            Listener::bind(&record.control).map_err(Error::io("open the control socket"))?;
        record.write(&path)?;
        Ok(Self {
            name: name.clone(),
            path,
            record,
            listener: Some(listener),
            undo: Some(Undo::Restore(previous_end)),
            is_new: false,
            runs_command,
            lock,
        })
    }

    pub fn name(&self) -> &Name {
        &self.name
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn disk(&self) -> PathBuf {
        self.path.join(DISK)
    }

    pub fn is_kept(&self) -> bool {
        self.record.kept
    }

    /// Returns the control socket. Fails if it has been taken before.
    pub fn take_listener(&mut self) -> Result<Listener> {
        self.listener
            .take()
            .ok_or_else(|| Error::Running(self.name.clone()))
    }

    /// Marks the start as successful, so that dropping this value no longer undoes it.
    pub fn commit(&mut self) {
        self.undo = None;
    }

    /// Stops keeping a new sandbox whose command never ran. With `remove`, its directory is also
    /// removed on drop, which frees its name.
    pub fn stop_keeping(&mut self, remove: bool) {
        if self.is_new && self.record.kept {
            self.record.kept = false;
            if remove {
                self.undo = Some(Undo::Remove);
            }
        }
    }

    /// Returns whether this run is for the sandbox's command, and not only to copy files.
    pub fn runs_command(&self) -> bool {
        self.runs_command
    }

    /// Records an orderly end, and deletes the disk unless the sandbox is kept.
    pub fn finish(&mut self, exit_code: Option<u8>) -> Result<()> {
        if !self.runs_command {
            return Ok(());
        }
        let disk = self.disk();
        if !self.record.kept
            && let Err(error) = fs::remove_file(&disk)
            && error.kind() != ErrorKind::NotFound
        {
            return Err(Error::file("remove", &disk)(error));
        }
        self.record.ended = Some(Ended {
            at: Timestamp::now(),
            exit_code,
        });
        self.record.write(&self.path)
    }
}

impl Drop for OwnedDir {
    fn drop(&mut self) {
        let result = match self.undo {
            Some(Undo::Remove) => staging::remove(&self.path, &self.lock),
            Some(Undo::Restore(ended)) => {
                self.record.ended = ended;
                self.record.write(&self.path)
            }
            None => return,
        };
        // The caller reports why the start failed. What is left here is listed as a sandbox that
        // died.
        if let Err(error) = result {
            warn!(code = error.code(), path = ?self.path, "cannot undo the start");
        }
    }
}
