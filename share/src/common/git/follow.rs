//! Finds what the host's guarded files point at: symlinks' targets, git directories under other
//! names, hook directories, included configs and the programs that configs name.

use std::cell::Cell;
use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use belljar_policy::paths::{Followed, GUARDED_NAMES};

use super::{Config, Surroundings, path_of, pointer_target};
use crate::common::disk::{Root, parent};

/// The kernel's limit on symlinks in one path, and git's on includes within includes.
const MAX_SYMLINKS: usize = 40;
const MAX_INCLUDE_DEPTH: usize = 10;
/// The bytes of paths and configs that one look may handle. A real repository takes a few thousand.
const BUDGET_BYTES: usize = 64 << 20;
/// What any step counts as, since it is a system call.
const STEP_BYTES: usize = 128;
/// No smaller config has too many settings.
const WITHIN_LIMITS_BYTES: u64 = 100_000;

/// The last parts of the keys whose values git runs as commands.
const COMMAND_KEYS: &[&str] = &[
    "askpass",
    "clean",
    "command",
    "driver",
    "editor",
    "external",
    "fsmonitor",
    "helper",
    "pager",
    "process",
    "program",
    "smudge",
    "sshcommand",
    "textconv",
];

/// Reads the host's own files, which a guest can have changed only if a default was lifted. What
/// cannot be read is passed over, as git, running as the same user, cannot read it either.
pub(crate) struct Follower<'a> {
    root: &'a Root,
    /// The absolute path of `root`. All other paths are relative to it.
    base: &'a Path,
    around: &'a Surroundings,
    found: HashSet<(PathBuf, Followed)>,
    searched: HashSet<PathBuf>,
    spent: Cell<usize>,
    /// Values of `core.hooksPath` that mean a different directory in each checkout.
    pub(crate) relative_hooks: Vec<OsString>,
}

impl<'a> Follower<'a> {
    pub(crate) fn new(root: &'a Root, base: &'a Path, around: &'a Surroundings) -> Self {
        Self {
            root,
            base,
            around,
            found: HashSet::new(),
            searched: HashSet::new(),
            spent: Cell::new(0),
            relative_hooks: Vec::new(),
        }
    }

    /// Fails if there was too much to follow, since something may then be unguarded.
    pub(crate) fn finish(self) -> io::Result<Vec<(PathBuf, Followed)>> {
        self.spend(0).ok_or_else(|| {
            io::Error::other(
                "its configuration is too large, or has too many includes or paths to follow",
            )
        })?;
        Ok(self.found.into_iter().collect())
    }

    fn spend(&self, bytes: usize) -> Option<()> {
        self.spent.set(self.spent.get().saturating_add(bytes));
        (self.spent.get() <= BUDGET_BYTES).then_some(())
    }

    /// Whether [`directory`](Self::directory) could find anything because of this name.
    pub(crate) fn starts_at(name: &OsStr) -> bool {
        name == ".git"
            || name == "HEAD"
            || GUARDED_NAMES.iter().any(|(guarded, _)| name == *guarded)
    }

    /// Follows the guarded names that lie directly in `dir`.
    pub(crate) fn directory(&mut self, dir: &Path) {
        for (name, _) in GUARDED_NAMES {
            self.search(dir.join(name));
        }
        self.checkout(dir);
        let in_git_dir = self.base.iter().chain(dir).any(|name| name == ".git");
        if !in_git_dir && self.has_head(dir) {
            // It stays a git directory in later runs only while it keeps this file.
            self.found.insert((dir.join("HEAD"), Followed::Target));
            self.git_dir(dir, dir);
        }
    }

    /// Follows the `.git` in `dir`, if there is one.
    pub(crate) fn checkout(&mut self, dir: &Path) {
        if !matches!(self.root.stat(&dir.join(".git")), Ok(Some(_))) {
            return;
        }
        match self.resolve(dir, Path::new(".git")) {
            Some(path) if self.root.has_dir(&path).unwrap_or(false) => self.git_dir(&path, dir),
            Some(path) => {
                let text = self.root.text(&path).unwrap_or_default();
                if !path.ends_with(".git") {
                    self.found.insert((path, Followed::Target));
                }
                self.pointer(dir, &text);
            }
            None => self.shared_hooks(dir),
        }
    }

