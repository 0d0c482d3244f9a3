//! `apply --branch`: commits the guest's uncommitted changes on top of the guest's `HEAD`.
//!
//! The changes are *held*: the guest's files are in a store, and not in the host's checkout. A
//! `HeldTree` is one shared directory with that store. Git runs in a temporary *scratch*
//! repository.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use belljar_policy::paths::Kind;
use ignore::gitignore::{Gitignore, GitignoreBuilder};
use tracing::warn;

use super::scan::{HeldTree, Record};
use super::{Held, Selection};
use crate::common::config::Role;
use crate::common::disk::{Version, copy_data, parent};
use crate::common::git::path_from_bytes;
use crate::error::Context;
use crate::supervisor::git::{self, ScratchRepo};
use crate::{Error, Result};

/// The size limit of one file in the new commit.
const MAX_COMMITTED_BYTES: u64 = 2 << 30;

/// The guest's `.gitignore` files, which are read on first use.
struct IgnoreRules<'a> {
    tree: &'a HeldTree,
    by_dir: HashMap<PathBuf, Gitignore>,
    /// The patterns in `info/exclude`.
    excluded: Gitignore,
}

/// Compiles the text of an ignore file. A missing file ignores nothing.
fn compile_ignore_file(text: Option<Vec<u8>>) -> Gitignore {
    let mut builder = GitignoreBuilder::new(".");
    let text = String::from_utf8_lossy(text.as_deref().unwrap_or_default());
    for line in text.trim_start_matches('\u{feff}').lines() {
        // Git also skips an invalid pattern.
        let _ = builder.add_line(None, line);
    }
    // The error is not logged, because it may quote the file.
    builder.build().unwrap_or_else(|_| {
        warn!("cannot compile a git ignore file, so its patterns are not used");
        Gitignore::empty()
    })
}

impl IgnoreRules<'_> {
    /// Returns whether git would ignore `file`, or one of its parent directories.
    fn is_ignored(&mut self, file: &Path) -> bool {
        let mut named = file.ancestors().filter(|path| path.file_name().is_some());
        named.any(|path| self.matches(path, path != file))
    }

    /// Returns whether `path` itself is ignored. The nearest ignore file with a matching pattern
    /// decides.
    fn matches(&mut self, path: &Path, is_dir: bool) -> bool {
        for dir in parent(path).ancestors() {
            let read = || compile_ignore_file(self.tree.read_guest_file(&dir.join(".gitignore")));
            let patterns = self.by_dir.entry(dir.into()).or_insert_with(read);
            let found = patterns.matched(path.strip_prefix(dir).unwrap_or(path), is_dir);
            if !found.is_none() {
                return found.is_ignore();
            }
        }
        self.excluded.matched(path, is_dir).is_ignore()
    }
}

impl HeldTree {
    /// Returns whether `path` belongs to the workspace's own repository, and not to a nested one or
    /// to a git directory.
    fn is_committable(&self, path: &Path) -> bool {
        let mut dirs = parent(path)
            .ancestors()
            .filter(|dir| dir.file_name().is_some());
        !self.view.rules.scope(path, Kind::File).in_git_dir()
            && !dirs.any(|dir| matches!(self.view.find(&dir.join(".git")), Ok(Some(_))))
    }

    /// Writes the blob content of a held file or symlink to the file `to`. Fails for a file larger
    /// than [`MAX_COMMITTED_BYTES`].
    fn export_blob(&self, path: &Path, kind: Kind, to: &Path) -> io::Result<()> {
        let held = &self.store()?.tree;
        let mut copy = File::create(to)?;
        if kind == Kind::Symlink {
            return copy.write_all(held.read_link(path)?.as_os_str().as_bytes());
        }
        let source = self.open_held(path)?;
        if source.metadata()?.len() > MAX_COMMITTED_BYTES {
            return Err(io::Error::other(
                "it is over 2 GiB. Discard it, or apply it without making a branch",
            ));
        }
        copy_data(&source, &copy)
    }
}

impl Held {
    /// Returns the role of the tree that contains the workspace's git directory, and the
    /// directory's path in that tree. Fails if the workspace is not the root of a repository.
    pub(super) fn workspace_repository(&self) -> Result<(Role, PathBuf)> {
        let view = &self.tree(Role::Workspace)?.view;
        if self.tree(Role::Git).is_ok() {
            return Ok((Role::Git, PathBuf::new()));
        }
        let path = view.config.path.clone();
        let dir = git::workspace_git_dir(&view.host, &path).ok_or(Error::NoRepository { path })?;
        Ok((Role::Workspace, dir))
    }

