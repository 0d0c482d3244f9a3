//! Brings the commits of a guest under review over to the host, as objects and refs.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::apply::Plan;
use super::scan::{Tree, too_much};
use super::staging::Step;
use super::{ApplyOptions, Held, Selection};
use crate::common::config::Role;
use crate::common::disk::{Version, digest, parent};
use crate::error::Context;
use crate::supervisor::git::{self, Refs, Scratch};
use crate::{Error, Result};

/// The ids that `apply` has brought over. The guest keeps its own refs, so that it can go on.
pub(super) const DELIVERED: &str = "delivered.json";
pub(super) type Delivered = BTreeMap<String, String>;

const MAX_MOVED: usize = 10_000;

/// A ref that the guest has moved.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HeldRef {
    /// The git directory: from the workspace, or absolute if it lies outside.
    pub repository: PathBuf,
    /// Its name beneath `refs/belljar/NAME/`: a branch's own, `tags/TAG`, `stash` or `HEAD`.
    pub name: String,
    /// The object that it names.
    pub id: String,
    pub(super) role: Role,
    pub(super) git_dir: PathBuf,
}

impl HeldRef {
    fn key(&self) -> String {
        digest(self.repository.join(&self.name).as_os_str().as_bytes())
    }
}

/// The name under which a ref comes over, if it does.
fn short_name(full: &str) -> Option<&str> {
    let name = full.strip_prefix("refs/")?;
    let Some(branch) = name.strip_prefix("heads/") else {
        return (name == "stash" || name.starts_with("tags/")).then_some(name);
    };
    let taken = ["HEAD", "heads", "stash", "tags"].map(Some);
    Some(if taken.contains(&branch.split('/').next()) {
        name
    } else {
        branch
    })
}

impl Tree {
    pub(super) fn host_refs(&self, git_dir: &Path) -> io::Result<Refs> {
        let mut refs = git::packed_refs(&self.view.host, git_dir)?;
        refs.extend(git::loose_refs(&self.view.host, git_dir)?);
        Ok(refs)
    }

    pub(super) fn guest_refs(&self, git_dir: &Path) -> io::Result<Refs> {
        let (store, view) = (self.store()?, &self.view);
        let mut refs = match view.find(&git_dir.join("packed-refs"))? {
            Some(entry) => git::packed_refs(view.root(entry.layer)?, git_dir)?,
            None => Refs::new(),
        };
        for (name, id) in git::loose_refs(&view.host, git_dir)? {
            if !store.is_marked(&git_dir.join(&name))? {
                refs.insert(name, id);
            }
        }
        refs.extend(git::loose_refs(&store.tree, git_dir)?);
        Ok(refs)
    }

    /// The content of a small file, as the guest sees it.
    pub(super) fn guest_text(&self, path: &Path) -> Option<Vec<u8>> {
        let entry = self.view.find(path).ok()??;
        self.view.root(entry.layer).ok()?.text(path)
    }

    /// The `HEAD` of the checkout that the guest worked in.
    pub(super) fn head_file(&self, git_dir: &Path) -> PathBuf {
        let config = &self.view.config;
        let outer = config.git.outer.as_ref();
        let outer = outer.filter(|_| config.role == Role::Git && git_dir.as_os_str().is_empty());
        outer.map_or(git_dir, |outer| &outer.head_dir).join("HEAD")
    }

    fn moved_refs(&self, git_dir: &Path) -> io::Result<Vec<(String, String)>> {
        let host = self.host_refs(git_dir)?;
        let guest = self.guest_refs(git_dir)?;
        let moved = guest
            .iter()
            .filter(|(name, id)| host.get(*name) != Some(id));
        let moved = moved.filter_map(|(name, id)| Some((short_name(name)?.into(), id.clone())));
        if moved.clone().nth(MAX_MOVED).is_some() {
            return Err(too_much(format_args!("{MAX_MOVED} refs")));
        }
        let head = self.head_file(git_dir);
        let detached = self
            .guest_text(&head)
            .filter(|text| Some(text) != self.view.host.text(&head).as_ref());
        let detached = detached.and_then(|text| git::object_id(&text));
        Ok(moved
            .chain(detached.map(|id| ("HEAD".into(), id)))
            .collect())
    }

