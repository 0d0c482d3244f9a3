//! Imports the commits that a guest made under `--review`, as git objects and refs.
//!
//! Under `--review` every write is *held*, even in `.git`: it goes to a *store* instead of the
//! host's files, until `belljar apply`. A `HeldTree` is one shared directory with its store.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::apply::Plan;
use super::scan::{HeldTree, limit_exceeded};
use super::staging::Step;
use super::{ApplyOptions, Held, Selection};
use crate::common::config::Role;
use crate::common::disk::{Version, digest, parent};
use crate::error::Context;
use crate::supervisor::git::{self, Refs, ScratchRepo};
use crate::{Error, Result};

/// The record of the refs that `apply` has imported, with their ids. It is needed because the
/// guest's refs stay in the store, so that the guest can go on using them.
pub(super) const IMPORTED_REFS_FILE: &str = "delivered.json";
pub(super) type ImportedRefs = BTreeMap<String, String>;

/// The limit on the moved refs in one repository.
const MAX_MOVED_REFS: usize = 10_000;

/// A ref that the guest has created or moved.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HeldRef {
    /// The git directory: relative to the workspace, or absolute if it is outside.
    pub repository: PathBuf,
    /// The ref's name under `refs/belljar/NAME/`: a branch name, `tags/TAG`, `stash`,
    /// `stashes/ID` or `HEAD`.
    pub name: String,
    /// The id of the object that the ref points to.
    pub id: String,
    pub(super) role: Role,
    pub(super) git_dir: PathBuf,
}

impl HeldRef {
    /// Returns the ref's key in the record of imported refs.
    fn key(&self) -> String {
        digest(self.repository.join(&self.name).as_os_str().as_bytes())
    }
}

/// Returns the name under which a ref is imported, or `None` if refs of its kind are not imported.
/// A branch keeps its `heads/` prefix only where its name would be ambiguous.
fn short_name(full: &str) -> Option<&str> {
    let name = full.strip_prefix("refs/")?;
    let Some(branch) = name.strip_prefix("heads/") else {
        return (name == "stash" || name.starts_with("tags/")).then_some(name);
    };
    let reserved = ["HEAD", "heads", "stash", "stashes", "tags"].map(Some);
    if reserved.contains(&branch.split('/').next()) {
        Some(name)
    } else {
        Some(branch)
    }
}

impl HeldTree {
    /// Returns the refs of `git_dir` on the host.
    pub(super) fn host_refs(&self, git_dir: &Path) -> io::Result<Refs> {
        let mut refs = git::packed_refs(&self.view.host, git_dir)?;
        refs.extend(git::loose_refs(&self.view.host, git_dir)?);
        Ok(refs)
    }

    /// Returns the refs of `git_dir` as the guest sees them.
    pub(super) fn guest_refs(&self, git_dir: &Path) -> io::Result<Refs> {
        let store = self.store()?;
        let view = &self.view;
        let mut refs = match view.find(&git_dir.join("packed-refs"))? {
            Some(entry) => git::packed_refs(view.root(entry.layer)?, git_dir)?,
            None => Refs::new(),
        };
        for (name, id) in git::loose_refs(&view.host, git_dir)? {
            if !store.has_whiteout(&git_dir.join(&name))? {
                refs.insert(name, id);
            }
        }
        refs.extend(git::loose_refs(&store.tree, git_dir)?);
        Ok(refs)
    }

    /// Reads a small file as the guest sees it. Returns `None` if it is missing or cannot be read.
    pub(super) fn read_guest_file(&self, path: &Path) -> Option<Vec<u8>> {
        let entry = self.view.find(path).ok()??;
        self.view.root(entry.layer).ok()?.read_small_file(path)
    }

    /// Returns the path of the `HEAD` file of the checkout that the guest worked in.
    pub(super) fn head_file(&self, git_dir: &Path) -> PathBuf {
        let config = &self.view.config;
        if let Some(outer) = &config.git.outer
            && config.role == Role::Git
            && git_dir.as_os_str().is_empty()
        {
            return outer.head_dir.join("HEAD");
        }
        git_dir.join("HEAD")
    }

