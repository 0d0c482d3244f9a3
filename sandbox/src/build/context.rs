//! A build's context: a host directory, without the files that `.dockerignore` or the policy
//! excludes. Masked files have their placeholders, as in a workspace.
//!
//! A guest may have written the directory, so every path is opened beneath it and no symlink is
//! followed.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use belljar_images::{FileInfo, FileKind, Files};
use belljar_policy::paths::{Disposition, PathRules};
use belljar_policy::{Document, Policy};
use belljar_share::{MaskedFiles, Seen};
use belljar_supervisor::real_path;
use rustix::fs::{Dir, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use super::Error as BuildError;
use super::ignore::Ignore;
use crate::{Dirs, Error, Result, config};

/// The files that `COPY` can read.
pub(super) struct BuildContext {
    root: File,
    path: PathBuf,
    ignore: Ignore,
    /// The directory and the file rules of each project that contains the context.
    projects: Vec<(PathBuf, PathRules)>,
    pub masks: MaskedFiles,
}

impl BuildContext {
    /// Opens the directory `given` as a context. Fails if a symlink in the workspace leads it out
    /// of the workspace.
    ///
    /// Also loads the policy of each project inside the workspace that contains `given`, so that
    /// the files which those projects hide are left out too.
    pub fn open(
        given: &Path,
        ignore: Ignore,
        dirs: &Dirs,
        workspace: &Path,
        policy: &Policy,
    ) -> Result<Self> {
        let path = given.canonicalize().map_err(Error::file("open", given))?;
        let workspace = real_path(workspace);
        let absolute = std::path::absolute(given).map_err(Error::file("open", given))?;
        let is_link_in_workspace = |step: &Path| {
            step.is_symlink()
                && step
                    .parent()
                    .is_some_and(|dir| real_path(dir).starts_with(&workspace))
        };
        if !path.starts_with(&workspace) && absolute.ancestors().any(is_link_in_workspace) {
            return Err(BuildError::ContextLinksOut {
                given: given.into(),
                real: path,
            }
            .into());
        }

        let rules = |policy: &Policy| PathRules::new(&policy.files, false).map_err(Error::other);
        let mut projects = vec![(workspace.clone(), rules(policy)?)];
        let top = if path.starts_with(&workspace) {
            &workspace
        } else {
            &path
        };
        let mut file_rules = policy.files.clone();
        let inner = path
            .ancestors()
            .take_while(|dir| *dir != workspace && dir.starts_with(&workspace));
        for dir in inner.filter(|dir| dir.join(config::PROJECT_FILE).exists()) {
            let (policy, _) = config::load(dirs, dir, &[], Document::default())?;
            projects.push((dir.into(), rules(&policy)?));
            // An inner project can add masks. They are relative to that project.
            let masks = policy
                .files
                .into_iter()
                .filter(|it| it.disposition == Disposition::Mask);
            let prefix = dir.strip_prefix(top).unwrap_or(dir);
            file_rules.extend(masks.map(|rule| rule.beneath(prefix)));
        }
        let masks = MaskedFiles::of_directory(top, &file_rules, &dirs.local_root_path())?;

        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let root = rustix::fs::open(&path, flags, Mode::empty());
        Ok(Self {
            root: root.map_err(Error::file("open", given))?.into(),
            path,
            ignore,
            projects,
            masks,
        })
    }

    /// Opens `path` relative to the context, without following any symlink.
    fn open_beneath(&self, path: &Path, flags: OFlags) -> rustix::io::Result<File> {
        let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        let path = Path::new(".").join(path);
        rustix::fs::openat2(&self.root, path, flags, Mode::empty(), resolve).map(File::from)
    }

    /// Opens a regular file for reading. It may have become a named pipe since it was listed, so the
    /// open must not block.
    fn open_file(&self, path: &Path) -> io::Result<File> {
        Ok(self.open_beneath(path, OFlags::RDONLY | OFlags::NONBLOCK)?)
    }

    fn seen(&self, path: &Path) -> io::Result<Seen> {
        self.masks
            .seen(&self.path.join(path), || self.open_file(path))
    }

    /// Whether a project's policy hides `path`. A hidden file must not reach a guest through an
    /// image.
    fn is_hidden(&self, path: &Path, is_dir: bool) -> bool {
        let absolute = self.path.join(path);
        self.projects.iter().any(|(project, rules)| {
            let inside = absolute.strip_prefix(project);
            inside.is_ok_and(|path| rules.decide(path, is_dir).disposition == Disposition::Hide)
        })
    }

    /// Whether `.dockerignore` excludes `path`. An excluded directory is kept if a `!` pattern
    /// matches something in it.
    fn is_ignored(&self, path: &Path, is_dir: bool) -> io::Result<bool> {
        if !self.ignore.excludes(path) {
            return Ok(false);
        }
        if !is_dir {
            return Ok(true);
        }

        let mut directories = vec![path.to_owned()];
        while let Some(directory) = directories.pop() {
            if !self.ignore.may_have_exception_in(&directory) {
                continue;
            }
            for name in self.list(&directory)? {
                let child = directory.join(name);
                if !self.ignore.excludes(&child) {
                    return Ok(false);
                }
                if self
                    .open_beneath(&child, OFlags::PATH | OFlags::DIRECTORY)
                    .is_ok()
                {
                    directories.push(child);
                }
            }
        }
        Ok(true)
    }
}

impl Files for BuildContext {
    /// Returns `None` for a path that is missing, hidden or ignored, and for a special file such as
    /// a socket.
    fn info(&self, path: &Path) -> io::Result<Option<FileInfo>> {
        let file = match self.open_beneath(path, OFlags::PATH) {
            Err(Errno::NOENT | Errno::NOTDIR) => return Ok(None),
            file => file?,
        };
        let metadata = file.metadata()?;
        let kind = if metadata.is_dir() {
            FileKind::Directory
        } else if metadata.is_file() {
            FileKind::File(metadata.len())
        } else if metadata.is_symlink() {
            let target = rustix::fs::readlinkat(&file, "", Vec::new())?;
            FileKind::Symlink(OsString::from_vec(target.into_bytes()).into())
        } else {
            return Ok(None);
        };
        if self.is_hidden(path, metadata.is_dir()) || self.is_ignored(path, metadata.is_dir())? {
            return Ok(None);
        }
        if metadata.is_file() && self.seen(path)? == Seen::Hidden {
            return Ok(None);
        }
        Ok(Some(FileInfo::new(
            kind,
            metadata.mode() & 0o7777,
            metadata.mtime(),
        )))
    }

    /// Returns the sorted names in a directory, including those that `info` leaves out.
    fn list(&self, path: &Path) -> io::Result<Vec<OsString>> {
        let entries = Dir::new(self.open_beneath(path, OFlags::RDONLY | OFlags::DIRECTORY)?)?;
        let mut names = entries
            .map(|entry| Ok(OsString::from_vec(entry?.file_name().to_bytes().into())))
            .collect::<io::Result<Vec<_>>>()?;
        names.retain(|name| name != "." && name != "..");
        names.sort();
        Ok(names)
    }

    fn open(&self, path: &Path) -> io::Result<Box<dyn Read + '_>> {
        match self.seen(path)? {
            Seen::Whole => Ok(Box::new(self.open_file(path)?)),
            Seen::Masked(content) => Ok(Box::new(io::Cursor::new(content))),
            Seen::Hidden => Err(Errno::NOENT.into()),
        }
    }
}
