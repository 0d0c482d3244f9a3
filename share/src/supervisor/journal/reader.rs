//! Finds the versions that a journal's entries name, among its blobs and the files that still exist.

use std::collections::HashMap;
use std::fmt;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use rustix::fs::OFlags;
use rustix::io::Errno;

use super::dir::JournalDir;
use super::manifest::Tree;
use super::timeline::{Entry, Saved, Timeline, TrailEnd, entry_at, has_expected_content};
use crate::common::disk::{RootDir, TreeId, TreePath, is_errno};
use crate::common::git::staged_digest;
use crate::common::journal::{Fingerprint, Slot, Stat, checksum_of_file};

/// Why a file cannot be put back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Unrestorable {
    /// The journal's copy is missing or damaged.
    Damaged,
    /// The journal has only the blocks that the guest wrote, or only the file's new name, and the
    /// host has changed or removed the file since.
    ChangedOnHost,
    /// A directory that has other files in it has the file's name, or another file has the name of
    /// its directory.
    Occupied,
    /// It is a shared directory that is gone.
    DirectoryGone,
    /// It is a device.
    Device,
}

impl fmt::Display for Unrestorable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Damaged => "the journal's copy is damaged or missing",
            Self::ChangedOnHost => {
                "the journal has no whole copy, and the host has changed the file since"
            }
            Self::Occupied => "other files of yours are in its way",
            Self::DirectoryGone => "this shared directory is gone",
            Self::Device => "it is a device",
        })
    }
}

/// A file from which a version can be made.
#[derive(Clone, Debug)]
pub(crate) enum Base {
    Blob(Saved),
    /// A file that is still in its tree.
    InPlace(TreePath, Stat),
}

/// How to make a version: take `base`, and put back the blocks of `patches`, the last one first.
#[derive(Clone, Debug)]
pub(crate) struct Source {
    pub(crate) base: Base,
    pub(crate) patches: Vec<Saved>,
}

/// A journal's timeline, with the trees that it describes.
#[derive(Debug)]
pub(crate) struct Reader<'a> {
    pub(crate) journal: &'a JournalDir,
    pub(crate) timeline: Timeline,
    roots: Vec<Option<RootDir>>,
    /// The recorded paths, by the inodes that they have now or were left with.
    by_inode: OnceLock<HashMap<(TreeId, u64), Vec<TreePath>>>,
}

impl<'a> Reader<'a> {
    pub(crate) fn new(journal: &'a JournalDir) -> crate::Result<Self> {
        let mut reader = Self {
            timeline: Timeline::read(journal)?,
            roots: journal.open_trees()?,
            journal,
            by_inode: OnceLock::new(),
        };
        reader.disown_rewrites();
        Ok(reader)
    }

    /// Stops counting as the host's the versions that it only wrote again, with the guest's bytes.
    fn disown_rewrites(&mut self) {
        let mut rewrites = Vec::new();
        for (at, entries) in &self.timeline.paths {
            for (index, (previous, entry)) in (1..).zip(entries.iter().zip(entries.iter().skip(1)))
            {
                if entry.is_hosts
                    && previous.has_left_content(entry.before.fingerprint.size, || {
                        self.open_version(at, entry)
                    })
                {
                    rewrites.push((at.clone(), index));
                }
            }
        }
        for (at, index) in rewrites {
            if let Some(entry) = self
                .timeline
                .paths
                .get_mut(&at)
                .and_then(|entries| entries.get_mut(index))
            {
                entry.is_hosts = false;
            }
        }
    }

    /// Returns whether the host has changed `at`, which has `now`, since its `last` entry. Writing
    /// the same bytes again is no change.
    pub(crate) fn is_overtaken(&self, at: &TreePath, last: &Entry, now: &Stat) -> bool {
        let found = now.fingerprint;
        let is_rewritten = || {
            // Git gives a file that it writes the permissions of the user's umask.
            let has_same_mode = last
                .left()
                .is_some_and(|left| (left.mode ^ found.mode) & (libc::S_IFMT | libc::S_IXUSR) == 0);
            has_same_mode
                && last.left().is_some_and(|left| !left.has_content_of(&found))
                && last.has_left_content(found.size, || {
                    self.root(at.tree).ok()?.open_regular(&at.path).ok()
                })
        };
        !last.has_left(now) && !is_rewritten()
    }

    /// Returns whether `at` was written after `checkpoint` was made.
    pub(crate) fn is_written_after(&self, at: &TreePath, checkpoint: u32) -> bool {
        let start = self
            .timeline
            .checkpoints
            .get(&checkpoint)
            .map_or(0, |it| it.time);
        let nanos = |file: Fingerprint| {
            i128::from(file.mtime) * 1_000_000_000 + i128::from(file.mtime_nsec)
        };
        self.stat(at)
            .is_ok_and(|now| nanos(now.fingerprint) > start.into())
    }

