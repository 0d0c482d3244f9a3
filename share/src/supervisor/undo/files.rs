//! Chooses where each file that an `undo` restores is to come from. The names that were hard links
//! to one file become links to one file again.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use tracing::debug;

use super::plan::{Plan, Wanted, has_content, has_special_file};
use super::target::Target;
use crate::common::disk::{FreeSpace, SAFE_MODE, TreeId, TreePath};
use crate::common::journal::{Fingerprint, Stat, is_scratch};
use crate::supervisor::journal::{Base, Entry, Reader, Saved, Source, entry_at};

/// A deleted file that is larger is moved back out of the journal. A smaller one is copied, so that
/// it can be restored again whatever the user then does to it.
const MAX_COPIED_BYTES: u64 = 64 << 20;

/// Where a restored file comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Origin {
    /// The file at this path, which keeps that name.
    Kept(TreePath),
    /// The file at this path, which is to lose that name.
    Moved(TreePath),
    /// The journal's blob itself.
    Blob,
    /// A new file.
    New,
}

/// One file that is restored, with all its names.
#[derive(Debug)]
pub(super) struct RestoredFile<'a> {
    pub(super) entry: &'a Entry,
    pub(super) source: Option<&'a Source>,
    pub(super) origin: Origin,
    pub(super) names: Vec<&'a TreePath>,
    /// Those of `names` that do not lead to the file yet.
    pub(super) missing: Vec<&'a TreePath>,
    /// Whether the file has to be changed in place: by `source`'s patches, or in its mode.
    pub(super) needs_repair: bool,
    /// The blob that is no longer needed afterwards, because the file is that very blob.
    pub(super) returned_blob: Option<Saved>,
    /// The most names that the file is recorded to have had.
    link_count: u64,
}

impl RestoredFile<'_> {
    pub(super) fn before(&self) -> &Fingerprint {
        &self.entry.before.fingerprint
    }

    pub(super) fn patches(&self) -> &[Saved] {
        self.source.map_or(&[], |source| &source.patches)
    }

    fn tree(&self) -> TreeId {
        self.names.first().map_or(0, |name| name.tree)
    }

    fn in_place(&self) -> Option<(&TreePath, &Stat)> {
        match &self.source?.base {
            Base::InPlace(at, stat) => Some((at, stat)),
            Base::Blob(_) => None,
        }
    }

    /// Returns whether nothing has to be done.
    fn is_restored(&self) -> bool {
        self.missing.is_empty() && !self.needs_repair && self.returned_blob.is_none()
    }
}

/// Identifies one version of one file.
type FileKey = (TreeId, u64, u32, u64, i64, u32);

fn key(tree: TreeId, file: &Fingerprint) -> FileKey {
    (
        tree,
        file.ino,
        file.mode,
        file.size,
        file.mtime,
        file.mtime_nsec,
    )
}

/// Returns the files that `plan` restores, without those that are already as they should be.
pub(super) fn choose_origins<'a>(
    reader: &Reader<'_>,
    plan: &'a Plan<'a>,
    target: Target,
) -> Vec<RestoredFile<'a>> {
    let mut files = group_names(plan);
    let mut chooser = Chooser {
        unchanged_links: find_unchanged_links(reader, &files, target),
        short_of_space: trees_short_of_space(reader, &files),
        claimed: HashSet::new(),
        reader,
        plan,
    };
    // A file that is known to be the original goes before one that only looks like it.
    for is_in_place in [true, false] {
        for file in files
            .iter_mut()
            .filter(|file| file.in_place().is_some() == is_in_place)
        {
            chooser.choose(file);
        }
    }
    files.retain(|file| !file.is_restored());
    files
}

fn group_names<'a>(plan: &'a Plan<'a>) -> Vec<RestoredFile<'a>> {
    let mut files = Vec::new();
    let mut positions = HashMap::new();
    for (at, step) in &plan.steps {
        let Wanted::File(entry, source) = &step.wanted else {
            continue;
        };
        let position = *positions
            .entry(key(at.tree, &entry.before.fingerprint))
            .or_insert(files.len());
        // Inode numbers are reused at once, and a new file can have an old one's time.
        let is_same_file =
            |file: &&mut RestoredFile<'_>| file.link_count > 1 || entry.before.nlink > 1;
        match files.get_mut(position).filter(is_same_file) {
            Some(file) => {
                file.names.push(at);
                file.link_count = file.link_count.max(entry.before.nlink);
                if file.in_place().is_none()
                    && source
                        .as_ref()
                        .is_some_and(|it| matches!(it.base, Base::InPlace(..)))
                {
                    file.source = source.as_ref();
                }
            }
            None => files.push(RestoredFile {
                entry,
                source: source.as_ref(),
                origin: Origin::New,
                names: vec![at],
                missing: Vec::new(),
                needs_repair: false,
                returned_blob: None,
                link_count: entry.before.nlink,
            }),
        }
    }
    files
}

