//! Adjusts an `undo`'s plan so that it leaves every repository working, with all of the user's
//! commits. The rest of the plan sees only single files.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::Path;

use super::plan::{Plan, Wanted};
use crate::common::config::Role;
use crate::common::disk::{TreePath, parent};
use crate::common::git::path_from_bytes;
use crate::common::journal::checksum_of_bytes;
use crate::common::view::Layer;
use crate::supervisor::git::{Refs, packed_refs};
use crate::supervisor::journal::{Reader, Unrestorable, entry_at};

/// Git rewrites these in passing, so the user's version of one is no reason to stop.
const INCIDENTAL: [&str; 8] = [
    "AUTO_MERGE",
    "COMMIT_EDITMSG",
    "FETCH_HEAD",
    "ORIG_HEAD",
    "gc.log",
    "info/refs",
    "logs",
    "objects",
];

struct Adjuster<'a, 'b> {
    reader: &'a Reader<'a>,
    plan: &'b mut Plan<'a>,
    /// The git directories that are not named `.git`, and in which the plan has objects.
    bare: HashSet<TreePath>,
    packed: HashMap<TreePath, Refs>,
    checkpoint: u32,
    force: bool,
}

/// Adjusts `plan`, which returns to `checkpoint`.
pub(super) fn protect_repositories<'a>(
    reader: &'a Reader<'a>,
    plan: &mut Plan<'a>,
    checkpoint: u32,
    force: bool,
) {
    let bare = plan
        .steps
        .keys()
        .filter_map(|at| Some(TreePath::new(at.tree, git_dir_of_object(&at.path)?)));
    let mut adjuster = Adjuster {
        bare: bare.collect(),
        packed: HashMap::new(),
        reader,
        plan,
        checkpoint,
        force,
    };
    adjuster.keep_objects();
    adjuster.drop_incidental_conflicts();
    adjuster.check_packed_refs();
    adjuster.check_current_branches();
    if !force {
        adjuster.leave_conflicted_repositories();
    }
}

