//! Test support: a temporary workspace, and a fake guest that sends FUSE requests to its server
//! without a VM.

#![cfg_attr(not(test), expect(dead_code, reason = "fuzzing uses only a part"))]

#[cfg(feature = "fuzz")]
pub(crate) mod fuzz;
#[cfg(feature = "fuzz")]
pub(crate) mod git_fuzz;
mod guest;
#[cfg(test)]
mod model_test;

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use belljar_policy::Layer;
use belljar_policy::paths::{Disposition, FileRule};
use tempfile::TempDir;

pub(crate) use self::guest::Guest;
#[cfg(test)]
pub(crate) use self::guest::{FuseResult, OpenFile, TOP};
use crate::{Applied, ApplyOptions, Held, Journal, JournalSpec, Spec};

/// The entry at one path. A file has its content and its mode.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Item {
    Dir,
    File(Vec<u8>, u32),
    Link(PathBuf),
}

pub(crate) type Snapshot = BTreeMap<PathBuf, Item>;

/// Takes root's rights from this thread, and from the broker's that it starts.
#[cfg(test)]
pub(crate) fn become_ordinary_user() {
    use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

    let mut sets = capabilities(None).unwrap();
    sets.effective = CapabilitySet::empty();
    set_capabilities(None, sets).unwrap();
}

/// Reads every entry beneath `root`.
pub(crate) fn snapshot(root: &Path) -> Snapshot {
    let mut items = Snapshot::new();
    let mut pending = vec![PathBuf::new()];
    while let Some(dir) = pending.pop() {
        for entry in fs::read_dir(root.join(&dir)).unwrap().map(Result::unwrap) {
            let path = dir.join(entry.file_name());
            let meta = entry.metadata().unwrap();
            let item = if meta.is_dir() {
                pending.push(path.clone());
                Item::Dir
            } else if meta.is_symlink() {
                Item::Link(fs::read_link(entry.path()).unwrap())
            } else {
                let mode = meta.permissions().mode() & 0o7777;
                Item::File(fs::read(entry.path()).unwrap(), mode)
            };
            items.insert(path, item);
        }
    }
    items
}

/// A temporary directory on the host. `work` in it is the workspace, and `outside` and `state` are
/// beside that.
pub(crate) struct Fixture {
    top: TempDir,
    pub(crate) spec: Spec,
}

impl Fixture {
    /// Creates the workspace with `files`, as [`put`](Self::put) does.
    pub(crate) fn new(files: &[(&str, &str)]) -> Self {
        let top = tempfile::tempdir().unwrap();
        let real = top.path().canonicalize().unwrap();
        let spec = Spec {
            workspace: Some(real.join("work")),
            held_dir: real.join("state/held"),
            local_dir: real.join("state/local"),
            journal: Some(JournalSpec {
                is_for_copy: false,
                journals_dir: real.join("state/journals"),
                sandbox: "box".into(),
            }),
            ..Spec::default()
        };
        fs::create_dir_all(real.join("state/journals")).unwrap();
        let fixture = Self { top, spec };
        for (path, content) in [("./", ""), ("../outside/", "")].iter().chain(files) {
            fixture.put(path, content);
        }
        fixture
    }

    /// Adds a path rule.
    pub(crate) fn rule(mut self, disposition: Disposition, pattern: &str) -> Self {
        self.spec.rules.push(FileRule {
            pattern: pattern.into(),
            disposition,
            origin: Layer::Flags.into(),
        });
        self
    }

    /// Turns on `--review`.
    pub(crate) fn review(mut self) -> Self {
        self.spec.review = true;
        self
    }

    /// Switches to a new directory for held changes, as a new sandbox would have.
    pub(crate) fn next_sandbox(&mut self) {
        self.spec.held_dir.as_mut_os_string().push("+");
    }