/// Finds, for the files that had more names than are restored, a name that nothing has changed. The
/// journal has no record of such a name, so this searches the tree.
fn find_unchanged_links(
    reader: &Reader<'_>,
    files: &[RestoredFile<'_>],
    target: Target,
) -> HashMap<FileKey, (TreePath, Stat)> {
    let mut wanted: BTreeMap<TreeId, HashSet<FileKey>> = BTreeMap::new();
    for file in files
        .iter()
        .filter(|file| file.link_count > file.names.len() as u64)
    {
        wanted
            .entry(file.tree())
            .or_default()
            .insert(key(file.tree(), file.before()));
    }
    let mut found = HashMap::new();
    for (tree, mut keys) in wanted {
        let Ok(root) = reader.root(tree) else {
            continue;
        };
        let searched = root.walk(Path::new(""), |path, meta| {
            let stat = Stat::from(meta);
            let key = key(tree, &stat.fingerprint);
            if keys.contains(&key) {
                let at = TreePath::new(tree, path);
                if entry_at(reader.entries(&at), target.checkpoint()).is_none() {
                    keys.remove(&key);
                    found.insert(key, (at, stat));
                }
            }
            Ok(!keys.is_empty() && !is_scratch(path) && meta.mode() & 0o500 == 0o500)
        });
        if let Err(error) = searched {
            debug!(%error, "cannot search for hard links, so copies are restored instead");
        }
    }
    found
}

/// Returns the trees in which copies of `files` would take more than half of the free space.
fn trees_short_of_space(reader: &Reader<'_>, files: &[RestoredFile<'_>]) -> HashSet<TreeId> {
    let mut bytes: HashMap<TreeId, u64> = HashMap::new();
    for file in files {
        let total = bytes.entry(file.tree()).or_default();
        *total = total.saturating_add(file.before().size);
    }
    let free_bytes = |tree| {
        reader
            .root(tree)
            .and_then(FreeSpace::of)
            .map_or(0, |space| space.free_bytes)
    };
    bytes
        .into_iter()
        .filter(|&(tree, bytes)| bytes > free_bytes(tree) / 2)
        .map(|(tree, _)| tree)
        .collect()
}

struct Chooser<'a> {
    reader: &'a Reader<'a>,
    plan: &'a Plan<'a>,
    unchanged_links: HashMap<FileKey, (TreePath, Stat)>,
    short_of_space: HashSet<TreeId>,
    /// The inodes that are already some file's origin.
    claimed: HashSet<(TreeId, u64)>,
}

impl Chooser<'_> {
    fn now(&self, at: &TreePath) -> Stat {
        self.plan
            .steps
            .get(at)
            .map(|step| step.now)
            .unwrap_or_default()
    }

    fn choose(&mut self, file: &mut RestoredFile<'_>) {
        file.missing.clone_from(&file.names);
        let tree = file.tree();
        if let Some((at, stat)) = self.unchanged_links.remove(&key(tree, file.before())) {
            file.source = None;
            self.reuse(file, Origin::Kept(at), &stat);
        } else if let Some((at, &stat)) = file.in_place() {
            let own_name = file
                .names
                .iter()
                .find(|name| self.now(name).fingerprint.ino == stat.fingerprint.ino);
            let is_leaving = self.plan.steps.contains_key(at) || is_scratch(&at.path);
            let origin = match own_name {
                Some(&name) => Origin::Kept(name.clone()),
                None if is_leaving => Origin::Moved(at.clone()),
                None => return,
            };
            self.reuse(file, origin, &stat);
        } else {
            self.choose_for_destroyed(file);
        }
    }

    /// Chooses the origin of a file that only the journal has, unless an earlier `undo` has already
    /// restored it.
    fn choose_for_destroyed(&mut self, file: &mut RestoredFile<'_>) {
        let tree = file.tree();
        let before = *file.before();
        let blob = match file.source {
            Some(Source {
                base: Base::Blob(saved),
                patches,
            }) if patches.is_empty() => Some(saved),
            Some(_) => return,
            None => None,
        };
        let is_the_blob = |ino| {
            blob.is_some_and(|saved| {
                saved.file.fingerprint.ino == ino && self.reader.is_original(tree, saved)
            })
        };

        for &name in &file.names.clone() {
            let now = self.now(name);
            let found = now.fingerprint;
            if found.file_type() != before.file_type() || !found.has_content_of(&before) {
                continue;
            }
            let own_links = || {
                file.names
                    .iter()
                    .filter(|name| self.now(name).fingerprint.ino == found.ino)
                    .count()
            };
            let has_same_content = || match file.source {
                Some(source) => has_content(self.reader, name, &source.base),
                None => has_special_file(self.reader, name, &found, file.entry),
            };
            // An `undo` was killed after it had linked the blob back.
            let is_linked_back = is_the_blob(found.ino);
            if is_linked_back || (now.nlink == own_links() as u64 && has_same_content()) {
                if self.reuse(file, Origin::Kept(name.clone()), &now) && is_linked_back {
                    file.returned_blob = blob.copied();
                }
                return;
            }
        }

        if let Some(saved) = blob
            && (before.size > MAX_COPIED_BYTES || self.short_of_space.contains(&tree))
            && is_the_blob(saved.file.fingerprint.ino)
            && self.reuse(file, Origin::Blob, &saved.file)
        {
            file.returned_blob = Some(*saved);
        }
    }

    /// Makes the existing file with `stat` the origin, unless it is another file's. Returns whether
    /// it did.
    fn reuse(&mut self, file: &mut RestoredFile<'_>, origin: Origin, stat: &Stat) -> bool {
        let found = stat.fingerprint;
        if !self.claimed.insert((file.tree(), found.ino)) {
            return false;
        }
        file.origin = origin;
        file.missing
            .retain(|name| self.now(name).fingerprint.ino != found.ino);
        file.needs_repair =
            !file.patches().is_empty() || (found.mode ^ file.before().mode) & SAFE_MODE != 0;
        true
    }
}
