//! Moves the host's branch to the commit that a guest under `--review` has checked out.
//!
//! `apply` has already put that commit's files into the checkout, so `git merge --ff-only` would
//! refuse to overwrite them. What is left to move is the index and the branch. Git computes the new
//! index in a *scratch* repository, so it runs no program that the workspace names, and this module
//! installs the result under git's own lock files.
//!
//! The index goes first. If the command is killed in between, running it again moves the branch.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use rustix::fs::RenameFlags;
use rustix::io::Errno;
use tracing::{debug, warn};

use super::scan::HeldTree;
use super::{Held, HeldRef};
use crate::common::disk::{RootDir, SAFE_MODE, TempFile, copy_data, is_errno, parent};
use crate::common::git::{head_branch, lock_path};
use crate::error::Context;
use crate::supervisor::git::{self, Refs, ScratchRepo};
use crate::{Error, Result};

/// How long to wait for a git lock. An editor runs `git status` as soon as files change.
const GIT_LOCK_TIMEOUT: Duration = Duration::from_secs(2);

/// The host's checked-out branch, where the guest has commits that the branch lacks.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Branch {
    /// The branch's name, without `refs/heads/`.
    pub name: String,
    /// The id of the commit that the guest has checked out.
    pub target: String,
    /// How the two relate.
    pub state: BranchState,
}

/// How the host's branch relates to the guest's commit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BranchState {
    /// The branch can be fast-forwarded.
    Behind,
    /// The branch has commits that the guest lacks, too.
    Diverged,
    /// The branch has just been fast-forwarded.
    FastForwarded,
}

/// One of git's lock files. It is removed on drop, unless it was committed.
struct GitLock<'a> {
    host: &'a RootDir,
    /// The file that is locked. `None` once the lock has replaced it.
    path: Option<PathBuf>,
    file: File,
}

impl<'a> GitLock<'a> {
    /// Locks `path`, and waits a little if git has it locked.
    fn take(tree: &'a HeldTree, path: PathBuf) -> Result<Self> {
        let host = &tree.view.host;
        let lock = lock_path(&path);
        let started = Instant::now();
        let file = loop {
            match host.create(&lock, 0o666) {
                Err(error)
                    if is_errno(&error, Errno::EXIST) && started.elapsed() < GIT_LOCK_TIMEOUT =>
                {
                    std::thread::sleep(Duration::from_millis(20));
                }
                other => break other.context("create", &tree.absolute(&lock))?,
            }
        };
        let path = Some(path);
        Ok(Self { host, path, file })
    }

    /// Replaces the locked file with what was written to the lock.
    fn commit(mut self) -> io::Result<()> {
        self.file.sync_all()?;
        if let Some(path) = &self.path {
            let flags = RenameFlags::empty();
            self.host.rename(&lock_path(path), self.host, path, flags)?;
        }
        self.path = None;
        Ok(())
    }
}

impl Drop for GitLock<'_> {
    fn drop(&mut self) {
        if let Some(path) = &self.path
            && let Err(error) = self.host.remove(&lock_path(path), false)
        {
            warn!(%error, ?path, "cannot remove a git lock file");
        }
    }
}

/// A move of the host's branch that has been worked out, but not made.
struct FastForward<'a> {
    tree: &'a HeldTree,
    scratch: ScratchRepo,
    git_dir: PathBuf,
    /// The directory that has the checkout's `HEAD` and index.
    head_dir: PathBuf,
    /// The branch's full name.
    name: String,
    /// The branch's commit. `None` if it has none yet.
    from: Option<String>,
    to: String,
    has_diverged: bool,
}

fn refuse<T>(problem: impl Into<String>) -> Result<T> {
    let problem = problem.into();
    Err(Error::NoFastForward { problem })
}

/// Returns the name of the branch in the `HEAD` file `text`, unless it is detached.
fn branch_name(text: &[u8]) -> Option<&str> {
    let name = head_branch(text)?.to_str()?;
    (name.starts_with("refs/heads/") && git::is_ref_name(name)).then_some(name)
}