    /// Adds the steps that write a loose ref, and the directories that it needs.
    fn plan_ref(
        &self,
        git_dir: &Path,
        name: &str,
        id: &str,
        plan: &mut Plan,
        planned: &mut HashSet<PathBuf>,
    ) -> io::Result<()> {
        let (host, role) = (&self.view.host, self.view.config.role);
        let (path, text) = (git_dir.join(name), format!("{id}\n").into_bytes());
        let way: Vec<_> = parent(&path).ancestors().collect();
        for dir in way.into_iter().rev() {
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
    /// The refs that the guest has moved in a tree's repositories, and that have not come over.
    pub(super) fn moved_refs(&self, tree: &Tree) -> Result<Vec<HeldRef>> {
        let mut refs = Vec::new();
        for git_dir in &tree.repositories {
            let moved = tree
                .moved_refs(git_dir)
                .context("read the refs in", &tree.absolute(git_dir))?;
            refs.extend(moved.into_iter().map(|(name, id)| HeldRef {
                repository: tree.shown_path(git_dir),
                name,
                id,
                role: tree.view.config.role,
                git_dir: git_dir.clone(),
            }));
        }
        let delivered = self
            .folder
            .read::<Delivered>(DELIVERED)?
            .unwrap_or_default();
        refs.retain(|held| delivered.get(&held.key()) != Some(&held.id));
        Ok(refs)
    }

    pub(super) fn record_delivered(&self, new: Delivered) -> Result<()> {
        if new.is_empty() {
            return Ok(());
        }
        let mut all = self
            .folder
            .read::<Delivered>(DELIVERED)?
            .unwrap_or_default();
        all.extend(new);
        self.folder.write(DELIVERED, &all, true)
    }

    /// Copies the objects that `refs` and the branch need, and adds the refs to `plan`. Objects
    /// that nothing names change nothing, so they can come ahead of it.
    pub(super) fn bring_commits(
        &self,
        options: &ApplyOptions,
        refs: &[HeldRef],
        selection: &Selection,
        plan: &mut Plan,
    ) -> Result<()> {
        let own = options
            .branch
            .as_ref()
            .map(|_| self.own_repository())
            .transpose()?;
        for tree in &self.trees {
            let role = tree.view.config.role;
            let refs: Vec<_> = refs.iter().filter(|held| held.role == role).collect();
            let own = own
                .as_ref()
                .filter(|(own, _)| *own == role)
                .map(|(_, dir)| dir);
            let git_dirs: BTreeSet<_> = refs.iter().map(|held| &held.git_dir).chain(own).collect();
            for git_dir in git_dirs {
                let place = tree.absolute(git_dir);
                let known = tree
                    .host_refs(git_dir)
                    .context("read the refs in", &place)?;
                let host = (&tree.view.host, tree.view.config.path.as_path());
                let held = &tree.store().context("open", self.folder.path())?.tree;
                let scratch =
                    Scratch::new(self.folder.path().join("scratch"), host, held, git_dir)?;

                let mut wanted = Refs::new();
                for held in refs.iter().filter(|held| held.git_dir == *git_dir) {
                    let name = format!("refs/belljar/{}/{}", options.name, held.name);
                    wanted.insert(check_ref(name, &known, true)?, held.id.clone());
                    plan.delivered.insert(held.key(), held.id.clone());
                }
                if let Some(branch) = options.branch.as_ref().filter(|_| own == Some(git_dir)) {
                    let name = check_ref(format!("refs/heads/{branch}"), &known, false)?;
                    let id = self.commit_work(&scratch, tree, git_dir, selection, &options.name)?;
                    wanted.insert(name, id);
                }
                let tips: Vec<_> = wanted.values().map(String::as_str).collect();
                scratch.deliver(&tips, known.values())?;
                let steps = plan.steps.iter().filter(|step| step.role == role);
                let mut planned = steps.map(|step| step.path.clone()).collect();
                for (name, id) in &wanted {
                    tree.plan_ref(git_dir, name, id, plan, &mut planned)
                        .context("write a ref in", &place)?;
                }
            }
        }
        Ok(())
    }
}

fn check_ref(name: String, known: &Refs, may_exist: bool) -> Result<String> {
    let above = name.match_indices('/').map(|(end, _)| &name[..end]);
    let mut clashing = above
        .chain((!may_exist).then_some(&*name))
        .filter(|other| known.contains_key(*other));
    // '0' is the character after '/'.
    let mut beneath = known
        .range(format!("{name}/")..format!("{name}0"))
        .map(|(other, _)| &**other);
    let problem = if !git::is_ref_name(&name)
        || name.starts_with("refs/heads/-")
        || name == "refs/heads/HEAD"
    {
        "git allows no such name. Choose another".into()
    } else if let Some(other) = clashing.next().or(beneath.next()) {
        format!("{other} exists. Choose another name, or delete that")
    } else {
        return Ok(name);
    };
    Err(Error::BadRef { name, problem })
}