    /// Returns a tree's description and its directory. Fails with `ENOENT` if that is gone.
    pub(crate) fn tree(&self, id: TreeId) -> io::Result<(&Tree, &RootDir)> {
        let root = self.roots.get(id as usize).and_then(Option::as_ref);
        Ok(self
            .journal
            .manifest
            .tree(id)
            .zip(root)
            .ok_or(Errno::NOENT)?)
    }

    pub(crate) fn root(&self, id: TreeId) -> io::Result<&RootDir> {
        Ok(self.tree(id)?.1)
    }

    /// Returns the path by which to name `at` to the user.
    pub(crate) fn describe(&self, at: &TreePath) -> PathBuf {
        self.journal
            .manifest
            .display_path(at)
            .unwrap_or_else(|| at.path.clone())
    }

    /// Returns whether a blob is the very file that was in `tree`, and not a copy.
    pub(crate) fn is_original(&self, tree: TreeId, saved: &Saved) -> bool {
        let top = self.root(tree).and_then(|root| root.stat(Path::new("")));
        let blob = self.journal.root.stat(&saved.path());
        let (Ok(Some(top)), Ok(Some(blob))) = (top, blob) else {
            return false;
        };
        (blob.dev(), blob.ino()) == (top.dev(), saved.file.fingerprint.ino)
    }

    pub(crate) fn entries(&self, at: &TreePath) -> &[Entry] {
        self.timeline.paths.get(at).map_or(&[], Vec::as_slice)
    }

    /// Returns what is at `at` now. Beneath a directory that the guest has made unsearchable, it
    /// returns what the recorded changes left.
    pub(crate) fn stat(&self, at: &TreePath) -> io::Result<Stat> {
        let root = self.root(at.tree)?;
        let last_slot = || self.entries(at).last()?.slot;
        let mut stat = match root.stat(&at.path) {
            Ok(meta) => meta.as_ref().map(Stat::from).unwrap_or_default(),
            Err(error) if is_errno(&error, Errno::ACCESS) => Stat {
                fingerprint: last_slot().ok_or(error)?.left,
                nlink: 1,
                ..Stat::default()
            },
            Err(error) => return Err(error),
        };
        if stat.fingerprint.is_file() {
            stat.fingerprint.staged = staged_digest(root, &at.path);
        }
        Ok(stat)
    }

    /// Returns how to make the regular file that `entry`, one of those of `at`, names.
    ///
    /// If the guest only moved that file, and the host has edited it since, the result is the edited
    /// file.
    pub(crate) fn source(&self, at: &TreePath, entry: &Entry) -> Result<Source, Unrestorable> {
        let trail = self.timeline.trail(at.tree, entry);
        let base = match trail.end {
            TrailEnd::Blob(saved) => self.check_blob(&saved).map(|()| Base::Blob(saved))?,
            TrailEnd::InPlace(expected) => {
                let found = self.find_in_place(at, &expected, !trail.patches.is_empty());
                found.ok_or(if self.timeline.damaged.is_empty() {
                    Unrestorable::ChangedOnHost
                } else {
                    Unrestorable::Damaged
                })?
            }
            TrailEnd::Broken => return Err(Unrestorable::ChangedOnHost),
        };
        for patch in &trail.patches {
            let blob = self.journal.root.stat(&patch.path()).ok().flatten();
            let expected = patch.slot.map_or(0, |slot| slot.blob_bytes);
            if !blob.is_some_and(|meta| meta.is_file() && meta.len() >= expected) {
                return Err(Unrestorable::Damaged);
            }
        }
        Ok(Source {
            base,
            patches: trail.patches,
        })
    }

    fn check_blob(&self, saved: &Saved) -> Result<(), Unrestorable> {
        let meta = self.journal.root.stat(&saved.path()).ok().flatten();
        let meta = meta.ok_or(Unrestorable::Damaged)?;
        let found = Stat::from(&meta).fingerprint;
        let original = saved.file.fingerprint;
        // A blob that a killed `undo` has linked back into its tree could have been written since.
        let is_shared = meta.nlink() > 1;
        let is_whole =
            found.size == original.size && (!is_shared || found.has_content_of(&original));
        (found.is_file() && is_whole)
            .then_some(())
            .ok_or(Unrestorable::Damaged)
    }