    /// Commits the selected changes on top of the guest's `HEAD`, and returns the commit's id. The
    /// commit exists only in `scratch`, and no ref names it yet. Skips ignored files that are not
    /// tracked, and files in nested repositories. Returns the id of `HEAD` if there is nothing to
    /// commit. `name` is the sandbox's name, for the commit message.
    pub(super) fn commit_changes(
        &self,
        scratch: &ScratchRepo,
        repository: &HeldTree,
        git_dir: &Path,
        selection: &Selection,
        name: &str,
    ) -> Result<String> {
        let git_path = repository.absolute(git_dir);
        let mut refs = repository
            .guest_refs(git_dir)
            .context("read the refs in", &git_path)?;
        // Without a readable `HEAD`, the new commit has no parent.
        let head = repository
            .read_guest_file(&repository.head_file(git_dir))
            .unwrap_or_default();
        let head = match head.strip_prefix(b"ref: ") {
            Some(branch) => refs.remove(&*String::from_utf8_lossy(branch.trim_ascii())),
            None => git::object_id(&head),
        };

        scratch.run(&["read-tree", head.as_deref().unwrap_or("--empty")], &[])?;
        let before = scratch.run_for_line(&["write-tree"])?;
        let tracked = scratch.run(&["ls-files", "-z"], &[])?;
        let tracked: HashSet<_> = tracked
            .split(|&byte| byte == 0)
            .map(path_from_bytes)
            .collect();

        let tree = self.tree(Role::Workspace)?;
        let mut ignores = IgnoreRules {
            tree,
            by_dir: HashMap::new(),
            excluded: compile_ignore_file(
                repository.read_guest_file(&git_dir.join("info/exclude")),
            ),
        };
        let mut written = Vec::new();
        let mut removed = Vec::new();
        // Include files that match the host's, because they may still differ from the guest's
        // commits.
        for Record { path, held, .. } in tree.selected_records(selection) {
            if !tree.is_committable(path) {
                continue;
            }
            let is_tracked = tracked.contains(path.as_path());
            match held.as_ref().filter(|held| !held.is_dir()) {
                Some(held) if is_tracked || !ignores.is_ignored(path) => written.push((path, held)),
                // Remove only what was deleted. A tracked path that is a directory is a submodule.
                None if is_tracked && held.is_none() => removed.push(path),
                _ => {}
            }
        }
        update_index(scratch, tree, &written, &removed, before.len())?;

        let after = scratch.run_for_line(&["write-tree"])?;
        let message = format!("Add the uncommitted work of {name}");
        match &head {
            Some(head) if after == before => Ok(head.clone()),
            Some(head) => {
                scratch.run_for_line(&["commit-tree", "-m", &message, "-p", head, &after])
            }
            None => scratch.run_for_line(&["commit-tree", "-m", &message, &after]),
        }
    }
}

/// Stores the `written` files as blobs, and updates the scratch repository's index with those and
/// with the removals. `id_length` is the length of an object id in hexadecimal.
fn update_index(
    scratch: &ScratchRepo,
    tree: &HeldTree,
    written: &[(&PathBuf, &Version)],
    removed: &[&PathBuf],
    id_length: usize,
) -> Result<()> {
    let mut copies = String::new();
    for (number, (path, held)) in written.iter().enumerate() {
        let copy = format!("file{number}");
        let exported = tree.export_blob(path, held.kind(), &scratch.dir().join(&copy));
        exported.context("read the held", path)?;
        copies.extend([&copy, "\n"]);
    }
    let hash = ["hash-object", "-w", "--no-filters", "--stdin-paths"];
    let ids = scratch.run(&hash, copies.as_bytes())?;
    let ids = String::from_utf8_lossy(&ids);

    // In `--index-info`, mode 0 removes a path. The other modes are git's for a symlink, an
    // executable file and a plain file.
    let no_id = "0".repeat(id_length);
    let removals = removed.iter().map(|path| ("0", no_id.as_str(), path));
    let additions = written.iter().zip(ids.lines()).map(|((path, held), id)| {
        let mode = match held.kind() {
            Kind::Symlink => "120000",
            _ if held.mode & 0o100 != 0 => "100755",
            _ => "100644",
        };
        (mode, id, path)
    });
    let mut entries = Vec::new();
    for (mode, id, path) in removals.chain(additions) {
        entries.extend(format!("{mode} {id}\t").bytes());
        entries.extend(path.as_os_str().as_bytes());
        entries.push(0);
    }
    scratch
        .run(&["update-index", "-z", "--index-info"], &entries)
        .map(drop)
}
