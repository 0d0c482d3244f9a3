//! Lists and reads a project's files, without leaving its directory.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, VecDeque};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use ignore::gitignore::{Gitignore, GitignoreBuilder};
use rustix::fs::{FileType, Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;
use serde_json::Value;
use tracing::debug;

use crate::tools::{self, Unreadable, Wanted};
use crate::{Dirs, Result, files, printable};

const MAX_FILE_BYTES: u64 = 4 << 20;
const MAX_LOCK_FILE_BYTES: u64 = 64 << 20;
/// The limit on all files together. Symlinks can make one large file stand for thousands.
const MAX_TOTAL_BYTES: u64 = 512 << 20;
/// This is deep enough for `packages/@scope/name`.
const MAX_DEPTH: usize = 3;
const MAX_DIRECTORIES: usize = 5000;
/// The most files that are named as unreadable.
const MAX_REPORTS: usize = 20;

/// The directories whose manifests are not the project's own, or are not needed to test it.
const SKIPPED: &str = "__fixtures__ __tests__ bench benches benchmark benchmarks build ci contrib \
    demo demos deps dist doc docs env example examples extern external fixtures fuzz node_modules \
    out sample samples scripts site-packages subprojects target template templates test testdata \
    tests third-party third_party thirdparty tools vendor venv";

/// A project's directory.
pub(super) struct Tree {
    root: OwnedFd,
    unreadable: RefCell<Vec<Unreadable>>,
    /// How many more bytes may be read.
    pub budget: Cell<u64>,
}

/// The project's directory, or one beneath it.
pub(super) struct Directory<'a> {
    tree: &'a Tree,
    /// The path from the project's directory, which is empty for that directory itself.
    pub path: PathBuf,
    pub names: BTreeSet<String>,
    subdirectories: BTreeSet<String>,
}

impl Tree {
    pub fn open(path: &Path) -> io::Result<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        Ok(Self {
            root: rustix::fs::open(path, flags, Mode::empty())?,
            unreadable: RefCell::default(),
            budget: Cell::new(MAX_TOTAL_BYTES),
        })
    }

    /// Returns the directories that may hold a part of the project, each after its parent. Fails if
    /// the project's own directory cannot be listed.
    pub fn directories(&self) -> io::Result<Vec<Directory<'_>>> {
        let top = self.list(PathBuf::new(), usize::MAX)?;
        let ignored = top.gitignore();
        let mut found = Vec::new();
        let mut queue = VecDeque::from([top]);
        while let Some(directory) = queue.pop_front() {
            for name in directory.subdirectories() {
                let path = directory.path.join(name);
                if path.iter().count() > MAX_DEPTH
                    || found.len() + queue.len() >= MAX_DIRECTORIES
                    || ignored.matched(&path, true).is_ignore()
                {
                    continue;
                }
                match self.list(path, usize::MAX) {
                    // A submodule or a virtual environment is somebody else's code.
                    Ok(child) if child.has(".git") || child.has("pyvenv.cfg") => {}
                    Ok(child) => queue.push_back(child),
                    Err(error) => debug!(%error, "skipping a directory that cannot be listed"),
                }
            }
            found.push(directory);
        }
        Ok(found)
    }

    /// Returns the files that could not be read or understood so far.
    pub fn unreadable(&self) -> Vec<Unreadable> {
        self.unreadable.borrow().clone()
    }

    /// Notes that `file` is ignored. `cause` must quote nothing of the file.
    pub fn report(&self, file: PathBuf, cause: String) {
        let mut unreadable = self.unreadable.borrow_mut();
        if unreadable.len() < MAX_REPORTS && unreadable.iter().all(|other| other.file != file) {
            unreadable.push(Unreadable { file, cause });
        }
    }

    /// Reads `file`, within the limit for its `name` and the budget.
    fn read(&self, file: File, name: &str) -> io::Result<Vec<u8>> {
        let is_lock_file = name.contains("lock") || name.contains("shrinkwrap");
        let limit = if is_lock_file {
            MAX_LOCK_FILE_BYTES
        } else {
            MAX_FILE_BYTES
        };
        let cost = file.metadata()?.len().min(limit);
        let Some(rest) = self.budget.get().checked_sub(cost) else {
            return Err(io::Error::other("the project's files are too large in all"));
        };
        self.budget.set(rest);
        files::read_with_limit(file, limit)
    }

    fn open_beneath(&self, path: &Path, flags: OFlags) -> rustix::io::Result<OwnedFd> {
        let flags = flags | OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let path = Path::new(".").join(path);
        openat2(
            &self.root,
            path,
            flags,
            Mode::empty(),
            ResolveFlags::BENEATH,
        )
    }

    /// Lists up to `max_entries` of the directory at `path`.
    pub fn list(&self, path: PathBuf, max_entries: usize) -> io::Result<Directory<'_>> {
        let opened = self.open_beneath(&path, OFlags::DIRECTORY | OFlags::NOFOLLOW)?;
        let mut names = BTreeSet::new();
        let mut subdirectories = BTreeSet::new();
        for entry in rustix::fs::Dir::new(opened)?.take(max_entries) {
            let entry = entry?;
            let Ok(name) = entry.file_name().to_str() else {
                continue;
            };
            // Some file systems give no type. Listing anything but a directory then fails.
            if matches!(entry.file_type(), FileType::Directory | FileType::Unknown) {
                subdirectories.insert(name.to_owned());
            }
            names.insert(name.to_owned());
        }
        Ok(Directory {
            tree: self,
            path,
            names,
            subdirectories,
        })
    }
}

