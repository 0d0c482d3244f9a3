//! Tells what a run's changes mean for git: which deleted files it cannot bring back, and which
//! repositories are damaged.
//!
//! Git runs only in a scratch repository, so nothing that a guest has configured is run.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use tracing::debug;

use super::changes::{Landed, is_git_internal};
use super::reader::{Base, Reader};
use crate::common::config::Role;
use crate::common::disk::{MAX_TEXT_BYTES, TreePath, parent};
use crate::common::git::{parse_index, path_from_bytes, pointer_target};
use crate::common::view::Layer;
use crate::supervisor::git::index::blob_id;
use crate::supervisor::git::{ScratchRepo, loose_refs, object_id, packed_refs};
use crate::{Error, Result};

/// The limit on the repositories that git is asked about. Files in further ones count as lost.
const MAX_REPOSITORIES: usize = 32;
/// The limit on an index, a `packed-refs` or a list of files that is read.
pub(super) const MAX_GIT_FILE_BYTES: u64 = 256 << 20;
/// The limit on the deleted files that are hashed, together. Further ones count as lost.
const MAX_HASHED_BYTES: u64 = 1 << 30;
/// Stands for the present where a checkpoint is wanted.
pub(super) const NOW: u32 = u32::MAX;

/// The directory that has a checkout's `HEAD` and index, and the one that has its objects and refs.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct GitDirs {
    pub(super) own: TreePath,
    pub(super) common: TreePath,
}

/// Looks at the repositories as they were at one checkpoint.
pub(super) struct Repositories<'a> {
    pub(super) reader: &'a Reader<'a>,
    pub(super) start: u32,
}

