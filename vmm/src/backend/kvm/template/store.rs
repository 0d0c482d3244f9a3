//! Where the supervisor keeps templates, and how it knows that one is still good.
//!
//! A template's name covers all that went into it, and this boot of the host. So none outlives a
//! crash, or a change of the host's kernel. Reading its memory through at each start would cost much
//! of what it saves, so damage is told by the files' stamps, which every write changes.

use std::fs::{self, DirBuilder, File, Metadata, TryLockError};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use super::{Files, TemplateProcess};
use crate::backend::{GuestConfig, Role};
use crate::descriptors::{Fd, duplicate};
use crate::error::{Context, Error};
use crate::exit::Exit;
use crate::process::monitor::Monitor;

const STATE: &str = "state.json";
const MEMORY: &str = "memory";
/// Written last, so it also says that the template is whole.
const STAMPS: &str = "stamps";
/// Stands where a template could not be made or used, so that not every start tries again.
const FAILED: &str = "failed";
const FAILURE_LIFETIME: Duration = Duration::from_hours(1);
const MOST_TEMPLATES: usize = 8;
/// NFS, SMB, CIFS, Ceph and Lustre. There a file that one host removes is lost to another's guests.
const SHARED_FILE_SYSTEMS: [rustix::fs::FsWord; 5] =
    [0x6969, 0xfe53_4d42, 0xff53_4d42, 0x00c3_6400, 0x0bd0_0bd0];

/// The place of one kind of guest's template, which may not be there.
#[derive(Clone, Debug)]
pub struct Template {
    shelf: PathBuf,
    host_boot: String,
    has_fs: bool,
    path: PathBuf,
}

impl Template {
    pub(in crate::backend) fn new(
        shelf: &Path,
        guest: &GuestConfig,
        has_fs: bool,
    ) -> io::Result<Self> {
        let host_boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
        let metadata = |fd: &Fd| File::from(fd.as_fd().try_clone_to_owned()?).metadata();
        let mut key = DefaultHasher::new();
        (guest.cpus, guest.memory_mib, has_fs).hash(&mut key);
        for file in [
            fs::metadata("/proc/self/exe")?,
            metadata(&guest.kernel)?,
            metadata(&guest.initramfs)?,
        ] {
            // Not the change time: each kept sandbox adds a link to its kernel.
            (file.dev(), file.ino(), file.len(), file.modified()?).hash(&mut key);
        }
        let host_boot = host_boot.trim().to_owned();
        Ok(Self {
            path: shelf.join(format!("{host_boot}-{:016x}", key.finish())),
            shelf: shelf.into(),
            host_boot,
            has_fs,
        })
    }

    /// Opens the template, which is made first if need be. `None` means that there is to be none now.
    pub(in crate::backend) fn obtain(
        &self,
        guest: &GuestConfig,
        jail: bool,
        patience: Duration,
    ) -> Result<Option<Files>, Error> {
        if let Ok(files) = self.open() {
            return Ok(Some(files));
        }
        let Some(_lock) = self.lock(patience).context("lock the templates")? else {
            return Ok(None);
        };
        if let Ok(files) = self.open() {
            return Ok(Some(files));
        }
        if self.has_just_failed() {
            return Ok(None);
        }
        self.make(guest, jail, patience)
            .inspect_err(|_| self.mark_failed())?;
        self.open().map(Some).context("open the new template")
    }

    /// Drops the template, and has the next starts do without one.
    pub fn give_up(&self) {
        if let Ok(Some(_lock)) = self.lock(Duration::from_secs(1)) {
            self.mark_failed();
        }
    }