impl Adjuster<'_, '_> {
    /// Returns the outermost git directory on the host that has `at`, and the path from there.
    fn split<'p>(&self, at: &'p TreePath) -> Option<(TreePath, &'p Path)> {
        let tree = self
            .reader
            .journal
            .manifest
            .tree(at.tree)
            .filter(|tree| tree.layer == Layer::Host)?;
        let is_git_dir = |dir: &&Path| {
            dir.ends_with(".git")
                || (tree.role == Role::Git && dir.as_os_str().is_empty())
                || (!self.bare.is_empty() && self.bare.contains(&TreePath::new(at.tree, dir)))
        };
        let dir = parent(&at.path).ancestors().filter(is_git_dir).last()?;
        Some((TreePath::new(at.tree, dir), at.path.strip_prefix(dir).ok()?))
    }

    fn is_removed(&self, at: &TreePath) -> bool {
        self.plan
            .steps
            .get(at)
            .is_some_and(|step| matches!(step.wanted, Wanted::Nothing))
    }

    /// Drops the steps in `dir` that `is_dropped` selects.
    fn drop_steps_in(
        &mut self,
        dir: &TreePath,
        is_dropped: impl Fn(&TreePath, &Wanted<'_>) -> bool,
    ) {
        let steps = self
            .plan
            .steps
            .range(dir..)
            .take_while(|(at, _)| at.starts_with(dir));
        let dropped: Vec<_> = steps
            .filter(|(at, step)| is_dropped(at, &step.wanted))
            .map(|(at, _)| at.clone())
            .collect();
        for at in &dropped {
            self.plan.steps.remove(at);
        }
    }

    /// Drops the steps that would delete objects, on which the user may have committed. A repository
    /// that the guest made goes whole if the user has not touched it, and otherwise stays whole.
    fn keep_objects(&mut self) {
        let removed = self
            .plan
            .steps
            .keys()
            .filter(|at| self.is_removed(at) && self.split(at).is_some());
        let git_dirs: BTreeSet<_> = removed
            .filter_map(|at| Some(TreePath::new(at.tree, git_dir_of_object(&at.path)?)))
            .collect();
        for git_dir in git_dirs {
            let head = git_dir.join(Path::new("HEAD"));
            let has_head = self
                .reader
                .stat(&head)
                .is_ok_and(|it| it.fingerprint.exists());
            let had_head = entry_at(self.reader.entries(&head), self.checkpoint)
                .map_or(has_head, |it| it.before.fingerprint.exists());
            if had_head {
                self.drop_steps_in(&git_dir, |at, wanted| {
                    matches!(wanted, Wanted::Nothing) && git_dir_of_object(&at.path).is_some()
                });
            } else if has_head && !self.is_only_the_guests(&git_dir) {
                self.drop_steps_in(&git_dir, |_, _| true);
                self.plan.conflicts.retain(|at| !at.starts_with(&git_dir));
                self.plan.kept_repositories.push(git_dir);
            }
        }
    }

    /// Returns whether the plan removes everything in `dir`, and the user has changed none of it.
    fn is_only_the_guests(&self, dir: &TreePath) -> bool {
        let mut is_known = !self.plan.conflicts.iter().any(|at| at.starts_with(dir));
        let walked = self.reader.root(dir.tree).and_then(|root| {
            root.walk(&dir.path, |path, _| {
                is_known &= self.is_removed(&TreePath::new(dir.tree, path));
                Ok(is_known)
            })
        });
        is_known && walked.is_ok()
    }

    /// Keeps the user's version of the files that git rewrites in passing.
    fn drop_incidental_conflicts(&mut self) {
        for at in std::mem::take(&mut self.plan.conflicts) {
            let is_incidental = self.split(&at).is_some_and(|(_, inner)| {
                let is_in = |name: &&str| {
                    inner.starts_with(name) || (inner.ends_with(name) && !inner.starts_with("refs"))
                };
                INCIDENTAL.iter().any(is_in)
                    || (inner.ends_with("logs/HEAD") && !inner.starts_with("refs"))
            });
            // With `force` such a file is restored too, but an object is never deleted.
            if !is_incidental {
                self.plan.conflicts.push(at);
            } else if git_dir_of_object(&at.path).is_some() && self.is_removed(&at) {
                self.plan.steps.remove(&at);
            }
        }
    }

    fn packed_id(&mut self, git_dir: TreePath, name: &Path) -> Option<&String> {
        let root = self.reader.root(git_dir.tree).ok()?;
        // A list that cannot be read is of no use to git either.
        let read = |dir: &TreePath| packed_refs(root, &dir.path).unwrap_or_default();
        self.packed
            .entry(git_dir)
            .or_insert_with_key(read)
            .get(name.to_str()?)
    }

    /// Finds the refs that the user's git has moved into `packed-refs`. Their files are gone, which
    /// is otherwise no conflict.
    fn check_packed_refs(&mut self) {
        for at in std::mem::take(&mut self.plan.removed_on_host) {
            let Some((git_dir, name)) =
                self.split(&at).filter(|(_, name)| name.starts_with("refs"))
            else {
                continue;
            };
            let Some(id) = self.packed_id(git_dir.clone(), name) else {
                continue;
            };
            let checksum = checksum_of_bytes(format!("{id}\n").as_bytes());
            let left = self.reader.entries(&at).last().and_then(|last| last.slot);
            let is_the_guests = left.is_some_and(|slot| slot.content_checksum == checksum);

            let log = git_dir.join(&Path::new("logs").join(name));
            let had_log = entry_at(self.reader.entries(&log), self.checkpoint)
                .is_some_and(|it| it.before.fingerprint.exists());
            if self.plan.steps.contains_key(&at) {
                if !is_the_guests {
                    self.add_conflict(at);
                }
            } else if had_log {
                // The ref was packed at the checkpoint too, in a file that the guest never changed.
                self.plan
                    .unrestorable
                    .push((at.clone(), Unrestorable::ChangedOnHost));
                self.add_conflict(at);
            }
        }
    }

    /// Finds the branches that would be removed although the user has checked them out since.
    fn check_current_branches(&mut self) {
        let removed = self
            .plan
            .steps
            .keys()
            .filter(|at| self.is_removed(at))
            .filter_map(|at| self.split(at));
        let git_dirs: BTreeSet<_> = removed
            .filter(|(_, name)| name.starts_with("refs/heads"))
            .map(|(dir, _)| dir)
            .collect();
        for git_dir in git_dirs {
            let Ok(root) = self.reader.root(git_dir.tree) else {
                continue;
            };
            let worktrees = git_dir.path.join("worktrees");
            let others = root
                .list(&worktrees)
                .unwrap_or_default()
                .into_iter()
                .map(|name| worktrees.join(name));
            for dir in others.chain([git_dir.path.clone()]) {
                let head = TreePath::new(git_dir.tree, dir.join("HEAD"));
                let text = root.read_small_file(&head.path).unwrap_or_default();
                let Some(name) = text
                    .strip_prefix(b"ref: ")
                    .map(|name| path_from_bytes(name.trim_ascii()))
                else {
                    continue;
                };
                // A branch without commits, which the guest's first commit has created, may go.
                let is_users = !self.plan.steps.contains_key(&head)
                    && self.reader.is_written_after(&head, self.checkpoint);
                let branch = git_dir.join(name);
                if is_users
                    && self.is_removed(&branch)
                    && self.packed_id(git_dir.clone(), name).is_none()
                {
                    self.add_conflict(branch);
                }
            }
        }
    }

    fn add_conflict(&mut self, at: TreePath) {
        if !self.force {
            self.plan.steps.remove(&at);
        }
        self.plan.conflicts.push(at);
    }

    /// Leaves alone each repository in which the user has changed anything that matters. Half of an
    /// `undo` could give it a `HEAD` without a branch. Deleted objects still come back.
    fn leave_conflicted_repositories(&mut self) {
        let conflicted: BTreeSet<_> = self
            .plan
            .conflicts
            .iter()
            .filter_map(|at| Some(self.split(at)?.0))
            .collect();
        for git_dir in conflicted {
            self.drop_steps_in(&git_dir, |at, wanted| {
                matches!(wanted, Wanted::Nothing) || git_dir_of_object(&at.path).is_none()
            });
            self.plan.kept_repositories.push(git_dir);
        }
    }
}

/// If `path` is a loose object, a part of a pack or an LFS object, returns its git directory.
fn git_dir_of_object(path: &Path) -> Option<&Path> {
    let is_hex = |name: &str, lengths: &[usize]| {
        lengths.contains(&name.len()) && name.bytes().all(|byte| byte.is_ascii_hexdigit())
    };
    let names: Vec<_> = path
        .iter()
        .rev()
        .take(5)
        .map(|name| name.to_str().unwrap_or_default())
        .collect();
    let depth = match names[..] {
        [name, "pack", "objects", ..] if name.starts_with("pack-") => 3,
        [rest, start, "objects", ..] if is_hex(start, &[2]) && is_hex(rest, &[38, 62]) => 3,
        [id, _, _, "objects", "lfs"] if is_hex(id, &[64]) => 5,
        _ => return None,
    };
    path.ancestors().nth(depth)
}