impl Repositories<'_> {
    pub(super) fn read(
        &self,
        dir: &TreePath,
        name: &str,
        checkpoint: u32,
        limit: u64,
    ) -> Option<Vec<u8>> {
        self.reader
            .read_at(&dir.join(Path::new(name)), checkpoint, limit)
    }

    /// Returns the place of `target`, which is relative to `dir`, if a recorded tree has it.
    fn resolve(&self, dir: &TreePath, target: &Path) -> Option<TreePath> {
        let manifest = &self.reader.journal.manifest;
        let mut absolute = PathBuf::new();
        for component in manifest.absolute(dir)?.join(target).components() {
            match component {
                Component::ParentDir => drop(absolute.pop()),
                other => absolute.push(other),
            }
        }
        let mut trees = (0..)
            .zip(&manifest.trees)
            .filter(|(_, it)| it.layer == Layer::Host && !it.is_single_file());
        trees.find_map(|(id, tree)| {
            Some(TreePath::new(id, absolute.strip_prefix(&tree.shared).ok()?))
        })
    }

    /// Returns the git directories of the checkout at `dir`, if it was one at the start.
    pub(super) fn of_checkout(&self, dir: &TreePath) -> Option<GitDirs> {
        let own = match self.read(dir, ".git", self.start, MAX_TEXT_BYTES) {
            Some(text) => self.resolve(dir, pointer_target(&text)?)?,
            None => dir.join(Path::new(".git")),
        };
        self.read(&own, "HEAD", self.start, MAX_TEXT_BYTES)?;
        let common = match self.read(&own, "commondir", self.start, MAX_TEXT_BYTES) {
            Some(text) => self.resolve(&own, path_from_bytes(text.trim_ascii_end()))?,
            None => own.clone(),
        };
        Some(GitDirs { own, common })
    }

    /// Returns the commit that was checked out at `checkpoint`.
    pub(super) fn head(&self, dirs: &GitDirs, checkpoint: u32) -> Option<String> {
        let head = self.read(&dirs.own, "HEAD", checkpoint, MAX_TEXT_BYTES)?;
        let Some(branch) = head.strip_prefix(b"ref: ") else {
            return object_id(&head);
        };
        self.commit_of(dirs, str::from_utf8(branch.trim_ascii()).ok()?, checkpoint)
    }

    /// Returns the commit that the ref `branch` had at `checkpoint`.
    fn commit_of(&self, dirs: &GitDirs, branch: &str, checkpoint: u32) -> Option<String> {
        if let Some(loose) = self.read(&dirs.common, branch, checkpoint, MAX_TEXT_BYTES) {
            return object_id(&loose);
        }
        let packed = self.read(&dirs.common, "packed-refs", checkpoint, MAX_GIT_FILE_BYTES)?;
        let mut lines = packed.split(|&byte| byte == b'\n');
        lines.find_map(|line| object_id(line.strip_suffix(branch.as_bytes())?.strip_suffix(b" ")?))
    }

    /// Returns a scratch repository that reads the objects in `git_dir`.
    pub(super) fn scratch(&self, git_dir: &TreePath) -> Result<ScratchRepo> {
        let journal = self.reader.journal;
        let (tree, root) = self.reader.tree(git_dir.tree).map_err(Error::NoGit)?;
        let name = format!(".git-{}", std::process::id());
        ScratchRepo::new(
            journal.path().join(name),
            root,
            &tree.shared,
            None,
            &git_dir.path,
        )
    }

    /// Returns the ids of the files that are committed and still readable, by path: those of the
    /// commits that were checked out at the start and that is checked out now, and the latest stash.
    fn committed(&self, dirs: &GitDirs) -> Result<HashMap<PathBuf, Vec<String>>> {
        let git = self.scratch(&dirs.common)?;
        let mut heads: BTreeSet<_> = [self.start, NOW]
            .into_iter()
            .filter_map(|at| self.head(dirs, at))
            .collect();
        // A stash's third parent has the untracked files.
        let stash = self.commit_of(dirs, "refs/stash", NOW);
        heads.extend(stash.into_iter().flat_map(|id| [format!("{id}^3"), id]));
        let mut committed: HashMap<_, Vec<_>> = HashMap::new();
        for head in heads {
            // A commit whose objects are gone has nothing to give back.
            let Ok(listing) = git.run_with_output_limit(
                &["ls-tree", "-r", "-t", "-z", "--long", &head],
                MAX_GIT_FILE_BYTES,
            ) else {
                continue;
            };
            for line in listing.split(|&byte| byte == 0) {
                let mut parts = line.splitn(2, |&byte| byte == b'\t');
                let fields = String::from_utf8_lossy(parts.next().unwrap_or_default());
                // The size of a missing object is given as `BAD`.
                if let [_, "blob", id, size] = fields.split_whitespace().collect::<Vec<_>>()[..]
                    && size.parse::<u64>().is_ok()
                    && let Some(path) = parts.next()
                {
                    committed
                        .entry(path_from_bytes(path).into())
                        .or_default()
                        .push(id.into());
                }
            }
        }
        Ok(committed)
    }

    /// Returns those of `deleted`, which were in the checkout at `top`, that git can bring back.
    fn recoverable<'b>(
        &self,
        top: &TreePath,
        dirs: &GitDirs,
        deleted: &[Landed<'b>],
        hash_budget: &mut u64,
    ) -> Result<Vec<&'b TreePath>> {
        let committed = self.committed(dirs)?;
        let id_bytes = committed
            .values()
            .flatten()
            .next()
            .map_or(0, |id| id.len() / 2);

        // The index knows a file's id even if a filter or line endings make it differ from its hash.
        let mut indexed = HashMap::new();
        let index = self.read(&dirs.own, "index", self.start, MAX_GIT_FILE_BYTES);
        parse_index(&index.unwrap_or_default(), id_bytes, &mut |entry| {
            indexed.insert(
                entry.path.to_owned(),
                (entry.mtime, entry.size, hex::encode(entry.id)),
            );
        });

        let mut is_recoverable = |landed: &Landed<'_>| {
            let path = landed.at.path.strip_prefix(&top.path).ok()?;
            let ids = committed.get(path)?;
            let file = landed.entry.before.fingerprint;
            let cached = indexed.get(path).filter(|([seconds, nanos], size, _)| {
                (i64::from(*seconds), *nanos, u64::from(*size))
                    == (file.mtime, file.mtime_nsec, file.size)
            });
            if let Some((_, _, id)) = cached {
                return Some(ids.contains(id));
            }
            *hash_budget = hash_budget.checked_sub(file.size)?;
            let content: Box<dyn Read> = if file.is_symlink() {
                Box::new(landed.entry.target.as_os_str().as_bytes())
            } else {
                Box::new(self.reader.open_version(landed.at, landed.entry)?)
            };
            let id = blob_id(id_bytes, file.size, content);
            Some(ids.contains(&id?))
        };
        let recoverable = deleted
            .iter()
            .filter(|landed| is_recoverable(landed) == Some(true));
        Ok(recoverable.map(|landed| landed.at).collect())
    }

    /// Returns whether the repository in `git_dir` no longer works. `has_lost_objects` says whether
    /// any file among its objects was deleted or changed, as `git gc` does too.
    fn is_damaged(&self, git_dir: &TreePath, has_lost_objects: bool) -> bool {
        let Ok(root) = self.reader.root(git_dir.tree) else {
            return true;
        };
        let has_dir = |name| root.has_dir(&git_dir.path.join(name)).unwrap_or(false);
        let head = self
            .read(git_dir, "HEAD", NOW, MAX_TEXT_BYTES)
            .unwrap_or_default();
        if !has_dir("objects")
            || !has_dir("refs")
            || !(head.starts_with(b"ref: refs/") || object_id(&head).is_some())
        {
            return true;
        }

        let dirs = GitDirs {
            own: git_dir.clone(),
            common: git_dir.clone(),
        };
        let commit = self.head(&dirs, NOW);
        let is_same_branch = Some(head) == self.read(git_dir, "HEAD", self.start, MAX_TEXT_BYTES);
        if is_same_branch && commit.is_none() && self.head(&dirs, self.start).is_some() {
            return true;
        }
        if !has_lost_objects {
            return false;
        }

        let mut refs = packed_refs(root, &git_dir.path).unwrap_or_default();
        refs.extend(loose_refs(root, &git_dir.path).unwrap_or_default());
        let tips: String = refs
            .into_values()
            .chain(commit)
            .map(|id| id + "\n")
            .collect();
        // The first two arguments let a partial clone lack the objects that it never fetched.
        let check = [
            "-c",
            "remote.any.promisor=true",
            "rev-list",
            "--objects",
            "--quiet",
            "--exclude-promisor-objects",
            "--stdin",
        ];
        let checked = self.scratch(git_dir).and_then(|git| {
            // That option also excuses a missing tip, so those are looked up first.
            let found = git.run(&["cat-file", "--batch-check"], tips.as_bytes())?;
            git.run(&check, tips.as_bytes())?;
            Ok(memchr::memmem::find(&found, b" missing\n").is_none())
        });
        match checked {
            Ok(is_whole) => !is_whole,
            Err(Error::Git { .. }) => true,
            Err(error) => {
                debug!(code = error.code(), "cannot check a repository");
                false
            }
        }
    }
}

