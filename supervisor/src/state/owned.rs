//! A sandbox's directory, as its supervisor holds it.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use belljar_vmm::Backend;
use jiff::Timestamp;

use super::record::Ended;
use super::{DISK, Record, Staging, sandboxes_dir, staging};
use crate::control::{Address, Listener};
use crate::dirs::Dirs;
use crate::error::{Error, Result};
use crate::name::Name;

const LOCK_ATTEMPTS: u32 = 50;
const LOCK_PAUSE: std::time::Duration = std::time::Duration::from_millis(10);

/// The locked directory of a sandbox that this process runs.
pub(crate) struct OwnedDir {
    name: Name,
    path: PathBuf,
    record: Record,
    listener: Option<Listener>,
    /// How to undo a start that does not get as far as a running guest.
    undo: Option<Undo>,
    is_new: bool,
    lock: File,
}

enum Undo {
    Remove,
    Restore(Option<Ended>),
}

impl OwnedDir {
    /// Makes the directory. It gets its name only once it is filled, locked and listening.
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
            Some(Listener::bind(&record.control).map_err(Error::io("open the control socket"))?);
        fill(staged.path())?;
        record.write(staged.path())?;

        let (mut attempt, is_chosen) = (0, name.is_some());
        loop {
            let name = name.clone().unwrap_or_else(|| Name::random(attempt));
            let path = parent.join(name.as_str());
            match staged.rename(&path) {
                Ok(lock) => {
                    return Ok(Self {
                        name,
                        path,
                        record,
                        listener,
                        undo: Some(Undo::Remove),
                        is_new: true,
                        lock,
                    });
                }
                Err(error) if error.kind() != ErrorKind::AlreadyExists => {
                    return Err(Error::file("create", &path)(error));
                }
                Err(_) if is_chosen => return Err(Error::NameTaken(name)),
                Err(_) => attempt += 1,
            }
        }
    }

    /// Takes over the directory of a kept sandbox that does not run.
    pub fn reopen(dirs: &Dirs, name: &Name, backend: Backend) -> Result<Self> {
        let path = sandboxes_dir(dirs)?.join(name.as_str());
        let lock = File::open(&path).map_err(Error::file("open", &path))?;
        // Others take a shared lock to look, for a moment or for the length of an `apply`.
        let mut attempts = 0..LOCK_ATTEMPTS;
        while lock.try_lock().is_err() {
            attempts
                .next()
                .ok_or_else(|| Error::Running(name.clone()))?;
            std::thread::sleep(LOCK_PAUSE);
        }
        let mut record = Record::read(&path)?;
        let undo = Some(Undo::Restore(record.ended.take()));
        (record.backend, record.control) = (backend, Address::random());
        let listener =
            Some(Listener::bind(&record.control).map_err(Error::io("open the control socket"))?);
        record.write(&path)?;
        Ok(Self {
            name: name.clone(),
            path,
            record,
            listener,
            undo,
            is_new: false,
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

    pub fn take_listener(&mut self) -> Result<Listener> {
        self.listener
            .take()
            .ok_or_else(|| Error::Running(self.name.clone()))
    }

    /// From now on the directory outlives this process.
    pub fn keep(&mut self) {
        self.undo = None;
    }

    /// Stops keeping a new sandbox whose command never ran. With `remove`, its name is freed too.
    pub fn stop_keeping(&mut self, remove: bool) {
        if self.is_new && self.record.kept {
            self.record.kept = false;
            self.undo = remove.then_some(Undo::Remove);
        }
    }

    /// Records an orderly end, after which only a kept sandbox needs its disk.
    pub fn finish(&mut self, exit_code: Option<u8>) -> Result<()> {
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
        // The start's own error matters more than one here. What is left shows in `belljar ls`.
        match self.undo {
            Some(Undo::Remove) => drop(staging::remove(&self.path, &self.lock)),
            Some(Undo::Restore(ended)) => drop(
                Record {
                    ended,
                    ..self.record.clone()
                }
                .write(&self.path),
            ),
            None => {}
        }
    }
}