/// Returns the id of the commit that the `HEAD` file `text` leads to.
fn head_commit(text: &[u8], refs: &Refs) -> Option<String> {
    match branch_name(text) {
        Some(name) => refs.get(name).cloned(),
        None => git::object_id(text),
    }
}

impl Held {
    /// Fails if the branch could not be fast-forwarded once `importing` have been imported. Their
    /// objects must be on the host already.
    pub(super) fn check_fast_forward(&self, importing: &[HeldRef]) -> Result<()> {
        match self.plan_fast_forward(importing)? {
            Some(plan) => plan.build_index().map(drop),
            None => Ok(()),
        }
    }

    /// Fast-forwards the branch. Returns `None` if it has all of the guest's commits.
    pub(super) fn fast_forward(&self) -> Result<Option<Branch>> {
        let Some(plan) = self.plan_fast_forward(&[])? else {
            return Ok(None);
        };
        plan.run()?;
        Ok(Some(plan.describe(BranchState::FastForwarded)))
    }

    /// Compares the branch with the guest's commit, in order to advise the user. Returns `None` if
    /// the branch has all of the guest's commits, or if they cannot be compared.
    pub(super) fn compare_branch(&self) -> Option<Branch> {
        let plan = self.plan_fast_forward(&[]).inspect_err(|error| {
            debug!(code = error.code(), "cannot compare the host's branch");
        });
        let plan = plan.ok()??;
        Some(plan.describe(if plan.has_diverged {
            BranchState::Diverged
        } else {
            BranchState::Behind
        }))
    }

    fn plan_fast_forward(&self, importing: &[HeldRef]) -> Result<Option<FastForward<'_>>> {
        let (role, git_dir) = match self.workspace_repository() {
            Err(Error::NoRepository { .. }) => return refuse("the workspace has no repository"),
            other => other?,
        };
        let tree = self.tree(role)?;
        let host = &tree.view.host;
        let git_path = tree.absolute(&git_dir);
        let host_refs = tree.host_refs(&git_dir);
        let host_refs = host_refs.context("read the refs in", &git_path)?;
        let guest_refs = tree.guest_refs(&git_dir);
        let guest_refs = guest_refs.context("read the refs in", &git_path)?;

        let head = tree.head_file(&git_dir);
        let host_head = host.read_small_file(&head).unwrap_or_default();
        let guest_head = tree.read_guest_file(&head).unwrap_or_default();
        let from = head_commit(&host_head, &host_refs);
        let to = head_commit(&guest_head, &guest_refs);
        let Some(to) = to.filter(|to| Some(to) != from.as_ref()) else {
            return Ok(None);
        };
        let Some(name) = branch_name(&host_head) else {
            return refuse("the checkout is not on a branch");
        };
        let importing = importing.iter().map(|held| &held.id);
        if !host_refs.values().chain(importing).any(|id| *id == to) {
            return refuse("no branch or imported ref names the guest's commit");
        }

        // Without the guest's objects, git reads only those that the import has checked.
        let dir = self.held_dir.path().join("scratch");
        let scratch = ScratchRepo::new(dir, host, &tree.view.config.path, None, &git_dir)?;
        if scratch.run_for_line(&["cat-file", "-t", &to])? != "commit" {
            return refuse("the guest's HEAD is not a commit");
        }
        let mut has_diverged = false;
        if let Some(from) = &from {
            let range = format!("{from}...{to}");
            let counts = scratch.run_for_line(&["rev-list", "--count", "--left-right", &range])?;
            if counts.ends_with("\t0") {
                return Ok(None);
            }
            has_diverged = !counts.starts_with("0\t");
        }
        Ok(Some(FastForward {
            tree,
            scratch,
            git_dir,
            head_dir: parent(&head).into(),
            name: name.into(),
            from,
            to,
            has_diverged,
        }))
    }
}

