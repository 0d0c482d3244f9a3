//! Applies harmless changes to git's config, pointer files and rebase plans at once, without review.
//!
//! These files are *held*, because they can make the host's git run a program: the guest writes a
//! copy in a store, which waits for the user's review and `belljar apply`. A *whiteout* in the
//! store hides the host's file and records the version that the guest started from. But everyday
//! commands such as `git clone` and `git worktree add` write these files too. A pointer file is one
//! that tells git where another directory is: a `.git` file, `commondir` or `gitdir`.

use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use belljar_policy::paths::{Disposition, Followed, GIT_SEQUENCE_DIRS, Kind, Reason};
use rustix::fs::{OFlags, RenameFlags};
use rustix::io::Errno;
use tracing::debug;

use super::ServedView;
use super::harmless::is_harmless;
use crate::common::disk::{MAX_TEXT_BYTES, SAFE_MODE, TempFile, Version, fail, is_errno, parent};
use crate::common::git::{self, Config, Edit, sequence};
use crate::common::other_checkouts::OtherCheckouts;
use crate::common::view::{Entry, Layer};

/// The size limit of a config after an automatic edit. It is far below the largest config whose
/// references the next run can follow.
const MAX_APPLIED_CONFIG_BYTES: usize = 128 << 10;

/// The result of applying a config's harmless keys to the host.
struct ConfigUpdate {
    /// The edits that were applied.
    edits: Vec<Edit>,
    /// Whether nothing of the guest's change is left to hold.
    is_complete: bool,
    /// Whether the host had no such config before.
    is_new: bool,
}

impl ServedView {
    /// Returns the reason of the default rule that holds `entry`. Returns `None` unless the entry
    /// is a regular file and that rule is the only thing that holds it.
    fn sole_hold_reason(&self, entry: &Entry) -> Option<Reason> {
        if !entry.meta.is_file() || self.config.review {
            return None;
        }
        self.rules.decision(entry.scope).reason
    }

    /// Applies the harmless part of the held file at `path`, which the guest has finished writing.
    /// Does nothing unless the file is one of git's that only a default rule holds.
    /// If this fails, the file stays held.
    pub(super) fn auto_apply(&mut self, path: &Path, entry: &Entry) -> io::Result<()> {
        match self.sole_hold_reason(entry) {
            Some(Reason::GitConfig) => self.auto_apply_config(path, entry.meta.mode()),
            Some(Reason::GitPointer) => self.auto_apply_pointer(path, entry.meta.mode()),
            Some(Reason::GitSequence) => self.auto_apply_sequence(path, entry.meta.mode()),
            _ => Ok(()),
        }
    }

    /// Returns whether the host's git file at `path` can be removed without review, because the
    /// guest could also have created that file without review, or git does less without it.
    pub(super) fn may_remove_without_review(&self, path: &Path, entry: &Entry) -> bool {
        if entry.layer != Layer::Host {
            return false;
        }
        match self.sole_hold_reason(entry) {
            Some(Reason::GitConfig) => self.is_harmless_guest_config(path),
            Some(Reason::GitSequence) => self.sequence_file_name(path).is_some(),
            // Without its own `.git` file the workspace would no longer be a checkout.
            Some(Reason::GitPointer) if path != Path::new(".git") => {
                let text = self.host.read_small_file(path);
                text.is_some_and(|text| self.is_harmless_pointer(path, &text))
            }
            _ => false,
        }
    }

    /// Returns whether the host's file at `old` is a config that the guest created, and could also
    /// create at `new` without review.
    pub(super) fn is_movable_guest_config(&self, old: &Path, new: &Path) -> io::Result<bool> {
        let decision = self.rules.decide(new, false);
        let config = self
            .host
            .read_small_file(old)
            .and_then(|text| Config::parse(&text));
        Ok(self.is_harmless_guest_config(old)
            && decision.reason == Some(Reason::GitConfig)
            && config.is_some_and(|config| config.last("core", "worktree").is_none())
            && !self.store(Layer::Held)?.has_whiteout(old)?)
    }