/// Whether a directory is left out by its name. Names are printed in commands, so one that would
/// need an escape, or would look like a flag, is left out too.
fn is_skipped(name: &str) -> bool {
    name.starts_with(['.', '-'])
        || printable(name) != name
        || SKIPPED.split(' ').any(|it| name.eq_ignore_ascii_case(it))
}

impl Directory<'_> {
    /// Whether the directory has an entry with this name.
    pub fn has(&self, name: &str) -> bool {
        self.names.contains(name)
    }

    /// Returns the names of the subdirectories that may hold a part of the project.
    pub fn subdirectories(&self) -> impl Iterator<Item = &String> {
        self.subdirectories.iter().filter(|name| !is_skipped(name))
    }

    /// Whether there is a file at `path`, which may be in a subdirectory.
    pub fn has_file(&self, path: &str) -> bool {
        let opened = self
            .tree
            .open_beneath(&self.path.join(path), OFlags::empty());
        opened.is_ok_and(|file| files::require_regular(file.into()).is_ok())
    }

    /// Returns the first of `names` that the directory has.
    pub fn first<'n>(&self, names: &[&'n str]) -> Option<&'n str> {
        names.iter().copied().find(|name| self.has(name))
    }

    /// Returns the path of `name` from the project's directory, as text for the user.
    pub fn display(&self, name: &str) -> String {
        printable(self.path.join(name))
    }

    /// Returns the text of the file at `name`, with LF line ends. It is empty if the file is
    /// missing or cannot be read.
    pub fn text(&self, name: &str) -> String {
        let path = self.path.join(name);
        let opened = match self.tree.open_beneath(&path, OFlags::empty()) {
            Ok(opened) => files::require_regular(File::from(opened)),
            Err(Errno::NOENT | Errno::NOTDIR) => return String::new(),
            Err(Errno::XDEV) => Err(io::Error::other(
                "it is a symlink that leads out of the project",
            )),
            Err(error) => Err(error.into()),
        };
        let cause = match opened.and_then(|file| self.tree.read(file, name)) {
            Ok(bytes) => {
                let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
                if !text.contains('\0') {
                    return text.replace("\r\n", "\n").replace('\r', "\n");
                }
                "it is not text. Save it as UTF-8".into()
            }
            Err(error) => error.to_string(),
        };
        self.tree.report(path, cause);
        String::new()
    }

    /// Returns the content of a JSON or TOML file, or null if it is missing or malformed.
    pub fn document(&self, name: &str) -> Value {
        let text = self.text(name);
        if text.is_empty() {
            return Value::Null;
        }
        tools::parse_document(Path::new(name), &text).unwrap_or_else(|cause| {
            self.tree.report(self.path.join(name), cause);
            Value::Null
        })
    }

    /// Returns the tools that the files in this directory ask for.
    pub fn wanted_tools(&self, dirs: &Dirs) -> Result<Vec<Wanted>> {
        // A running guest could replace the directory's own path with a symlink.
        let Ok(opened) = self.tree.open_beneath(&self.path, OFlags::DIRECTORY) else {
            return Ok(Vec::new());
        };
        let path = format!("/proc/self/fd/{}", opened.as_raw_fd());
        let found = tools::wanted(dirs, Path::new(&path))?;
        for Unreadable { file, cause } in found.unreadable {
            self.tree.report(self.path.join(file), cause);
        }
        Ok(found.wanted)
    }

    /// Returns the patterns of this directory's `.gitignore`. Git skips a malformed one too.
    fn gitignore(&self) -> Gitignore {
        let mut builder = GitignoreBuilder::new("");
        for line in self.text(".gitignore").lines() {
            if builder.add_line(None, line).is_err() {
                debug!("skipping a malformed line of .gitignore");
            }
        }
        builder.build().unwrap_or_else(|_| Gitignore::empty())
    }
}