impl FastForward<'_> {
    fn describe(&self, state: BranchState) -> Branch {
        let name = self.name.strip_prefix("refs/heads/").unwrap_or(&self.name);
        Branch {
            name: name.into(),
            target: self.to.clone(),
            state,
        }
    }

    /// Computes the index for the new commit, with the changes that the user has staged, and returns
    /// it open. Fails if the branch must not move.
    fn build_index(&self) -> Result<File> {
        let host = &self.tree.view.host;
        let head_path = self.tree.absolute(&self.head_dir);
        if self.has_diverged {
            return refuse("it has commits that the guest lacks");
        }
        for name in [
            "MERGE_HEAD",
            "CHERRY_PICK_HEAD",
            "REVERT_HEAD",
            "rebase-apply",
        ] {
            let found = host.stat(&self.head_dir.join(name));
            if found.context("read", &head_path)?.is_some() {
                return refuse("a git command in the checkout is unfinished");
            }
        }

        let copy_index = || -> io::Result<_> {
            for name in host.list(&self.head_dir)? {
                if name == "index" || name.as_bytes().starts_with(b"sharedindex.") {
                    let source = host.open_regular(&self.head_dir.join(&name))?;
                    copy_data(&source, &File::create(self.scratch.dir().join(name))?)?;
                }
            }
            Ok(())
        };
        copy_index().context("read git's index in", &head_path)?;

        let from = match &self.from {
            Some(from) => from.clone(),
            None => self.scratch.run_for_line(&["mktree"])?,
        };
        let merge = ["read-tree", "-i", "-m", &from, &self.to];
        match self.scratch.run(&merge, &[]) {
            Err(Error::Git { message, .. }) => {
                return refuse(format!(
                    "the staged changes do not fit, and git said {message:?}"
                ));
            }
            other => other?,
        };
        let index = self.scratch.dir().join("index");
        fs::File::open(&index).context("read", &index)
    }

    /// Replaces the index, and then moves the branch.
    fn run(&self) -> Result<()> {
        let tree = self.tree;
        let host = &tree.view.host;
        let git_path = tree.absolute(&self.git_dir);
        let index = self.head_dir.join("index");
        let branch = self.git_dir.join(&self.name);

        // A packed branch may have no directory.
        let dirs: Vec<_> = parent(&branch).ancestors().collect();
        for dir in dirs.into_iter().rev() {
            if !host.has_dir(dir).context("read", &git_path)? {
                host.make_dir(dir, 0o777).context("write in", &git_path)?;
            }
        }
        let index_lock = GitLock::take(tree, index.clone())?;
        let mut branch_lock = GitLock::take(tree, branch)?;
        let refs = tree.host_refs(&self.git_dir);
        let refs = refs.context("read the refs in", &git_path)?;
        let head = host.read_small_file(&self.head_dir.join("HEAD"));
        if refs.get(&self.name) != self.from.as_ref()
            || head.as_deref().and_then(branch_name) != Some(&self.name)
        {
            return refuse("git has just changed the checkout");
        }

        let new_index = self.build_index()?;
        let install = || {
            copy_data(&new_index, &index_lock.file)?;
            // Git rereads each file that is not older than the index. A later time would hide an
            // edit that was made in the same instant as the old index.
            if let Some(old) = host.stat(&index)? {
                index_lock.file.set_modified(old.modified()?)?;
            }
            writeln!(branch_lock.file, "{}", self.to)?;
            index_lock.commit()?;
            self.append_to_reflog(&self.git_dir.join("logs").join(&self.name))?;
            self.append_to_reflog(&self.head_dir.join("logs/HEAD"))?;
            branch_lock.commit()
        };
        install().context("move the branch in", &git_path)
    }

    /// Adds the move to the reflog at `path`, if there is one.
    fn append_to_reflog(&self, path: &Path) -> io::Result<()> {
        let host = &self.tree.view.host;
        let Some(meta) = host.stat(path)?.filter(|meta| meta.is_file()) else {
            return Ok(());
        };
        let temp_file = TempFile::new(host, parent(path));
        let mut log = temp_file.write(&[], meta.mode() & SAFE_MODE)?;
        io::copy(&mut host.open_regular(path)?, &mut log)?;
        let no_id = "0".repeat(self.to.len());
        let from = self.from.as_ref().unwrap_or(&no_id);
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        writeln!(
            log,
            "{from} {} belljar <belljar@localhost> {} +0000\tbelljar apply: fast-forward",
            self.to,
            now.as_secs()
        )?;
        temp_file.persist(host, path)
    }
}
