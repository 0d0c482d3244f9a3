//! Looks for masked names. The guard does not depend on this: the file server masks by name, at any
//! depth. The search is for the start's notice, and for the keys that the user binds to a host.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use belljar_policy::paths::{Disposition, Followed, Kind, PathRules};
use rustix::fs::{Dir, FileType, OFlags};

use crate::common::disk::{RootDir, kind_of};
use crate::common::git::ReferenceFollower;

/// These are tried by name, since a large directory is not read to its end.
const USUAL_PATHS: [&str; 9] = [
    ".env",
    ".env.local",
    ".env.development",
    ".env.production",
    ".envrc",
    ".netrc",
    ".npmrc",
    ".pypirc",
    ".git/config",
];

/// How much of a directory tree a search reads.
#[derive(Clone, Copy)]
pub(super) struct Limits {
    depth: usize,
    entries_per_dir: usize,
    entries: usize,
}

impl Limits {
    /// For the search that every start waits for.
    const TOP: Self = Self {
        depth: 0,
        entries_per_dir: 200,
        entries: 200,
    };
    /// For the search that runs while the guest boots.
    pub(super) const NEAR: Self = Self {
        depth: 4,
        entries_per_dir: 200,
        entries: 2000,
    };
    /// For a key that the user has named, and that is not near the top.
    pub(super) const ALL: Self = Self {
        depth: 32,
        entries_per_dir: usize::MAX,
        entries: usize::MAX,
    };
}

/// Returns the masked files and symlinks beneath `root`, nearest first. Skips what cannot be read,
/// git directories, and hidden and local directories.
pub(super) fn masked_paths(
    root: &RootDir,
    rules: &PathRules,
    limits: Limits,
) -> Vec<(PathBuf, Kind)> {
    let is_visible = |scope| rules.decision(scope).disposition != Disposition::Hide;
    let mut found = Vec::new();
    for path in USUAL_PATHS.map(Path::new) {
        if let Ok(Some(meta)) = root.stat(path) {
            let scope = rules.scope(path, kind_of(&meta));
            if scope.mask().is_some() && is_visible(scope) {
                found.push((path.to_owned(), kind_of(&meta)));
            }
        }
    }

    let mut remaining = limits.entries;
    let mut pending =
        VecDeque::from([(PathBuf::new(), rules.scope(Path::new(""), Kind::Directory))]);
    while let Some((dir, dir_scope)) = pending.pop_front().filter(|_| remaining > 0) {
        let opened = root.open(&dir, OFlags::RDONLY | OFlags::DIRECTORY).ok();
        let entries = opened
            .and_then(|dir| Dir::new(dir).ok())
            .into_iter()
            .flatten();
        let first_new = found.len();
        for entry in entries.map_while(Result::ok).take(limits.entries_per_dir) {
            remaining = remaining.saturating_sub(1);
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            let path = dir.join(name);
            if name == "." || name == ".." || USUAL_PATHS.map(Path::new).contains(&&*path) {
                continue;
            }
            let kind = match entry.file_type() {
                FileType::Directory => Kind::Directory,
                FileType::Symlink => Kind::Symlink,
                FileType::Unknown => match root.stat(&path) {
                    Ok(Some(meta)) => kind_of(&meta),
                    _ => continue,
                },
                _ => Kind::File,
            };
            let scope = rules.step(dir_scope, &path, kind);
            if scope.mask().is_some() && is_visible(scope) {
                found.push((path, kind));
            } else if kind == Kind::Directory
                && is_visible(scope)
                && !scope.in_git_dir()
                && rules.decision(scope).disposition != Disposition::Local
                && path.iter().count() <= limits.depth
            {
                pending.push_back((path, scope));
            }
        }
        if let Some(new) = found.get_mut(first_new..) {
            new.sort_by(|a, b| a.0.cmp(&b.0));
        }
    }
    found
}

/// Returns the real paths of the files that the masked symlinks at the top of `dir` lead to, and of
/// the links on the way. They must be masked from the start, since the guest can open them by their own names.
pub(crate) fn linked_files(dir: &Path, rules: &PathRules) -> Vec<(PathBuf, Followed)> {
    // A directory that cannot be opened stops the start later.
    let Ok(root) = RootDir::new(dir) else {
        return Vec::new();
    };
    let git = Default::default();
    let follower = ReferenceFollower::new(&root, dir, &git);
    let mut linked = Vec::new();
    for (path, kind) in masked_paths(&root, rules, Limits::TOP) {
        if let Some(format) = rules
            .scope(&path, kind)
            .mask()
            .filter(|_| kind == Kind::Symlink)
        {
            let inside = follower.links_and_target(&path).into_iter();
            // The target may be in a volume.
            let paths = inside
                .map(|it| dir.join(it))
                .chain(dir.join(path).canonicalize());
            linked.extend(paths.map(|path| (path, Followed::Masked(format))));
        }
    }
    linked
}
