//! Lists the files of a host's installation that go into a layer.
//!
//! A prefix such as `/usr` or `~/.local` holds other things too. So only what the layout names is
//! listed, and a symlink brings its target along only where the layout allows that.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use glob::{MatchOptions, Pattern};
use sha2::{Digest, Sha256};

use super::definition::Layout;
use super::paths::matches_in;
use crate::{Error, Result};

/// The names of files that hold credentials. They are left out of every layout.
const NEVER_COPIED: [&str; 12] = [
    ".env",
    ".git-credentials",
    ".netrc",
    ".npmrc",
    ".pypirc",
    "credentials",
    "credentials.toml",
    "gradle.properties",
    "npmrc",
    "pip.conf",
    "settings-security.xml",
    "settings.xml",
];

/// What a layer has at one path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Entry {
    Directory,
    /// A copy of the host's regular file at this real path.
    File(PathBuf),
    Symlink(PathBuf),
}

/// Entries by their absolute paths in the guest.
pub(crate) type Contents = BTreeMap<PathBuf, Entry>;

/// Returns the programs of an installation.
pub(crate) fn programs(prefix: &Path, layout: &Layout) -> Vec<PathBuf> {
    let globs = layout.programs.iter();
    globs.flat_map(|it| matches_in(prefix, it)).collect()
}

/// Returns the files and directories that the layout names.
fn roots(prefix: &Path, layout: &Layout) -> Vec<PathBuf> {
    let globs = layout.programs.iter().chain(&layout.files);
    globs.flat_map(|it| matches_in(prefix, it)).collect()
}

/// Returns a digest of the identities and change times of what the layout names. Installers replace
/// these files, or add to these directories. No directory is descended into.
pub(super) fn stamp(prefix: &Path, layout: &Layout) -> String {
    let mut digest = Sha256::new();
    for path in roots(prefix, layout) {
        // A file that has just gone changes the digest by its absence.
        if let Ok(file) = path.symlink_metadata() {
            let identity = (path, file.ino(), file.ctime(), file.ctime_nsec());
            digest.update(format!("{identity:?}"));
        }
    }
    format!("{:x}", digest.finalize())
}

/// Lists the installation in `prefix`, which is a real path.
pub(crate) fn list(prefix: &Path, layout: &Layout) -> Result<Contents> {
    // `Definition::check` has refused the patterns that are not valid.
    let compile = |globs: &[String]| globs.iter().flat_map(|it| Pattern::new(it)).collect();
    let mut walk = Walk {
        prefix,
        exclude: compile(&layout.exclude),
        links: compile(&layout.links),
        pending: Vec::new(),
        contents: Contents::new(),
    };
    for root in roots(prefix, layout) {
        walk.add_root(&root).map_err(Error::file("read", &root))?;
    }
    while let Some(path) = walk.pending.pop() {
        walk.add(&path).map_err(Error::file("read", &path))?;
    }
    Ok(walk.contents)
}

struct Walk<'a> {
    prefix: &'a Path,
    exclude: Vec<Pattern>,
    links: Vec<Pattern>,
    /// Paths whose parents are real.
    pending: Vec<PathBuf>,
    contents: Contents,
}

impl Walk<'_> {
    /// Queues a path that the layout names. It may lie behind a symlink to a directory.
    fn add_root(&mut self, root: &Path) -> io::Result<()> {
        let real = with_real_parent(root)?;
        if !real.starts_with(self.prefix) && !self.may_follow(&real) {
            return Ok(());
        }
        for parent in root.ancestors().skip(1) {
            if parent != self.prefix && parent.starts_with(self.prefix) && parent.is_symlink() {
                let link = Entry::Symlink(parent.read_link()?);
                self.contents.insert(with_real_parent(parent)?, link);
            }
        }
        self.pending.push(real);
        Ok(())
    }

    /// Lists `path`, and queues what is in it or behind it. Devices, pipes and sockets are left out.
    fn add(&mut self, path: &Path) -> io::Result<()> {
        let relative = path.strip_prefix(self.prefix).or(path.strip_prefix("/"));
        if self.contents.contains_key(path) || matches(&self.exclude, relative.unwrap_or(path)) {
            return Ok(());
        }
        let kind = path.symlink_metadata()?.file_type();
        let entry = if kind.is_dir() {
            for child in fs::read_dir(path)? {
                self.pending.push(child?.path());
            }
            Entry::Directory
        } else if NEVER_COPIED.iter().any(|name| path.ends_with(name)) {
            return Ok(());
        } else if kind.is_symlink() {
            let target = path.read_link()?;
            // A link may dangle, as for a package that is not installed.
            if let Ok(next) = with_real_parent(&path.with_file_name("").join(&target))
                && self.may_follow(&next)
                && next.symlink_metadata().is_ok()
            {
                self.pending.push(next);
            }
            Entry::Symlink(target)
        } else if kind.is_file() {
            Entry::File(path.into())
        } else {
            return Ok(());
        };
        self.contents.insert(path.into(), entry);
        Ok(())
    }

    /// Whether the layout's `links` cover `path`. `DIRECTORY/**` covers the directory too.
    fn may_follow(&self, path: &Path) -> bool {
        matches(&self.links, path) || matches(&self.links, &path.join(""))
    }
}

fn matches(patterns: &[Pattern], path: &Path) -> bool {
    let options = MatchOptions {
        require_literal_separator: true,
        ..MatchOptions::new()
    };
    (patterns.iter()).any(|it| it.matches_path_with(path, options))
}

/// Resolves every symlink in `path`, except in its last component.
fn with_real_parent(path: &Path) -> io::Result<PathBuf> {
    match (path.parent(), path.file_name()) {
        (Some(parent), Some(name)) => Ok(parent.canonicalize()?.join(name)),
        _ => path.canonicalize(),
    }
}