    /// Returns whether the guest created the host's config at `path`, and it still has only
    /// harmless keys.
    fn is_harmless_guest_config(&self, path: &Path) -> bool {
        if !self.guest_configs.contains(path) {
            return false;
        }
        let Some(config) = self
            .host
            .read_small_file(path)
            .and_then(|text| Config::parse(&text))
        else {
            return false;
        };
        let empty = Config::default();
        let edits = config.edits_since(&empty);
        // A clone sets its remote while it has none, and then has a branch track that remote.
        edits.iter().all(|edit| {
            self.is_harmless_edit(path, edit, &empty) || self.is_harmless_edit(path, edit, &config)
        })
    }

    /// Applies the harmless keys of the held config at `path` to the host's config. If that covers
    /// the guest's whole change, the file is no longer held. Skips the keys that the host has
    /// changed too. Fails if git has locked the host's config, or if a config cannot be parsed.
    ///
    /// The guest's bytes never reach the host: the keys are parsed and written out again. So a file
    /// that git would parse differently from this crate can do no harm.
    fn auto_apply_config(&mut self, path: &Path, mode: u32) -> io::Result<()> {
        let store = self.store(Layer::Held)?;
        let parse = |text: &[u8]| Config::parse(text).ok_or(Errno::INVAL);
        let guest = parse(&store.tree.read(path, MAX_TEXT_BYTES)?)?;
        let whiteout = store.whiteout(path);
        let base = parse(whiteout.as_ref().map_or(&[], |whiteout| &whiteout.text))?;

        // Update the file as git does: create the lock file, write it, and rename it into place.
        let lock = git::lock_path(path);
        let host_mode = self
            .host
            .stat(path)?
            .map_or(mode & 0o666, |meta| meta.mode());
        let mut lock_file = self.host.create(&lock, host_mode & SAFE_MODE)?;
        let mut update_host = || {
            let on_host = self.host.stat(path)?;
            let host = match &on_host {
                Some(_) => parse(&self.host.read(path, MAX_TEXT_BYTES)?)?,
                None if whiteout.is_none() => Config::default(),
                None => return fail(Errno::NOENT),
            };

            let mut edits = guest.edits_since(&base);
            let requested = edits.len();
            edits.retain(|e| {
                !host.conflicts_with(e, &base) && self.is_harmless_edit(path, e, &host)
            });
            if !edits.is_empty() {
                let edited = host.edited(&edits).ok_or(Errno::INVAL)?;
                if edited.text().len() > MAX_APPLIED_CONFIG_BYTES {
                    return fail(Errno::INVAL);
                }
                lock_file.write_all(edited.text())?;
                self.host
                    .rename(&lock, &self.host, path, RenameFlags::empty())?;
            }

            let is_complete = edits.len() == requested
                && guest.comments() == base.comments()
                && (host_mode ^ mode) & SAFE_MODE == 0
                && (on_host.is_some() || requested > 0);
            Ok(ConfigUpdate {
                edits,
                is_complete,
                is_new: on_host.is_none(),
            })
        };
        let update = update_host();
        let is_lock_renamed = update.as_ref().is_ok_and(|update| !update.edits.is_empty());
        if !is_lock_renamed {
            self.host.remove(&lock, false)?;
        }

        let ConfigUpdate {
            edits,
            is_complete,
            is_new,
        } = update?;
        debug!(
            ?path,
            keys = edits.len(),
            is_complete,
            "applied harmless git config keys"
        );
        if is_complete {
            self.drop_held_copy(path)?;
        } else if !edits.is_empty() {
            // The keys that are still held are now relative to the edited config.
            let base = base.edited(&edits).ok_or(Errno::INVAL)?;
            let version = Version::of_text(base.text(), host_mode);
            store
                .prepare_whiteout(path, version, base.text())?
                .commit()?;
        }

        if is_new && !edits.is_empty() {
            self.guest_configs.insert(path.into());
        }
        for edit in edits
            .iter()
            .filter(|edit| edit.key.is_named("core", "worktree"))
        {
            if let Some(checkout) = self.submodule_checkout(path, edit) {
                self.rules.follow(&checkout, Followed::Way);
            }
        }
        Ok(())
    }