    /// Follows a `.git` file in `dir` that has the content `text`.
    pub(crate) fn pointer(&mut self, dir: &Path, text: &[u8]) {
        match pointer_target(text).and_then(|target| self.resolve(dir, target)) {
            Some(git_dir) => self.git_dir(&git_dir, dir),
            None => self.shared_hooks(dir),
        }
    }

    fn has_head(&self, dir: &Path) -> bool {
        let head = dir.join("HEAD");
        let is_id = |text: &[u8]| text.iter().take_while(|b| b.is_ascii_hexdigit()).count() >= 40;
        match self.root.text(&head) {
            Some(text) => text.starts_with(b"ref:") || is_id(&text),
            None => self
                .root
                .read_link(&head)
                .is_ok_and(|to| to.starts_with("refs")),
        }
    }

    fn shared_hooks(&mut self, checkout: &Path) {
        for hooks in &self.around.relative_hooks {
            self.target(checkout, Path::new(hooks));
        }
    }

    fn git_dir(&mut self, dir: &Path, checkout: &Path) {
        self.shared_hooks(checkout);
        let named = self.root.text(&dir.join("commondir"));
        let common = match named {
            Some(text) => self.resolve(dir, path_of(text.trim_ascii_end())),
            // Git writes a new worktree's `.git` before its `commondir`.
            None => parent(dir)
                .ends_with("worktrees")
                .then(|| parent(parent(dir)).into()),
        };
        for dir in [dir].into_iter().chain(common.as_deref()) {
            self.found.insert((dir.into(), Followed::GitDir));
            self.shared_hooks(dir);
            self.repository(dir, checkout);
            self.submodules(dir);
        }
    }

    fn repository(&mut self, dir: &Path, checkout: &Path) {
        self.search(dir.join("hooks"));
        for name in ["config", "config.worktree"] {
            self.search(dir.join(name));
            self.config(&dir.join(name), [checkout, dir], 0);
        }
    }

    fn submodules(&mut self, git_dir: &Path) {
        let root = self.root;
        let _ = root.walk(&git_dir.join("modules"), |dir, meta| {
            let file = dir.join("config");
            if meta.is_dir() && matches!(root.stat(&file), Ok(Some(meta)) if meta.is_file()) {
                let config = root.text(&file).and_then(|text| Config::parse(&text));
                let named = config
                    .as_ref()
                    .and_then(|config| config.last("core", "worktree"))
                    .map(path_of);
                let checkout = named.and_then(|path| self.resolve(dir, path));
                self.repository(dir, checkout.as_deref().unwrap_or(dir));
            }
            let bulk = ["objects", "refs", "logs"]
                .iter()
                .any(|name| dir.ends_with(name));
            let readable = meta.mode() & 0o500 == 0o500;
            Ok(readable && (!bulk || root.text(&dir.with_file_name("config")).is_none()))
        });
    }

    /// Follows one config file, as the git of a checkout and its git directory would read it.
    pub(crate) fn config(&mut self, path: &Path, [checkout, git_dir]: [&Path; 2], depth: usize) {
        let real = self.resolve(Path::new(""), path);
        let text = real.as_ref().and_then(|real| self.root.text(real));
        let text = text.filter(|text| self.spend(text.len()).is_some());
        let Some(config) = text.and_then(|text| Config::parse(&text)) else {
            // Git refuses a broken config too, but it reads one that is only past our limits.
            let meta = real.and_then(|real| self.root.stat(&real).ok()?);
            if meta.is_some_and(|meta| meta.is_file() && meta.len() > WITHIN_LIMITS_BYTES) {
                self.spend(usize::MAX);
            }
            return;
        };
        for (key, value) in config.settings().filter(|(_, value)| !value.is_empty()) {
            let named = self.expand(value);
            if key.is("core", "hookspath") {
                self.target(checkout, &named);
                if named.is_relative() {
                    // Hooks run in the git directory when it is pushed to, or if it is bare.
                    self.target(git_dir, &named);
                    self.relative_hooks.push(named.into());
                }
            } else if key.is("core", "worktree") {
                self.resolve(parent(path), &named);
            } else if key.name == "path" && ["include", "includeif"].contains(&&*key.section.name) {
                // Whether a condition holds can change while the guest runs, so all count.
                let included = self.target(parent(path), &named);
                if let Some(included) = included.filter(|_| depth < MAX_INCLUDE_DEPTH) {
                    self.config(&included, [checkout, git_dir], depth + 1);
                }
            } else if COMMAND_KEYS.contains(&&*key.name) {
                self.command(value, checkout);
            }
        }
    }