    /// Returns the short name and id of each branch, tag, stash or detached `HEAD` that the guest
    /// has created or moved. Deleted refs are not listed. Fails if there are more than
    /// [`MAX_MOVED_REFS`].
    fn moved_refs(&self, git_dir: &Path) -> io::Result<Vec<(String, String)>> {
        let host = self.host_refs(git_dir)?;
        let guest = self.guest_refs(git_dir)?;
        let older_stashes = self.older_stashes(git_dir, guest.get("refs/stash"));
        let mut moved: Vec<_> = older_stashes
            .into_iter()
            .map(|id| (format!("stashes/{id:.12}"), id))
            .collect();
        for (name, id) in guest {
            if host.get(&name) != Some(&id)
                && let Some(name) = short_name(&name)
            {
                moved.push((name.into(), id));
            }
            if moved.len() > MAX_MOVED_REFS {
                return Err(limit_exceeded(format_args!("{MAX_MOVED_REFS} refs")));
            }
        }

        let head = self.head_file(git_dir);
        if let Some(text) = self.read_guest_file(&head)
            && self.view.host.read_small_file(&head).as_ref() != Some(&text)
            && let Some(id) = git::object_id(&text)
        {
            moved.push(("HEAD".into(), id));
        }
        Ok(moved)
    }

    /// Returns the ids of the stashes that the guest has made, except `top`. Only the stash's reflog
    /// names those.
    fn older_stashes(&self, git_dir: &Path, top: Option<&String>) -> BTreeSet<String> {
        let log = git_dir.join("logs/refs/stash");
        // A line of a reflog starts with the old id and the new one.
        let ids = |text: Option<Vec<u8>>| -> BTreeSet<String> {
            let text = text.unwrap_or_default();
            let lines = text.split(|&byte| byte == b'\n');
            let new_ids = lines.filter_map(|line| line.split(|&byte| byte == b' ').nth(1));
            new_ids.filter_map(git::object_id).collect()
        };
        let on_host = ids(self.view.host.read_small_file(&log));
        let mut stashes = ids(self.read_guest_file(&log));
        stashes.retain(|id| Some(id) != top && !on_host.contains(id));
        stashes
    }

    /// Adds the steps that write a loose ref and create its parent directories. Also adds `name` to
    /// the plan's list of refs. `planned` has the paths that need no further step, and gains the
    /// parents.
    fn plan_ref(
        &self,
        git_dir: &Path,
        name: &str,
        id: &str,
        plan: &mut Plan,
        planned: &mut HashSet<PathBuf>,
    ) -> io::Result<()> {
        let host = &self.view.host;
        let role = self.view.config.role;
        let path = git_dir.join(name);
        let text = format!("{id}\n").into_bytes();
        let parents: Vec<_> = parent(&path).ancestors().collect();
        for dir in parents.into_iter().rev() {
            if planned.insert(dir.into()) && !host.has_dir(dir)? {
                plan.steps.push(Step {
                    role,
                    path: dir.into(),
                    before: None,
                    after: Some(Version::DIRECTORY),
                    text: None,
                });
            }
        }
        plan.steps.push(Step {
            role,
            before: Version::at(host, &path)?,
            path,
            after: Some(Version::of_text(&text, 0o644)),
            text: Some(text),
        });
        plan.refs.push(name.into());
        Ok(())
    }
}

impl Held {
    /// Returns the refs that the guest has moved in a tree's repositories, except those that are
    /// already imported.
    pub(super) fn moved_refs(&self, tree: &HeldTree) -> Result<Vec<HeldRef>> {
        let mut refs = Vec::new();
        for git_dir in &tree.repositories {
            let moved = tree
                .moved_refs(git_dir)
                .context("read the refs in", &tree.absolute(git_dir))?;
            refs.extend(moved.into_iter().map(|(name, id)| HeldRef {
                repository: tree.display_path(git_dir),
                name,
                id,
                role: tree.view.config.role,
                git_dir: git_dir.clone(),
            }));
        }
        let imported = self
            .held_dir
            .read::<ImportedRefs>(IMPORTED_REFS_FILE)?
            .unwrap_or_default();
        refs.retain(|held| imported.get(&held.key()) != Some(&held.id));
        Ok(refs)
    }

    /// Adds `new` to the record of imported refs.
    pub(super) fn record_imported(&self, new: ImportedRefs) -> Result<()> {
        if new.is_empty() {
            return Ok(());
        }
        let mut all = self
            .held_dir
            .read::<ImportedRefs>(IMPORTED_REFS_FILE)?
            .unwrap_or_default();
        all.extend(new);
        self.held_dir.write(IMPORTED_REFS_FILE, &all, true)
    }

