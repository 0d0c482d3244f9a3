//! Lets the harmless part of a change to git's config and pointer files reach the host at once.

use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use belljar_policy::paths::{Disposition, Followed, Kind, Reason};
use rustix::fs::{OFlags, RenameFlags};
use rustix::io::Errno;

use super::ServedView;
use super::harmless::is_harmless;
use crate::common::disk::{Draft, MAX_TEXT_BYTES, SAFE_MODE, Version, is, parent};
use crate::common::git::{self, Config, Edit};
use crate::common::view::{Entry, Layer};

/// A config that we land stays far below the size up to which the next run can follow it.
const MAX_LANDED_BYTES: usize = 128 << 10;

impl ServedView {
    /// The default that holds `entry`, if that is all that does.
    fn only_guard(&self, entry: &Entry) -> Option<Reason> {
        let decision = self.rules.decision(entry.scope);
        let plain = entry.meta.is_file() && !self.config.review;
        decision.reason.filter(|_| plain)
    }

    /// Lands what is harmless in the file at `path`, which the guest has finished writing.
    /// If that fails, the file simply stays held.
    pub(crate) fn land_if_harmless(&mut self, path: &Path) -> io::Result<()> {
        let entry = self.get(path)?;
        match self.only_guard(&entry) {
            _ if entry.layer != Layer::Held => Ok(()),
            Some(Reason::GitConfig) => self.land_config(path, entry.meta.mode()),
            Some(Reason::GitPointer) => self.land_pointer(path, entry.meta.mode()),
            _ => Ok(()),
        }
    }

    /// Whether removing a guarded host file needs no review, as creating it needed none.
    pub(super) fn may_remove_at_once(&self, path: &Path, entry: &Entry) -> bool {
        match self.only_guard(entry) {
            _ if entry.layer != Layer::Host => false,
            Some(Reason::GitConfig) => self.holds_own_keys(path),
            // The workspace's own pointer is what makes it a checkout.
            Some(Reason::GitPointer) if path != Path::new(".git") => {
                let text = self.host.text(path);
                text.is_some_and(|text| self.is_harmless_pointer(path, &text))
            }
            _ => false,
        }
    }

    /// Whether the host's file at `old` is a config that the guest could as well write at `new`.
    pub(super) fn is_own_config(&self, old: &Path, new: &Path) -> io::Result<bool> {
        let decision = self.rules.decide(new, false);
        let config = self.host.text(old).and_then(|text| Config::parse(&text));
        Ok(self.holds_own_keys(old)
            && decision.reason == Some(Reason::GitConfig)
            && config.is_some_and(|config| config.last("core", "worktree").is_none())
            && !self.store(Layer::Held)?.is_marked(old)?)
    }

    fn holds_own_keys(&self, path: &Path) -> bool {
        let config = || Config::parse(&self.host.text(path)?);
        let none = Config::default();
        self.own_configs.contains(path)
            && config().is_some_and(|config| {
                let edits = config.edits_since(&none);
                edits
                    .iter()
                    .all(|edit| self.is_harmless_edit(path, edit, &none))
            })
    }

    /// The guest's bytes never land, only our own rendering of the harmless keys in them. So a
    /// file that git and we would read differently can do no harm.
    fn land_config(&mut self, path: &Path, mode: u32) -> io::Result<()> {
        let store = self.store(Layer::Held)?;
        let parse = |text: &[u8]| Config::parse(text).ok_or(Errno::INVAL);
        let guest = parse(&store.tree.read(path, MAX_TEXT_BYTES)?)?;
        let mark = store.mark(path);
        let base = parse(mark.as_ref().map_or(&[], |mark| &mark.text))?;

        let lock = git::lock_name(path);
        let host_mode = self
            .host
            .stat(path)?
            .map_or(mode & 0o666, |meta| meta.mode());
        let mut locked = self.host.create(&lock, host_mode & SAFE_MODE)?;
        let landed = (|| {
            let on_host = self.host.stat(path)?;
            let host = match &on_host {
                Some(_) => parse(&self.host.read(path, MAX_TEXT_BYTES)?)?,
                None if mark.is_none() => Config::default(),
                None => return Err(io::Error::from(Errno::NOENT)),
            };
            let mut edits = guest.edits_since(&base);
            let asked = edits.len();
            edits.retain(|e| {
                !host.conflicts_with(e, &base) && self.is_harmless_edit(path, e, &host)
            });
            if !edits.is_empty() {
                let edited = host
                    .edited(&edits)
                    .filter(|new| new.text().len() <= MAX_LANDED_BYTES);
                locked.write_all(edited.ok_or(Errno::INVAL)?.text())?;
                self.host
                    .rename(&lock, &self.host, path, RenameFlags::empty())?;
            }
            let whole = edits.len() == asked
                && guest.comments() == base.comments()
                && (host_mode ^ mode) & SAFE_MODE == 0
                && (on_host.is_some() || asked > 0);
            Ok((edits, whole, on_host.is_none()))
        })();
        if !landed.as_ref().is_ok_and(|(edits, ..)| !edits.is_empty()) {
            self.host.remove(&lock, false)?;
        }

        let (edits, whole, is_new) = landed?;
        if whole {
            self.release(path)?;
        } else if !edits.is_empty() {
            let base = base.edited(&edits).ok_or(Errno::INVAL)?;
            let version = Version::of_text(base.text(), host_mode);
            store.mark_as(path, version, base.text())?.set()?;
        }
        if is_new && !edits.is_empty() {
            self.own_configs.insert(path.into());
        }
        for edit in edits.iter().filter(|edit| edit.key.is("core", "worktree")) {
            if let Some(checkout) = self.submodule_checkout(path, edit) {
                self.rules.follow(&checkout, Followed::Way);
            }
        }
        Ok(())
    }