    /// Returns the absolute form of a path in the workspace. The path may start with `../`.
    pub(crate) fn path(&self, path: &str) -> PathBuf {
        let top = self.top.path().canonicalize().unwrap();
        match path.strip_prefix("../") {
            Some(beside) => top.join(beside),
            None => top.join("work").join(path).components().collect(),
        }
    }

    /// Writes a file on the host, and creates its parents. A path that ends in `/` becomes a
    /// directory, and one that ends in `@` becomes a symlink to `content`.
    pub(crate) fn put(&self, path: &str, content: &str) {
        let full = self.path(path.trim_end_matches('@'));
        fs::create_dir_all(full.parent().unwrap()).unwrap();
        match path.chars().last() {
            Some('/') => fs::create_dir_all(full).unwrap(),
            Some('@') => symlink(content, full).unwrap(),
            _ => {
                fs::write(&full, content).unwrap();
                fs::set_permissions(full, fs::Permissions::from_mode(0o644)).unwrap();
            }
        }
    }

    /// Reads a file on the host. Returns `None` if it is missing, unreadable or not UTF-8.
    pub(crate) fn read(&self, path: &str) -> Option<String> {
        fs::read_to_string(self.path(path)).ok()
    }

    pub(crate) fn snapshot(&self) -> Snapshot {
        snapshot(&self.path("."))
    }

    /// Starts a server and a fake guest.
    pub(crate) fn start(&self) -> Guest {
        Guest::start(self.spec.clone())
    }

    /// Opens the held changes: the guest's writes that wait for `apply`. Panics unless a server has
    /// been started.
    pub(crate) fn held(&self) -> Held {
        let held = Held::open(&self.spec.held_dir).unwrap().unwrap();
        held.with_journal(self.spec.journal.clone().unwrap())
    }

    /// Opens the journal. Panics unless the guest has changed something, or is still running.
    pub(crate) fn journal(&self) -> Journal {
        let journals_dir = &self.spec.journal.as_ref().unwrap().journals_dir;
        Journal::of_sandbox(journals_dir, &self.spec.held_dir)
            .unwrap()
            .unwrap()
    }

    /// Returns each held change as text, such as `added PATH`.
    pub(crate) fn changes(&self) -> Vec<String> {
        let changes = self.held().pending().unwrap().changes.into_iter();
        changes
            .map(|c| format!("{} {}", c.action, c.path.display()))
            .collect()
    }

    /// Applies the held changes at `paths`, or all of them if `paths` is empty, as the sandbox
    /// `box`.
    pub(crate) fn apply(&self, paths: &[&str]) -> crate::Result<Applied> {
        self.held().apply(&ApplyOptions {
            name: "box".into(),
            paths: paths.iter().map(PathBuf::from).collect(),
            ..ApplyOptions::default()
        })
    }

    /// Runs the host's git in `dir`, and returns its stdout. `args` is split at spaces. Panics if
    /// git fails.
    pub(crate) fn git(&self, dir: &str, args: &str) -> String {
        let output = Command::new("git")
            .args(["-c", "user.name=T", "-c", "user.email=t@example.com"])
            .args([
                "-c",
                "init.defaultBranch=main",
                "-c",
                "protocol.file.allow=always",
            ])
            .args(args.split(' '))
            .envs([
                ("GIT_CONFIG_GLOBAL", "/dev/null"),
                ("GIT_CONFIG_NOSYSTEM", "1"),
            ])
            .current_dir(self.path(dir))
            .output()
            .unwrap();
        assert!(output.status.success(), "git {args}: {output:?}");
        String::from_utf8(output.stdout).unwrap().trim_end().into()
    }

    /// Makes the workspace a git repository, and commits everything in it.
    pub(crate) fn committed(self) -> Self {
        for args in ["init -q", "add -A", "commit -q --allow-empty -m first"] {
            self.git(".", args);
        }
        // Rewrite the config, because its mode depends on whether a server has cleared the umask
        // yet.
        self.put(".git/config", &self.read(".git/config").unwrap());
        self
    }
}
