//! Stores templates on disk, one directory each, and checks that a template is still valid. A
//! template is a snapshot of a booted guest, from which later guests resume.
//!
//! A template's name is the host's boot ID and a hash of everything that the template was made
//! from. So no template is used after the host has crashed or changed its kernel. Checksumming the
//! memory file at each start would cost much of the time that a template saves. So a change to a
//! template's file is detected by the file's "stamp": its inode, its size, and its change time,
//! which every write updates.

use std::fs::{self, DirBuilder, File, Metadata, TryLockError};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use tracing::{debug, info, warn};

use super::{Files, TemplateProcess};
use crate::backend::{GuestConfig, Role};
use crate::descriptors::{Fd, duplicate};
use crate::error::{Context, Error};
use crate::exit::Exit;
use crate::process::monitor::Monitor;

const STATE_FILE: &str = "state.json";
const MEMORY_FILE: &str = "memory";
/// The stamps of the other two files. It is written last, so it also marks the template as
/// complete.
const STAMPS_FILE: &str = "stamps";
/// Marks a template that could not be created or used, so that not every start tries again.
const FAILED_FILE: &str = "failed";
const FAILURE_LIFETIME: Duration = Duration::from_hours(1);
const MAX_TEMPLATES: usize = 8;
/// The magic numbers of NFS, SMB, CIFS, Ceph and Lustre. Templates are not stored there, because
/// another host could remove a file that a running guest has mapped.
const NETWORK_FILE_SYSTEMS: [rustix::fs::FsWord; 5] =
    [0x6969, 0xfe53_4d42, 0xff53_4d42, 0x00c3_6400, 0x0bd0_0bd0];

/// The location of the template for one kind of guest. The template may not exist yet.
#[derive(Clone, Debug)]
pub struct Template {
    store_dir: PathBuf,
    host_boot_id: String,
    has_fs: bool,
    path: PathBuf,
}

impl Template {
    /// Computes where the template for `guest` belongs in `store_dir`.
    pub(in crate::backend) fn new(
        store_dir: &Path,
        guest: &GuestConfig,
        has_fs: bool,
    ) -> io::Result<Self> {
        let host_boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
        let metadata = |fd: &Fd| File::from(fd.as_fd().try_clone_to_owned()?).metadata();
        let mut key = DefaultHasher::new();
        (guest.cpus, guest.memory_mib, has_fs).hash(&mut key);
        for file in [
            fs::metadata("/proc/self/exe")?,
            metadata(&guest.kernel)?,
            metadata(&guest.initramfs)?,
        ] {
            // The change time is left out, because a new hard link changes it, and a sandbox that
            // is kept for later starts links to its kernel.
            (file.dev(), file.ino(), file.len(), file.modified()?).hash(&mut key);
        }
        let host_boot_id = host_boot_id.trim().to_owned();
        Ok(Self {
            path: store_dir.join(format!("{host_boot_id}-{:016x}", key.finish())),
            store_dir: store_dir.into(),
            host_boot_id,
            has_fs,
        })
    }

    /// Opens the template. If there is no valid one, locks the store, evicts old templates, and
    /// boots a VM to create it. The lock and the boot may each take up to `timeout`.
    ///
    /// Returns `None` if the store cannot be locked, or if this template failed within
    /// [`FAILURE_LIFETIME`]. A failure to create the template is recorded for that long.
    pub(in crate::backend) fn open_or_create(
        &self,
        guest: &GuestConfig,
        jail: bool,
        timeout: Duration,
    ) -> Result<Option<Files>, Error> {
        if let Some(files) = self.open_if_valid() {
            return Ok(Some(files));
        }
        let Some(_lock) = self.lock_store(timeout).context("lock the templates")? else {
            return Ok(None);
        };
        // Another process may have created the template while this one waited for the lock.
        if let Some(files) = self.open_if_valid() {
            return Ok(Some(files));
        }
        if self.failed_recently() {
            debug!(path = ?self.path, "not creating a template that failed recently");
            return Ok(None);
        }

        let started = Instant::now();
        self.create_template(guest, jail, timeout)
            .inspect_err(|_| self.mark_failed())?;
        info!(path = ?self.path, elapsed = ?started.elapsed(), "created a template");
        self.open().map(Some).context("open the new template")
    }

    /// Deletes the template, and makes the starts in the next hour boot without one. Waits up to a
    /// second for the store's lock, and only logs a failure.
    pub fn invalidate(&self) {
        match self.lock_store(Duration::from_secs(1)) {
            Ok(Some(_lock)) => self.mark_failed(),
            // `lock_store` has logged the reason.
            Ok(None) => {}
            Err(error) => {
                warn!(%error, path = ?self.path, "cannot lock a failed template to delete it")
            }
        }
    }