    /// Looks for the file that should still match `expected`: at `at`, or wherever it was moved.
    /// Saved blocks fit only that very file, or a faithful copy of it, which `is_exact` asks for.
    fn find_in_place(&self, at: &TreePath, expected: &Slot, is_exact: bool) -> Option<Base> {
        let ino = expected.left.ino;
        let examine = |candidate: &TreePath| {
            let stat = self
                .stat(candidate)
                .ok()
                .filter(|stat| stat.fingerprint.is_file())?;
            Some((candidate.clone(), stat))
        };
        let is_same_file = |(path, stat): &(TreePath, Stat)| {
            let is_copy = || {
                let file = self
                    .root(at.tree)
                    .and_then(|root| root.open_regular(&path.path));
                let checksum = file.and_then(|file| checksum_of_file(&file, expected.left.size));
                checksum.is_ok_and(|it| it == expected.content_checksum)
            };
            (stat.fingerprint.ino == ino && has_expected_content(expected, stat))
                || (is_exact && expected.left.has_content_of(&stat.fingerprint) && is_copy())
        };
        let was_left_there = |(candidate, _): &(TreePath, Stat)| {
            let left = self.entries(candidate).last().and_then(Entry::left);
            !is_exact
                && left.is_some_and(|left| left.ino == ino && left.has_content_of(&expected.left))
        };

        let (path, stat) = examine(at).filter(is_same_file).or_else(|| {
            let candidates = self.by_inode().get(&(at.tree, ino))?;
            let found = || candidates.iter().filter_map(examine);
            found()
                .find(is_same_file)
                .or_else(|| found().find(was_left_there))
        })?;
        Some(Base::InPlace(path, stat))
    }

    fn by_inode(&self) -> &HashMap<(TreeId, u64), Vec<TreePath>> {
        self.by_inode.get_or_init(|| {
            let mut index: HashMap<_, Vec<_>> = HashMap::new();
            for (at, entries) in &self.timeline.paths {
                let left = entries
                    .last()
                    .and_then(Entry::left)
                    .filter(Fingerprint::is_file);
                let now = self.stat(at).ok().map(|stat| stat.fingerprint);
                let now =
                    now.filter(|now| now.is_file() && left.is_none_or(|left| left.ino != now.ino));
                for file in left.iter().chain(&now) {
                    index
                        .entry((at.tree, file.ino))
                        .or_default()
                        .push(at.clone());
                }
            }
            index
        })
    }

    /// Opens the file from which a version is made.
    pub(crate) fn open(&self, base: &Base) -> io::Result<File> {
        match base {
            Base::Blob(saved) => self
                .journal
                .root
                .open_as_owner(&saved.path(), OFlags::RDONLY),
            Base::InPlace(at, _) => self.root(at.tree)?.open_as_owner(&at.path, OFlags::RDONLY),
        }
    }

    /// Opens the regular file that `entry` names, if it exists as a whole anywhere.
    pub(crate) fn open_version(&self, at: &TreePath, entry: &Entry) -> Option<File> {
        let source = entry
            .before
            .fingerprint
            .is_file()
            .then(|| self.source(at, entry))?
            .ok()?;
        self.open(&source.base)
            .ok()
            .filter(|_| source.patches.is_empty())
    }

    /// Reads the regular file that `entry` names. Returns `None` if that cannot be done, or if the
    /// file is longer than `limit`.
    pub(crate) fn read_version(&self, at: &TreePath, entry: &Entry, limit: u64) -> Option<Vec<u8>> {
        let size = entry.before.fingerprint.size;
        let file = self.open_version(at, entry).filter(|_| size <= limit)?;
        let mut content = Vec::new();
        file.take(limit).read_to_end(&mut content).ok()?;
        Some(content)
    }

    /// Like [`read_version`](Self::read_version), for whatever `at` had at `checkpoint`.
    pub(crate) fn read_at(&self, at: &TreePath, checkpoint: u32, limit: u64) -> Option<Vec<u8>> {
        match entry_at(self.entries(at), checkpoint) {
            Some(entry) => self.read_version(at, entry, limit),
            None => self.root(at.tree).ok()?.read(&at.path, limit).ok(),
        }
    }
}

/// Returns whether the two files have the same content.
pub(crate) fn have_same_bytes(a: &File, b: &File) -> io::Result<bool> {
    const BUFFER_BYTES: usize = 64 << 10;

    let mut a = BufReader::with_capacity(BUFFER_BYTES, a);
    let mut b = BufReader::with_capacity(BUFFER_BYTES, b);
    loop {
        let from_a = a.fill_buf()?;
        let from_b = b.fill_buf()?;
        let length = from_a.len().min(from_b.len());
        if length == 0 {
            return Ok(from_a.len() == from_b.len());
        }
        if from_a.get(..length) != from_b.get(..length) {
            return Ok(false);
        }
        a.consume(length);
        b.consume(length);
    }
}