    /// Guards each word of a shell command that is a file, or looks like a program's path.
    fn command(&mut self, command: &[u8], checkout: &Path) {
        let words = command.split(|byte| b" \t\"'!;&|".contains(byte));
        for (index, word) in words.filter(|word| !word.is_empty()).enumerate() {
            let Some(path) = self.trace(checkout, &self.expand(word), &mut Vec::new()) else {
                continue;
            };
            let guarded = match self.root.stat(&path) {
                Ok(Some(meta)) => meta.is_file(),
                _ => index == 0 && word.contains(&b'/'),
            };
            if guarded {
                self.target(checkout, &self.expand(word));
            }
        }
    }

    fn expand(&self, value: &[u8]) -> PathBuf {
        match (value.strip_prefix(b"~/"), &self.around.home) {
            (Some(rest), Some(home)) => Path::new(home).join(path_of(rest)),
            _ => path_of(value).into(),
        }
    }

    /// Guards where `to` leads from `dir`, and whatever symlinks in it lead to.
    fn target(&mut self, dir: &Path, to: &Path) -> Option<PathBuf> {
        let target = self.resolve(dir, to)?;
        self.found.insert((target.clone(), Followed::Target));
        self.search(target.clone());
        Some(target)
    }

    /// Guards the targets of the symlinks at and beneath a guarded path.
    fn search(&mut self, guarded: PathBuf) {
        let mut pending = vec![guarded];
        while let Some(path) = pending.pop() {
            let Ok(Some(meta)) = self.root.stat(&path) else {
                continue;
            };
            // These are whole checkouts, which are followed one directory at a time.
            let whole = path.ends_with(".claude/worktrees") || self.is_around_workspace(&path);
            if meta.is_file() || whole || !self.searched.insert(path.clone()) {
                continue;
            }
            if meta.is_dir() {
                let names = self.root.list(&path).unwrap_or_default();
                pending.extend(names.iter().map(|name| path.join(name)));
            } else if let Some(target) = self.resolve(Path::new(""), &path) {
                self.found.insert((target.clone(), Followed::Target));
                pending.push(target);
            }
        }
    }

    fn is_around_workspace(&self, path: &Path) -> bool {
        self.around.workspace.starts_with(self.base.join(path))
    }

    /// Where `to` leads from `dir`, if that is beneath the root. The way there is guarded.
    fn resolve(&mut self, dir: &Path, to: &Path) -> Option<PathBuf> {
        let mut way = Vec::new();
        let end = self.trace(dir, to, &mut way);
        self.found.extend(way);
        end
    }

    fn trace(&self, dir: &Path, to: &Path, way: &mut Vec<(PathBuf, Followed)>) -> Option<PathBuf> {
        let mut at: PathBuf = self.base.iter().chain(dir).collect();
        let mut ahead: Vec<OsString> = to.iter().rev().map(Into::into).collect();
        let mut links = 0;
        while let Some(name) = ahead.pop() {
            self.spend(STEP_BYTES + at.as_os_str().len() + name.len())?;
            if name == ".." {
                at.pop();
            } else if name != "." {
                at.push(name);
            }
            let Ok(inside) = at.strip_prefix(self.base) else {
                continue;
            };
            let Ok(target) = self.root.read_link(inside) else {
                way.push((inside.into(), Followed::Way));
                continue;
            };
            way.push((inside.into(), Followed::Target));
            links += 1;
            if links > MAX_SYMLINKS {
                return None;
            }
            at.pop();
            ahead.extend(target.iter().rev().map(Into::into));
        }
        at.strip_prefix(self.base).ok().map(Into::into)
    }
}