    /// Creates the store's directory if it is missing, and locks it until the returned file is
    /// dropped. Returns `None` if the lock is not free within `timeout`, as when its holder is
    /// suspended, or if the store is on a network file system.
    fn lock_store(&self, timeout: Duration) -> io::Result<Option<File>> {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&self.store_dir)?;
        let store_dir = File::open(&self.store_dir)?;
        let started = Instant::now();
        if NETWORK_FILE_SYSTEMS.contains(&rustix::fs::fstatfs(&store_dir)?.f_type) {
            debug!(path = ?self.store_dir, "not using templates on a network file system");
            return Ok(None);
        }
        loop {
            match store_dir.try_lock() {
                Ok(()) => return Ok(Some(store_dir)),
                Err(TryLockError::Error(error)) => return Err(error),
                Err(TryLockError::WouldBlock) if started.elapsed() > timeout => {
                    warn!(?timeout, path = ?self.store_dir, "cannot lock the templates in time");
                    return Ok(None);
                }
                Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(10)),
            }
        }
    }

    /// Replaces the template with a failure marker. The caller holds the lock.
    fn mark_failed(&self) {
        debug!(path = ?self.path, "marking a template as failed");
        let marker = self
            .recreate_dir()
            .and_then(|()| File::create(self.path.join(FAILED_FILE)));
        if let Err(error) = marker {
            // The only effect is that the next start tries again.
            warn!(%error, path = ?self.path, "cannot mark a template as failed");
        }
    }

    /// Returns whether there is a failure marker that has not expired.
    fn failed_recently(&self) -> bool {
        let failed = fs::metadata(self.path.join(FAILED_FILE)).and_then(|file| file.modified());
        failed.is_ok_and(|at| at.elapsed().is_ok_and(|age| age < FAILURE_LIFETIME))
    }

    /// Opens the template, or logs why it cannot be used.
    fn open_if_valid(&self) -> Option<Files> {
        match self.open() {
            Ok(files) => {
                debug!(path = ?self.path, "opened a template");
                Some(files)
            }
            Err(error) => {
                debug!(%error, path = ?self.path, "found no valid template");
                None
            }
        }
    }

    /// Opens the template and records its use. Fails if it is missing, incomplete or modified.
    fn open(&self) -> io::Result<Files> {
        let state = File::open(self.path.join(STATE_FILE))?;
        let memory = File::open(self.path.join(MEMORY_FILE))?;
        if fs::read_to_string(self.path.join(STAMPS_FILE))?
            != format_stamps(state.metadata()?, memory.metadata()?)
        {
            return Err(io::Error::other("the template's files were modified"));
        }
        // Eviction uses this time to find the least recently used templates.
        File::open(&self.path)?.set_modified(SystemTime::now())?;
        Ok(Files {
            state: Fd::new(state),
            memory: Fd::new(memory),
        })
    }

    /// Runs the process that creates the template, waits for it, and marks the template as
    /// complete. The caller holds the lock.
    fn create_template(
        &self,
        guest: &GuestConfig,
        jail: bool,
        timeout: Duration,
    ) -> Result<(), Error> {
        let process = self
            .prepare_files(guest, timeout)
            .context("create a template")?;
        match Monitor::start(vec![Role::KvmTemplate(process)], jail)?.wait() {
            Exit::Stopped => self.write_stamps().context("finish a template"),
            exit => Err(Error::from_child(exit.to_string(), None)),
        }
    }

    /// Replaces the template's directory with one of empty files, and evicts old templates. Returns
    /// the configuration of the process that will fill the files.
    fn prepare_files(&self, guest: &GuestConfig, timeout: Duration) -> io::Result<TemplateProcess> {
        self.recreate_dir()?;
        self.evict()?;
        let create = |name| File::create_new(self.path.join(name)).map(Fd::new);
        Ok(TemplateProcess {
            guest: duplicate(guest)?,
            has_fs: self.has_fs,
            ready_timeout: timeout,
            output: Files {
                state: create(STATE_FILE)?,
                memory: create(MEMORY_FILE)?,
            },
        })
    }

    /// Marks the template as complete. Fails if the process saved no state.
    fn write_stamps(&self) -> io::Result<()> {
        let state = fs::metadata(self.path.join(STATE_FILE))?;
        let memory = fs::metadata(self.path.join(MEMORY_FILE))?;
        if state.len() == 0 {
            return Err(io::Error::other("the guest stopped while it was booting"));
        }
        fs::write(self.path.join(STAMPS_FILE), format_stamps(state, memory))
    }

    /// Replaces the template's directory with an empty one. Running guests keep the old files,
    /// which are unlinked and not overwritten.
    fn recreate_dir(&self) -> io::Result<()> {
        remove_dir(&self.path)?;
        DirBuilder::new().mode(0o700).create(&self.path)
    }

    /// Removes the templates from earlier boots of the host, along with any other directory in the
    /// store. Of the rest, keeps the [`MAX_TEMPLATES`] that were used most recently.
    fn evict(&self) -> io::Result<()> {
        let mut current = Vec::new();
        for entry in fs::read_dir(&self.store_dir)? {
            let entry = entry?;
            let name = entry.file_name();
            if name.to_string_lossy().starts_with(&self.host_boot_id) {
                current.push((entry.metadata()?.modified()?, entry.path()));
            } else {
                debug!(
                    ?name,
                    "removing a template from an earlier boot of the host"
                );
                remove_dir(&entry.path())?;
            }
        }

        current.sort();
        for (_, path) in current.iter().rev().skip(MAX_TEMPLATES) {
            debug!(?path, "removing a least recently used template");
            remove_dir(path)?;
        }
        Ok(())
    }
}