    /// `None` if the holder has been stopped, or if other hosts can change the shelf too.
    fn lock(&self, patience: Duration) -> io::Result<Option<File>> {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&self.shelf)?;
        let (shelf, began) = (File::open(&self.shelf)?, Instant::now());
        if SHARED_FILE_SYSTEMS.contains(&rustix::fs::fstatfs(&shelf)?.f_type) {
            return Ok(None);
        }
        loop {
            match shelf.try_lock() {
                Ok(()) => return Ok(Some(shelf)),
                Err(TryLockError::Error(error)) => return Err(error),
                Err(TryLockError::WouldBlock) if began.elapsed() > patience => return Ok(None),
                Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(10)),
            }
        }
    }

    fn mark_failed(&self) {
        // If this fails too, the next start only tries again.
        let _ = self
            .empty()
            .and_then(|()| File::create(self.path.join(FAILED)));
    }

    fn has_just_failed(&self) -> bool {
        let failed = fs::metadata(self.path.join(FAILED)).and_then(|file| file.modified());
        failed.is_ok_and(|at| at.elapsed().is_ok_and(|age| age < FAILURE_LIFETIME))
    }

    fn open(&self) -> io::Result<Files> {
        let [state, memory] = [STATE, MEMORY].map(|name| File::open(self.path.join(name)));
        let (state, memory) = (state?, memory?);
        if fs::read_to_string(self.path.join(STAMPS))?
            != stamps(state.metadata()?, memory.metadata()?)
        {
            return Err(io::Error::other("it has been changed"));
        }
        // Eviction goes by this time.
        File::open(&self.path)?.set_modified(SystemTime::now())?;
        Ok(Files {
            state: Fd::new(state),
            memory: Fd::new(memory),
        })
    }

    fn make(&self, guest: &GuestConfig, jail: bool, patience: Duration) -> Result<(), Error> {
        let plan = self.plan(guest, patience).context("create a template")?;
        match Monitor::start(vec![Role::KvmTemplate(plan)], jail)?.wait() {
            Exit::Stopped => self.seal().context("finish a template"),
            exit => Err(Error::Start(exit.to_string())),
        }
    }

    fn plan(&self, guest: &GuestConfig, patience: Duration) -> io::Result<TemplateProcess> {
        self.empty()?;
        self.evict()?;
        let create = |name| File::create_new(self.path.join(name)).map(Fd::new);
        Ok(TemplateProcess {
            guest: duplicate(guest)?,
            has_fs: self.has_fs,
            patience,
            output: Files {
                state: create(STATE)?,
                memory: create(MEMORY)?,
            },
        })
    }

    fn seal(&self) -> io::Result<()> {
        let [state, memory] = [STATE, MEMORY].map(|name| fs::metadata(self.path.join(name)));
        match (state?, memory?) {
            (state, _) if state.len() == 0 => Err(io::Error::other("the guest ended as it booted")),
            (state, memory) => fs::write(self.path.join(STAMPS), stamps(state, memory)),
        }
    }

    /// Guests that run from the old files keep them, since they are unlinked and not rewritten.
    fn empty(&self) -> io::Result<()> {
        remove(&self.path)?;
        DirBuilder::new().mode(0o700).create(&self.path)
    }

    /// Removes those of earlier boots, and those that were used longest ago.
    fn evict(&self) -> io::Result<()> {
        let mut current = Vec::new();
        for entry in fs::read_dir(&self.shelf)? {
            let entry = entry?;
            match entry
                .file_name()
                .to_string_lossy()
                .starts_with(&self.host_boot)
            {
                true => current.push((entry.metadata()?.modified()?, entry.path())),
                false => remove(&entry.path())?,
            }
        }
        current.sort();
        let mut oldest = current.iter().rev().skip(MOST_TEMPLATES);
        oldest.try_for_each(|(_, path)| remove(path))
    }
}

fn stamps(state: Metadata, memory: Metadata) -> String {
    let stamp = |file: Metadata| {
        let (inode, len) = (file.ino(), file.len());
        format!("{inode} {len} {}.{:09}\n", file.ctime(), file.ctime_nsec())
    };
    [state, memory].map(stamp).concat()
}

fn remove(path: &Path) -> io::Result<()> {
    match fs::remove_dir_all(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    fn entry(shelf: &Path, boot_file: &File, memory_mib: u64) -> Template {
        let guest = GuestConfig {
            kernel: Fd::new(boot_file.try_clone().unwrap()),
            kernel_patches_itself: false,
            initramfs: Fd::new(boot_file.try_clone().unwrap()),
            cpus: 1,
            memory_mib,
            socket_dir: "".into(),
        };
        Template::new(shelf, &guest, true).unwrap()
    }

    fn fill(entry: &Template) {
        entry.empty().and_then(|()| entry.evict()).unwrap();
        for name in [STATE, MEMORY] {
            fs::write(entry.path.join(name), "saved").unwrap();
        }
        assert!(entry.open().is_err(), "it is not sealed yet");
        entry.seal().unwrap();
    }

    #[test]
    fn a_template_is_not_used_once_it_or_what_it_was_made_from_has_changed() {
        let (shelf, kernel) = (tempfile::tempdir().unwrap(), tempfile::tempfile().unwrap());
        let made = entry(shelf.path(), &kernel, 256);
        for name in [STATE, MEMORY] {
            fill(&made);
            assert!(entry(shelf.path(), &kernel, 256).open().is_ok());
            assert!(entry(shelf.path(), &kernel, 512).open().is_err());
            // File times move on with the kernel's tick.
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
        fill(&made);
        kernel.write_all_at(b"new", 0).unwrap();
        assert!(entry(shelf.path(), &kernel, 256).open().is_err());
    }

    #[test]
    fn the_shelf_keeps_a_few_and_none_of_an_earlier_boot() {
        let (shelf, kernel) = (tempfile::tempdir().unwrap(), tempfile::tempfile().unwrap());
        let earlier = shelf.path().join("earlier-0");
        fs::create_dir(&earlier).unwrap();
        (0..12).for_each(|size| fill(&entry(shelf.path(), &kernel, size)));
        assert_eq!(fs::read_dir(&shelf).unwrap().count(), MOST_TEMPLATES);
        assert!(!earlier.exists() && entry(shelf.path(), &kernel, 11).open().is_ok());
    }
}