    /// Returns whether `edit` may be applied without review to `host`, which is the config at
    /// `path`.
    fn is_harmless_edit(&self, path: &Path, edit: &Edit, host: &Config) -> bool {
        if edit.key.is_named("core", "worktree") {
            return self.has_room_to_follow() && self.submodule_checkout(path, edit).is_some();
        }
        // All checkouts share the config, so `git submodule deinit` would reach the others too.
        let has_no_others = || {
            let others = OtherCheckouts(self).list(parent(path));
            others.is_ok_and(|others| others.is_empty())
        };
        let removes_submodule = edit.key.section.name == "submodule" && edit.values.is_empty();
        is_harmless(edit, host) && (!removes_submodule || has_no_others())
    }

    /// Returns the directory that an edit of a submodule's `core.worktree` names. The host's git
    /// writes files there, so this returns `None` unless it is an ordinary shared directory within
    /// the superproject, reached without a symlink.
    fn submodule_checkout(&self, config: &Path, edit: &Edit) -> Option<PathBuf> {
        let [Some(value)] = edit.values.as_slice() else {
            return None;
        };
        let superproject: PathBuf = config.iter().take_while(|name| *name != ".git").collect();
        if !config.starts_with(superproject.join(".git/modules")) {
            return None;
        }
        let target = self.absolute_target(parent(config), git::path_from_bytes(value))?;
        let target = target.strip_prefix(&self.config.path).ok()?;

        let scope = self.rules.scope(target, Kind::Directory);
        let is_ordinary = target.starts_with(&superproject)
            && target != superproject
            && !scope.in_git_dir()
            && self.rules.decision(scope).disposition == Disposition::Share;
        let opened = self.host.open(target, OFlags::PATH);
        let is_dir_or_missing = match opened.and_then(|file| file.metadata()) {
            Ok(meta) => meta.is_dir(),
            Err(error) => is_errno(&error, Errno::NOENT),
        };
        (is_ordinary && is_dir_or_missing).then(|| target.into())
    }

    /// Applies the held pointer file at `path` if it is harmless and the host has not changed it,
    /// and then guards the paths that its repository refers to. Otherwise the file stays held.
    fn auto_apply_pointer(&mut self, path: &Path, mode: u32) -> io::Result<()> {
        let store = self.store(Layer::Held)?;
        let text = store.tree.read(path, MAX_TEXT_BYTES)?;
        let base = store.whiteout(path).map(|whiteout| whiteout.base);
        let on_host = Version::at(&self.host, path)?;
        if on_host != base
            || base.is_some_and(|base| !base.is_regular() || path == Path::new(".git"))
            || !self.is_harmless_pointer(path, &text)
        {
            return Ok(());
        }

        let mut followed = Vec::new();
        if path.ends_with(".git") {
            // The repository may look for hooks in its new checkout. Keep the pointer held if the
            // guest could already have written something there.
            let mut follower = self.follower();
            follower.follow_pointer(parent(path), &text);
            followed = follower.finish()?;
            if !self.has_room_to_follow() {
                return Ok(());
            }
            for (target, what) in &followed {
                let unguarded = self.disposition(target, Kind::File) == Disposition::Share;
                let present = self.host.stat(target)?;
                let is_symlink = present.as_ref().is_some_and(|meta| meta.is_symlink());
                if unguarded && present.is_some() && (*what == Followed::Target || is_symlink) {
                    return Ok(());
                }
            }
        }

        let temp_file = TempFile::new(&self.host, parent(path));
        temp_file.write(&text, mode & 0o666)?;
        temp_file.persist(&self.host, path)?;
        self.drop_held_copy(path)?;

        debug!(?path, "applied a harmless git pointer file");
        for (target, what) in followed {
            self.rules.follow(&target, what);
        }
        Ok(())
    }