    /// Copies the objects of `refs` into the host's repositories, and extends `plan` with the steps
    /// that write the refs. If `options` asks for a branch, also commits the selected changes for
    /// it. Fails if a ref's name is invalid or taken. Objects that no ref names have no effect, so
    /// it is safe to copy them before the plan runs.
    pub(super) fn import_commits(
        &self,
        options: &ApplyOptions,
        refs: &[HeldRef],
        selection: &Selection,
        plan: &mut Plan,
    ) -> Result<()> {
        let branch_repository = match options.branch {
            Some(_) => Some(self.workspace_repository()?),
            None => None,
        };
        for tree in &self.trees {
            let role = tree.view.config.role;
            let refs: Vec<_> = refs.iter().filter(|held| held.role == role).collect();
            // The repository in this tree that gets the new branch, if any.
            let branch_repository = match &branch_repository {
                Some((own_role, dir)) if *own_role == role => Some(dir),
                _ => None,
            };
            let git_dirs: BTreeSet<_> = refs
                .iter()
                .map(|held| &held.git_dir)
                .chain(branch_repository)
                .collect();
            for git_dir in git_dirs {
                let git_path = tree.absolute(git_dir);
                let known = tree
                    .host_refs(git_dir)
                    .context("read the refs in", &git_path)?;
                let held = &tree.store().context("open", self.held_dir.path())?.tree;
                let scratch = ScratchRepo::new(
                    self.held_dir.path().join("scratch"),
                    &tree.view.host,
                    &tree.view.config.path,
                    Some(held),
                    git_dir,
                )?;

                let mut wanted = Refs::new();
                for held in refs.iter().filter(|held| held.git_dir == *git_dir) {
                    let name = format!("refs/belljar/{}/{}", options.name, held.name);
                    wanted.insert(check_ref(name, &known, true)?, held.id.clone());
                    plan.imported.insert(held.key(), held.id.clone());
                }
                if let Some(branch) = &options.branch
                    && branch_repository == Some(git_dir)
                {
                    let name = check_ref(format!("refs/heads/{branch}"), &known, false)?;
                    let id =
                        self.commit_changes(&scratch, tree, git_dir, selection, &options.name)?;
                    wanted.insert(name, id);
                }

                let tips: Vec<_> = wanted.values().map(String::as_str).collect();
                scratch.import_to_host(&tips, known.values())?;

                let steps = plan.steps.iter().filter(|step| step.role == role);
                let mut planned = steps.map(|step| step.path.clone()).collect();
                for (name, id) in &wanted {
                    tree.plan_ref(git_dir, name, id, plan, &mut planned)
                        .context("write a ref in", &git_path)?;
                }
            }
        }
        Ok(())
    }
}

/// Returns `name` if a ref with that name can be written. Fails if the name is invalid or clashes
/// with a ref in `known`. `may_exist` allows overwriting a ref with the same name.
fn check_ref(name: String, known: &Refs, may_exist: bool) -> Result<String> {
    let problem = if !git::is_ref_name(&name)
        || name.starts_with("refs/heads/-")
        || name == "refs/heads/HEAD"
    {
        "git does not allow that name. Choose another".into()
    } else if let Some(other) = find_clash(&name, known, may_exist) {
        format!("{other} exists. Choose another name, or delete that")
    } else {
        return Ok(name);
    };
    Err(Error::BadRef { name, problem })
}

/// Returns a ref in `known` that prevents creating `name`. Refs are files, so `a` and `a/b` cannot
/// both exist.
fn find_clash<'a>(name: &'a str, known: &'a Refs, may_exist: bool) -> Option<&'a str> {
    let mut parents = name.match_indices('/').map(|(end, _)| &name[..end]);
    if let Some(parent) = parents.find(|parent| known.contains_key(*parent)) {
        return Some(parent);
    }
    if !may_exist && known.contains_key(name) {
        return Some(name);
    }
    // '0' is the character after '/', so this range has the names that start with `name/`.
    let (child, _) = known.range(format!("{name}/")..format!("{name}0")).next()?;
    Some(child)
}