/// Returns the files that were deleted since `start` and that no commit has. A file that was only
/// moved is not among them.
pub(crate) fn lost_files<'a>(
    reader: &Reader<'_>,
    start: u32,
    landed: &[Landed<'a>],
) -> Vec<&'a TreePath> {
    let repositories = Repositories { reader, start };
    let is_deleted = |landed: &&Landed<'_>| {
        let file = landed.entry.before.fingerprint;
        let tree = reader.journal.manifest.tree(landed.at.tree);
        let is_moved = || {
            let source = reader.source(landed.at, landed.entry);
            file.is_file() && source.is_ok_and(|it| matches!(it.base, Base::InPlace(..)))
        };
        (file.is_file() || file.is_symlink())
            && !landed.has_file()
            && tree.is_some_and(|tree| !is_git_internal(tree, &landed.at.path))
            && !is_moved()
    };
    let deleted: Vec<_> = landed.iter().filter(is_deleted).copied().collect();

    let mut checkouts = HashMap::new();
    let mut by_checkout: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for landed in &deleted {
        let mut dirs = parent(&landed.at.path)
            .ancestors()
            .map(|dir| TreePath::new(landed.at.tree, dir));
        let checkout = dirs.find_map(|dir| {
            let git_dirs = checkouts
                .entry(dir.clone())
                .or_insert_with(|| repositories.of_checkout(&dir));
            Some((dir, git_dirs.clone()?))
        });
        if let Some(checkout) = checkout {
            by_checkout.entry(checkout).or_default().push(*landed);
        }
    }

    let mut recoverable = HashSet::new();
    let mut hash_budget = MAX_HASHED_BYTES;
    for ((top, dirs), deleted) in by_checkout.iter().take(MAX_REPOSITORIES) {
        match repositories.recoverable(top, dirs, deleted, &mut hash_budget) {
            Ok(paths) => recoverable.extend(paths),
            Err(error) => debug!(code = error.code(), "cannot ask git what it has committed"),
        }
    }
    let deleted = deleted.into_iter().map(|landed| landed.at);
    deleted.filter(|at| !recoverable.contains(at)).collect()
}