    /// Returns whether a pointer file with the content `text` keeps git within directories whose
    /// config and hooks the guest cannot change without review.
    fn is_harmless_pointer(&self, path: &Path, text: &[u8]) -> bool {
        let dir = parent(path);
        let in_worktree_dir = parent(dir).ends_with("worktrees");
        let line = text.strip_suffix(b"\n").unwrap_or(text);
        if line.iter().any(u8::is_ascii_control) || line.ends_with(b" ") {
            return false;
        }

        if path.ends_with("commondir") {
            return in_worktree_dir && line == b"../.." && self.is_git_dir(parent(parent(dir)));
        }
        if path.ends_with("gitdir") {
            let target = self.absolute_target(dir, git::path_from_bytes(line));
            let inside =
                |t: PathBuf| t.ends_with(".git") && t.starts_with(&self.config.git.workspace);
            return in_worktree_dir && target.is_some_and(inside);
        }

        if !path.ends_with(".git") {
            return false;
        }
        let target = line.strip_prefix(b"gitdir: ");
        let Some(target) =
            target.and_then(|to| self.absolute_target(dir, git::path_from_bytes(to)))
        else {
            return false;
        };
        let outer = self.config.git.outer.as_ref();
        if let Some(relative) = outer.and_then(|outer| target.strip_prefix(&outer.path).ok()) {
            let is_worktree = relative.starts_with("worktrees") && relative.iter().count() == 2;
            return is_worktree || relative.starts_with("modules");
        }
        // A directory that cannot be examined counts as missing, so the pointer stays held.
        target
            .strip_prefix(&self.config.path)
            .is_ok_and(|relative| {
                relative.iter().any(|name| name == ".git")
                    && self.is_git_dir(relative)
                    && self.host.has_dir(relative).unwrap_or(false)
            })
    }

    /// Returns the name of the file at `path`, if it is part of an unfinished rebase or the like.
    /// That is not so in the repository of a submodule that is called `sequencer`.
    fn sequence_file_name<'a>(&self, path: &'a Path) -> Option<&'a str> {
        let dir = parent(path);
        let is_repository = !matches!(self.host.stat(&dir.join("objects")), Ok(None));
        if is_repository || !GIT_SEQUENCE_DIRS.iter().any(|name| dir.ends_with(name)) {
            return None;
        }
        path.file_name()?.to_str()
    }

    /// Applies the held plan or options at `path`, of a rebase or the like, if they are harmless.
    ///
    /// If a plan stays held, the host's older one is removed, since `git rebase --continue` would
    /// repeat the steps that the guest has taken since.
    fn auto_apply_sequence(&mut self, path: &Path, mode: u32) -> io::Result<()> {
        let Some(name) = self.sequence_file_name(path) else {
            return Ok(());
        };
        let store = self.store(Layer::Held)?;
        // A file that is too large to check stays held.
        let text = store.tree.read_small_file(path);
        if let Some(text) = text.filter(|text| sequence::is_harmless(name, text)) {
            let temp_file = TempFile::new(&self.host, parent(path));
            temp_file.write(&text, mode & 0o666)?;
            temp_file.persist(&self.host, path)?;
            return self.drop_held_copy(path);
        }
        if sequence::is_plan(name) && self.host.stat(path)?.is_some() {
            self.host.remove(path, false)?;
            store.remove_whiteout(path)?;
        }
        Ok(())
    }

    /// Returns whether the rules guard `dir` as a git directory.
    fn is_git_dir(&self, dir: &Path) -> bool {
        let guard = |name| self.rules.scope(&dir.join(name), Kind::File).guard();
        guard("config") == Some(Reason::GitConfig) && guard("hooks/x") == Some(Reason::GitHook)
    }

    /// Returns the absolute path of `target`, which is relative to `dir`. Does not look at the
    /// disk, and so returns `None` if a `..` follows a name, because that name could be a symlink.
    fn absolute_target(&self, dir: &Path, target: &Path) -> Option<PathBuf> {
        let mut result = self.config.path.join(dir);
        let mut has_seen_name = false;
        for component in target.components() {
            match component {
                Component::ParentDir if has_seen_name || !result.pop() => return None,
                Component::ParentDir | Component::CurDir => {}
                other => {
                    result.push(other);
                    has_seen_name = true;
                }
            }
        }
        Some(result)
    }

    /// Drops the held copy of `path` and its whiteout, so that the guest sees the host's file
    /// again.
    fn drop_held_copy(&self, path: &Path) -> io::Result<()> {
        let store = self.store(Layer::Held)?;
        store.remove_whiteout(path)?;
        store.tree.remove(path, false)
    }
}