/// Returns the contents of [`STAMPS_FILE`] for these two files.
fn format_stamps(state: Metadata, memory: Metadata) -> String {
    let stamp = |file: Metadata| {
        let inode = file.ino();
        let len = file.len();
        format!("{inode} {len} {}.{:09}\n", file.ctime(), file.ctime_nsec())
    };
    [state, memory].map(stamp).concat()
}

/// Removes a directory and its contents, if it exists.
fn remove_dir(path: &Path) -> io::Result<()> {
    match fs::remove_dir_all(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    fn template(store_dir: &Path, boot_file: &File, memory_mib: u64) -> Template {
        let guest = GuestConfig {
            kernel: Fd::new(boot_file.try_clone().unwrap()),
            kernel_patches_itself: false,
            initramfs: Fd::new(boot_file.try_clone().unwrap()),
            cpus: 1,
            memory_mib,
            socket_dir: "".into(),
        };
        Template::new(store_dir, &guest, true).unwrap()
    }

    fn create_fake(template: &Template) {
        template
            .recreate_dir()
            .and_then(|()| template.evict())
            .unwrap();
        for name in [STATE_FILE, MEMORY_FILE] {
            fs::write(template.path.join(name), "saved").unwrap();
        }
        assert!(template.open().is_err(), "the stamps are not written yet");
        template.write_stamps().unwrap();
    }

    /// A template is not used after a change to its own files, or to what it was made from.
    #[test]
    fn changes_invalidate_a_template() {
        let store_dir = tempfile::tempdir().unwrap();
        let kernel = tempfile::tempfile().unwrap();
        let made = template(store_dir.path(), &kernel, 256);
        for name in [STATE_FILE, MEMORY_FILE] {
            create_fake(&made);
            assert!(template(store_dir.path(), &kernel, 256).open().is_ok());
            assert!(template(store_dir.path(), &kernel, 512).open().is_err());
            // File times advance only with the kernel's tick.
            std::thread::sleep(Duration::from_millis(20));
            let file = File::options()
                .write(true)
                .open(made.path.join(name))
                .unwrap();
            let modified = file.metadata().unwrap().modified().unwrap();
            file.write_all_at(b"S", 0)
                .and_then(|()| file.set_modified(modified))
                .unwrap();
            assert!(made.open().is_err());
        }
        create_fake(&made);
        kernel.write_all_at(b"new", 0).unwrap();
        assert!(template(store_dir.path(), &kernel, 256).open().is_err());
    }

    /// The store keeps a limited number of templates, and none from an earlier boot of the host.
    #[test]
    fn eviction() {
        let store_dir = tempfile::tempdir().unwrap();
        let kernel = tempfile::tempfile().unwrap();
        let earlier = store_dir.path().join("earlier-0");
        fs::create_dir(&earlier).unwrap();
        (0..12).for_each(|size| create_fake(&template(store_dir.path(), &kernel, size)));
        assert_eq!(fs::read_dir(&store_dir).unwrap().count(), MAX_TEMPLATES);
        assert!(!earlier.exists() && template(store_dir.path(), &kernel, 11).open().is_ok());
    }
}