/// Returns the git directories that worked at `start`, and that the changes since have deleted or
/// damaged.
pub(crate) fn damaged_repositories(
    reader: &Reader<'_>,
    start: u32,
    landed: &[Landed<'_>],
) -> Vec<TreePath> {
    // Each git directory that has lost a file, and whether that was among its objects.
    let mut touched: BTreeMap<TreePath, bool> = BTreeMap::new();
    for Landed { at, .. } in landed
        .iter()
        .filter(|landed| landed.entry.before.fingerprint.exists())
    {
        let is_outer = reader
            .journal
            .manifest
            .tree(at.tree)
            .is_some_and(|tree| tree.role == Role::Git);
        let is_top =
            |dir: &&Path| dir.ends_with(".git") || (is_outer && dir.as_os_str().is_empty());
        let Some(top) = at.path.ancestors().find(is_top) else {
            continue;
        };
        // A submodule's git directory is beneath its superproject's.
        let objects = at
            .path
            .ancestors()
            .take_while(|dir| *dir != top)
            .filter(|dir| dir.ends_with("objects"));
        let objects = objects.last().filter(|dir| !parent(dir).ends_with("lfs"));
        let git_dir = objects.map_or(top, parent);
        let has_lost_object = objects.is_some_and(|dir| !at.path.starts_with(dir.join("info")));
        *touched.entry(TreePath::new(at.tree, git_dir)).or_default() |= has_lost_object;
    }

    let repositories = Repositories { reader, start };
    let existed = |dir: &TreePath| {
        repositories
            .read(dir, "HEAD", start, MAX_TEXT_BYTES)
            .is_some()
    };
    // A repository that was moved elsewhere whole is not damaged.
    let is_moved = |dir: &TreePath| {
        let head = dir.join(Path::new("HEAD"));
        let entry = super::timeline::entry_at(reader.entries(&head), start);
        let source = entry.and_then(|entry| reader.source(&head, entry).ok());
        let is_outer = dir.path.as_os_str().is_empty() || dir.path == Path::new(".git");
        !is_outer && source.is_some_and(|it| matches!(it.base, Base::InPlace(at, _) if at != head))
    };
    let candidates = touched
        .into_iter()
        .filter(|(dir, _)| existed(dir) && !is_moved(dir));
    let damaged = candidates
        .take(MAX_REPOSITORIES)
        .filter(|(dir, lost)| repositories.is_damaged(dir, *lost));
    damaged.map(|(dir, _)| dir).collect()
}