    fn is_harmless_edit(&self, path: &Path, edit: &Edit, host: &Config) -> bool {
        if edit.key.is("core", "worktree") {
            return self.has_room_to_follow() && self.submodule_checkout(path, edit).is_some();
        }
        is_harmless(edit, host)
    }

    /// Where a submodule's `core.worktree` leads, if that is an ordinary directory of the
    /// repository that it belongs to. The host's git writes files there.
    fn submodule_checkout(&self, config: &Path, edit: &Edit) -> Option<PathBuf> {
        let [Some(value)] = edit.values.as_slice() else {
            return None;
        };
        let owner: PathBuf = config.iter().take_while(|name| *name != ".git").collect();
        config
            .strip_prefix(&owner)
            .ok()?
            .strip_prefix(".git/modules")
            .ok()?;
        let target = self.absolute(parent(config), git::path_of(value))?;
        let target = target.strip_prefix(&self.config.path).ok()?;
        let scope = self.rules.scope(target, Kind::Directory);
        let ordinary = target.starts_with(&owner)
            && target != owner
            && !scope.in_git_dir()
            && self.rules.decision(scope).disposition == Disposition::Share;
        let opened = self.host.open(target, OFlags::PATH);
        let direct = match opened.and_then(|file| file.metadata()) {
            Ok(meta) => meta.is_dir(),
            Err(error) => is(&error, Errno::NOENT),
        };
        (ordinary && direct).then(|| target.into())
    }

    fn land_pointer(&mut self, path: &Path, mode: u32) -> io::Result<()> {
        let store = self.store(Layer::Held)?;
        let text = store.tree.read(path, MAX_TEXT_BYTES)?;
        let base = store.mark(path).map(|mark| mark.base);
        let on_host = Version::at(&self.host, path)?;
        if on_host != base
            || base.is_some_and(|base| !base.is_regular() || path == Path::new(".git"))
            || !self.is_harmless_pointer(path, &text)
        {
            return Ok(());
        }
        let mut followed = Vec::new();
        if path.ends_with(".git") {
            // The repository may look for hooks in its new checkout, where the guest could write.
            let mut follower = self.follower();
            follower.pointer(parent(path), &text);
            followed = follower.finish()?;
            if !self.has_room_to_follow() {
                return Ok(());
            }
            for (target, what) in &followed {
                let unguarded = self.disposition(target, Kind::File) == Disposition::Share;
                let present = self.host.stat(target)?;
                let detour = present.as_ref().is_some_and(|meta| meta.is_symlink());
                if unguarded && present.is_some() && (*what == Followed::Target || detour) {
                    return Ok(());
                }
            }
        }
        let draft = Draft::new(&self.host, parent(path));
        draft.write(&text, mode & 0o666)?;
        draft.publish(&self.host, path)?;
        self.release(path)?;

        for (target, what) in followed {
            self.rules.follow(&target, what);
        }
        Ok(())
    }

    /// Whether a pointer file keeps git inside directories whose config and hooks are guarded.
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
            let target = self.absolute(dir, git::path_of(line));
            let inside =
                |t: PathBuf| t.ends_with(".git") && t.starts_with(&self.config.git.workspace);
            return in_worktree_dir && target.is_some_and(inside);
        }
        let target = line
            .strip_prefix(b"gitdir: ")
            .filter(|_| path.ends_with(".git"));
        let Some(target) = target.and_then(|to| self.absolute(dir, git::path_of(to))) else {
            return false;
        };
        let outer = self.config.git.outer.as_ref();
        if let Some(inner) = outer.and_then(|outer| target.strip_prefix(&outer.path).ok()) {
            let is_worktree = inner.starts_with("worktrees") && inner.iter().count() == 2;
            return is_worktree || inner.starts_with("modules");
        }
        target.strip_prefix(&self.config.path).is_ok_and(|inner| {
            inner.iter().any(|name| name == ".git")
                && self.is_git_dir(inner)
                && self.host.has_dir(inner).unwrap_or(false)
        })
    }

    /// Whether the rules take `dir` for a git directory, and guard it as one.
    fn is_git_dir(&self, dir: &Path) -> bool {
        let guard = |name| self.rules.scope(&dir.join(name), Kind::File).guard();
        guard("config") == Some(Reason::GitConfig) && guard("hooks/x") == Some(Reason::GitHook)
    }

    /// Where `target` leads from `dir`. A `..` after a name is refused, as that could be a symlink.
    fn absolute(&self, dir: &Path, target: &Path) -> Option<PathBuf> {
        let mut result = self.config.path.join(dir);
        let mut named = false;
        for component in target.components() {
            match component {
                Component::ParentDir if named || !result.pop() => return None,
                Component::ParentDir | Component::CurDir => {}
                other => {
                    result.push(other);
                    named = true;
                }
            }
        }
        Some(result)
    }

    /// Lets the guest see the host's file again.
    fn release(&self, path: &Path) -> io::Result<()> {
        let store = self.store(Layer::Held)?;
        store.unmark(path)?;
        store.tree.remove(path, false)
    }
}
