//! Finds the paths that a run staged or committed.
//!
//! A hold keeps a file out of the checkout, but not out of a commit. A later `git checkout`, `stash`
//! or `merge` on the host would write the committed version, so the summary names such files.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use tracing::debug;

use super::changes::Landed;
use super::reader::Reader;
use super::repository::{GitDirs, MAX_GIT_FILE_BYTES, NOW, Repositories};
use crate::common::config::Role;
use crate::common::disk::{MAX_TEXT_BYTES, TreePath};
use crate::common::git::{parse_index, path_from_bytes, sequence};
use crate::common::view::Layer;
use crate::supervisor::git::{Refs, object_id};

/// The most moved refs that are compared. If there are more, the git directory itself is named.
const MAX_MOVED_REFS: usize = 100;

/// Returns the paths that `is_wanted` accepts, among those with a new version in the index or in a
/// branch, the stash or an unfinished rebase since `start`. The checkout is the top of the shared
/// directory with `role`.
pub(crate) fn staged_or_committed(
    reader: &Reader<'_>,
    start: u32,
    landed: &[Landed<'_>],
    role: Role,
    is_wanted: impl Fn(&Path) -> bool,
) -> BTreeSet<PathBuf> {
    let repositories = Repositories { reader, start };
    let mut trees = (0..).zip(&reader.journal.manifest.trees);
    let top = trees.find(|(_, tree)| tree.role == role && tree.layer == Layer::Host);
    let Some(top) = top.map(|(id, _)| TreePath::new(id, "")) else {
        return BTreeSet::new();
    };
    let new_repository = || GitDirs {
        own: top.join(Path::new(".git")),
        common: top.join(Path::new(".git")),
    };
    let dirs = repositories
        .of_checkout(&top)
        .unwrap_or_else(new_repository);

    let mut found = BTreeSet::new();
    let index = dirs.own.join(Path::new("index"));
    if landed.iter().any(|it| *it.at == index) {
        found = staged(&repositories, &dirs, &is_wanted);
    }
    let mut moved = moved_refs(&repositories, &dirs, landed);
    moved.extend(unfinished_commits(&repositories, &dirs, landed));
    if moved.len() > MAX_MOVED_REFS {
        found.insert(".git".into());
    }
    if moved.is_empty() {
        return found;
    }
    let git = match repositories.scratch(&dirs.common) {
        Ok(git) => git,
        Err(error) => {
            debug!(code = error.code(), "cannot read the guest's commits");
            return found;
        }
    };
    for (old, new) in moved.iter().take(MAX_MOVED_REFS) {
        let list = |args: &[&str]| git.run_with_output_limit(args, MAX_GIT_FILE_BYTES).ok();
        let changed = old.as_ref().and_then(|old| {
            list(&[
                "diff-tree",
                "-r",
                "-z",
                "--name-only",
                "--diff-filter=d",
                old,
                new,
            ])
        });
        // A commit that git cannot list cannot be checked out either.
        let listing = changed.or_else(|| list(&["ls-tree", "-r", "-z", "--name-only", new]));
        let listing = listing.unwrap_or_default();
        let paths = listing.split(|&byte| byte == 0).map(path_from_bytes);
        found.extend(paths.filter(|path| is_wanted(path)).map(PathBuf::from));
    }
    found
}

/// Returns the wanted paths whose entries in the index are new since the start.
fn staged(
    repositories: &Repositories<'_>,
    dirs: &GitDirs,
    is_wanted: impl Fn(&Path) -> bool,
) -> BTreeSet<PathBuf> {
    let entries_at = |checkpoint| {
        let index = repositories.read(&dirs.own, "index", checkpoint, MAX_GIT_FILE_BYTES);
        let index = index.unwrap_or_default();
        let parse = |id_bytes| {
            let mut entries = HashSet::new();
            parse_index(&index, id_bytes, &mut |entry| {
                entries.insert((entry.path.to_owned(), entry.id.to_vec()));
            })?;
            Some(entries)
        };
        [20, 32].into_iter().find_map(parse).unwrap_or_default()
    };
    let before = entries_at(repositories.start);
    let new = entries_at(NOW)
        .into_iter()
        .filter(|it| !before.contains(it));
    new.map(|(path, _)| path)
        .filter(|it| is_wanted(it))
        .collect()
}

/// Returns the commits that the host would check out if it continued or aborted the guest's rebase,
/// cherry-pick or merge, each after the commit to compare it with.
fn unfinished_commits(
    repositories: &Repositories<'_>,
    dirs: &GitDirs,
    landed: &[Landed<'_>],
) -> Vec<(Option<String>, String)> {
    let read_if_changed = |name: &str| {
        let path = dirs.own.join(Path::new(name));
        landed.iter().find(|it| *it.at == path)?;
        repositories.read(&dirs.own, name, NOW, MAX_TEXT_BYTES)
    };
    let mut commits = Vec::new();
    for plan in ["rebase-merge/git-rebase-todo", "sequencer/todo"] {
        let text = read_if_changed(plan).unwrap_or_default();
        let ids = sequence::planned_commits(&text);
        commits.extend(ids.map(|id| (Some(format!("{id}^")), id.to_owned())));
    }
    for name in [
        "MERGE_AUTOSTASH",
        "rebase-apply/autostash",
        "rebase-apply/orig-head",
        "rebase-merge/autostash",
        "rebase-merge/orig-head",
        "sequencer/head",
    ] {
        if let Some(id) = read_if_changed(name).and_then(|text| object_id(&text)) {
            commits.push((repositories.head(dirs, repositories.start), id));
        }
    }
    commits
}

/// Returns the old and the new id of `HEAD` and of each branch or stash that has moved. A new
/// ref is compared with the commit that was checked out at the start.
fn moved_refs(
    repositories: &Repositories<'_>,
    dirs: &GitDirs,
    landed: &[Landed<'_>],
) -> BTreeSet<(Option<String>, String)> {
    let in_git_dir = landed.iter().filter(|it| it.at.tree == dirs.common.tree);
    let changed =
        in_git_dir.filter_map(|it| it.at.path.strip_prefix(&dirs.common.path).ok()?.to_str());
    let mut names: BTreeSet<String> = changed.map(String::from).collect();
    let has_packed = names.contains("packed-refs");
    let [packed_before, packed_now] = [repositories.start, NOW].map(|checkpoint| {
        let text = repositories.read(&dirs.common, "packed-refs", checkpoint, MAX_GIT_FILE_BYTES);
        let text = text.unwrap_or_default();
        let parse = |line: &[u8]| {
            let (id, name) = str::from_utf8(line).ok()?.split_once(' ')?;
            Some((name.to_owned(), object_id(id.as_bytes())?))
        };
        text.split(|&byte| byte == b'\n')
            .filter_map(parse)
            .collect::<Refs>()
    });
    if has_packed {
        let is_new = |(name, id): &(&String, &String)| packed_before.get(*name) != Some(id);
        names.extend(
            packed_now
                .iter()
                .filter(is_new)
                .map(|(name, _)| name.clone()),
        );
    }

    let first_head = repositories.head(dirs, repositories.start);
    let head = repositories
        .head(dirs, NOW)
        .map(|new| (first_head.clone(), new));
    let is_local = |name: &&String| name.starts_with("refs/heads/") || *name == "refs/stash";
    let refs = names.iter().filter(is_local).filter_map(|name| {
        let loose = |checkpoint| {
            object_id(&repositories.read(&dirs.common, name, checkpoint, MAX_TEXT_BYTES)?)
        };
        let old = loose(repositories.start).or_else(|| packed_before.get(name).cloned());
        let new = loose(NOW).or_else(|| packed_now.get(name).cloned())?;
        Some((old.or_else(|| first_head.clone()), new))
    });
    let moved = refs
        .chain(head)
        .filter(|(old, new)| old.as_ref() != Some(new));
    moved.collect()
}
