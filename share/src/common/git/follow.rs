//! Finds the paths that the host's guarded files refer to, so that those paths can be guarded too.
//! A file is *guarded* if the guest's writes must not reach it, usually because the host would run
//! it. Here, to *follow* a file is to read what it refers to, and to *guard* a path is to add it to
//! the result. Nothing on disk changes.
//!
//! These paths are symlink targets, git directories with other names, hook directories, included
//! configs, and programs that configs and hooks name. Many come from git config values, so this module never
//! logs a path.

use std::cell::Cell;
use std::collections::HashSet;
use std::ffi::OsString;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use belljar_policy::paths::{Followed, Reason, guarded_beneath, held_by_name, is_local_by_name};
use tracing::debug;

use super::{Config, GitEnvironment, path_from_bytes, pointer_target, scripts};
use crate::common::disk::{RootDir, parent};

/// The kernel's limit on the symlinks in one path.
const MAX_SYMLINKS: usize = 40;
/// Git's limit on nested includes.
const MAX_INCLUDE_DEPTH: usize = 10;
/// The bytes of paths and configs that one follower may process. A real repository needs a few
/// thousand.
const BUDGET_BYTES: usize = 64 << 20;
/// The fixed cost charged for each path component, because each one takes a system call.
const STEP_BYTES: usize = 128;
/// A config up to this size cannot exceed the parser's limit on the number of items.
const SMALL_CONFIG_BYTES: u64 = 100_000;

/// The largest guarded file that is searched for the scripts that it runs.
const MAX_SCRIPT_BYTES: u64 = 64 << 10;

/// The last components of the config keys whose values git runs as commands.
const COMMAND_KEYS: &[&str] = &[
    "askpass",
    "clean",
    "command",
    "defaultkeycommand",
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

/// Collects the paths that guarded files refer to.
///
/// The follower reads the host's files, which a guest can have changed only if the user overrode a
/// default rule. It skips whatever it cannot read, because git runs as the same user and cannot
/// read that either.
pub(crate) struct ReferenceFollower<'a> {
    root: &'a RootDir,
    /// The absolute path of `root`. All other paths are relative to it.
    base: &'a Path,
    git_env: &'a GitEnvironment,
    found: HashSet<(PathBuf, Followed)>,
    /// The paths that have already been searched for symlinks.
    searched: HashSet<PathBuf>,
    /// How much of [`BUDGET_BYTES`] is used.
    spent: Cell<usize>,
    /// The relative values of `core.hooksPath`. Each names a different directory in each checkout.
    pub(crate) relative_hooks: Vec<OsString>,
}

impl<'a> ReferenceFollower<'a> {
    pub(crate) fn new(root: &'a RootDir, base: &'a Path, git_env: &'a GitEnvironment) -> Self {
        Self {
            root,
            base,
            git_env,
            found: HashSet::new(),
            searched: HashSet::new(),
            spent: Cell::new(0),
            relative_hooks: Vec::new(),
        }
    }

    /// Returns the paths that were found. Fails if the budget ran out, because some paths may then
    /// be missing.
    pub(crate) fn finish(self) -> io::Result<Vec<(PathBuf, Followed)>> {
        if self.spent.get() > BUDGET_BYTES {
            return Err(io::Error::other(
                "its configuration is too large, or has too many includes or paths to follow",
            ));
        }
        Ok(self.found.into_iter().collect())
    }

    /// Charges `bytes` to the budget, and returns whether the total is still within it.
    fn charge_budget(&self, bytes: usize) -> bool {
        self.spent.set(self.spent.get().saturating_add(bytes));
        self.spent.get() <= BUDGET_BYTES
    }

    /// Follows the references of the guarded files among `names` in `dir`, and of the repository if
    /// `dir` is a checkout or a bare repository.
    pub(crate) fn follow_dir(&mut self, dir: &Path, names: &[OsString]) {
        for name in names {
            let path = dir.join(name);
            match held_by_name(&self.base.join(&path)) {
                // An editor's settings name the project's programs, for the user to start.
                Some(Reason::Editor) => self.guard_symlink_targets(path),
                Some(_) => self.guard_targets(path, true),
                None if self.root.read_link(&path).is_ok() => {
                    for beneath in guarded_beneath(name) {
                        self.guard_target(dir, &Path::new(name).join(beneath));
                    }
                }
                None => {}
            }
        }
        self.follow_checkout(dir);
        let in_git_dir = self.base.iter().chain(dir).any(|name| name == ".git");
        if !in_git_dir && self.has_head(dir) {
            // This is a bare repository. Later runs recognise it by its `HEAD`, so guard that file.
            self.found.insert((dir.join("HEAD"), Followed::Target));
            self.follow_git_dir(dir, dir);
        }
    }

    /// Follows the `.git` directory or file in `dir`, if there is one.
    pub(crate) fn follow_checkout(&mut self, dir: &Path) {
        if !matches!(self.root.stat(&dir.join(".git")), Ok(Some(_))) {
            return;
        }
        match self.resolve_and_record(dir, Path::new(".git")) {
            Some(path) if self.root.has_dir(&path).unwrap_or(false) => {
                self.follow_git_dir(&path, dir)
            }
            Some(path) => {
                let text = self.root.read_small_file(&path).unwrap_or_default();
                if !path.ends_with(".git") {
                    self.found.insert((path, Followed::Target));
                }
                self.follow_pointer(dir, &text);
            }
            None => self.guard_global_hooks(dir),
        }
    }

    /// Follows a `.git` file in `dir` whose content is `text`. If the git directory that it names
    /// is outside the root, guards only the hook directories that outside configs place in `dir`.
    pub(crate) fn follow_pointer(&mut self, dir: &Path, text: &[u8]) {
        match pointer_target(text).and_then(|target| self.resolve_and_record(dir, target)) {
            Some(git_dir) => self.follow_git_dir(&git_dir, dir),
            None => self.guard_global_hooks(dir),
        }
    }

    /// Returns whether `dir` has a `HEAD` that git would accept.
    fn has_head(&self, dir: &Path) -> bool {
        let head = dir.join("HEAD");
        // An object id has at least the 40 hexadecimal digits of a SHA-1.
        let is_id = |text: &[u8]| text.iter().take_while(|b| b.is_ascii_hexdigit()).count() >= 40;
        match self.root.read_small_file(&head) {
            Some(text) => text.starts_with(b"ref:") || is_id(&text),
            None => self
                .root
                .read_link(&head)
                .is_ok_and(|to| to.starts_with("refs")),
        }
    }

    /// Guards the hook directories in `checkout` that configs outside the workspace name by
    /// relative paths.
    fn guard_global_hooks(&mut self, checkout: &Path) {
        for hooks in &self.git_env.relative_hooks {
            self.guard_target(checkout, Path::new(hooks));
        }
    }

    /// Guards the git directory `dir` of `checkout`, its common directory, and its submodules.
    fn follow_git_dir(&mut self, dir: &Path, checkout: &Path) {
        self.guard_global_hooks(checkout);
        let named_path = self.root.read_small_file(&dir.join("commondir"));
        let common = match named_path {
            Some(text) => self.resolve_and_record(dir, path_from_bytes(text.trim_ascii_end())),
            // Git writes a new worktree's `.git` before its `commondir`.
            None if parent(dir).ends_with("worktrees") => Some(parent(parent(dir)).into()),
            None => None,
        };
        for dir in [dir].into_iter().chain(common.as_deref()) {
            self.found.insert((dir.into(), Followed::GitDir));
            self.guard_global_hooks(dir);
            self.follow_hooks_and_configs(dir, checkout);
            self.follow_submodules(dir);
        }
    }

    /// Follows the hooks and the config files of the git directory `dir`.
    fn follow_hooks_and_configs(&mut self, dir: &Path, checkout: &Path) {
        self.guard_targets(dir.join("hooks"), true);
        for name in ["config", "config.worktree"] {
            self.guard_symlink_targets(dir.join(name));
            self.follow_config(&dir.join(name), [checkout, dir], 0);
        }
    }

    /// Follows the hooks and configs of each submodule's repository under `git_dir/modules`.
    fn follow_submodules(&mut self, git_dir: &Path) {
        let root = self.root;
        let walked = root.walk(&git_dir.join("modules"), |dir, meta| {
            let file = dir.join("config");
            if meta.is_dir() && matches!(root.stat(&file), Ok(Some(meta)) if meta.is_file()) {
                let config = root
                    .read_small_file(&file)
                    .and_then(|text| Config::parse(&text));
                let worktree = config
                    .as_ref()
                    .and_then(|config| config.last("core", "worktree"));
                let checkout =
                    worktree.and_then(|path| self.resolve_and_record(dir, path_from_bytes(path)));
                self.follow_hooks_and_configs(dir, checkout.as_deref().unwrap_or(dir));
            }

            // Skip a repository's large data directories. Without a `config` beside it, a directory
            // with such a name may be part of a submodule's path.
            let has_data_name = ["objects", "refs", "logs"]
                .iter()
                .any(|name| dir.ends_with(name));
            let is_readable = meta.mode() & 0o500 == 0o500;
            Ok(is_readable
                && (!has_data_name
                    || root
                        .read_small_file(&dir.with_file_name("config"))
                        .is_none()))
        });
        if let Err(error) = walked {
            debug!(%error, "cannot search all of a repository's submodules");
        }
    }

    /// Follows the config file at `path`, as git would read it for this checkout and git directory.
    /// `depth` is the number of includes that led to the file. Guards the hook directory, the
    /// included files and the programs that the config names, and adds to `relative_hooks`. A large
    /// config that cannot be parsed makes [`finish`](Self::finish) fail.
    pub(crate) fn follow_config(
        &mut self,
        path: &Path,
        [checkout, git_dir]: [&Path; 2],
        depth: usize,
    ) {
        let resolved = self.resolve_and_record(Path::new(""), path);
        let text = resolved
            .as_ref()
            .and_then(|resolved| self.root.read_small_file(resolved));
        let text = text.filter(|text| self.charge_budget(text.len()));
        let Some(config) = text.and_then(|text| Config::parse(&text)) else {
            // Git also rejects a malformed config. But it does read one that only exceeds this
            // parser's limits, so in that case make `finish` fail.
            let meta = resolved.and_then(|resolved| self.root.stat(&resolved).ok()?);
            if meta.is_some_and(|meta| meta.is_file() && meta.len() > SMALL_CONFIG_BYTES) {
                self.charge_budget(usize::MAX);
            }
            return;
        };

        for (key, value) in config.settings().filter(|(_, value)| !value.is_empty()) {
            let named_path = self.expand_home(value);
            if key.is_named("core", "hookspath") {
                self.guard_target(checkout, &named_path);
                if named_path.is_relative() {
                    // Hooks run in the git directory when it is pushed to, or if it is bare.
                    self.guard_target(git_dir, &named_path);
                    self.relative_hooks.push(named_path.into());
                }
            } else if key.is_named("core", "worktree") {
                self.resolve_and_record(parent(path), &named_path);
            } else if key.name == "path" && ["include", "includeif"].contains(&&*key.section.name) {
                // An `includeIf` condition can change while the guest runs, so follow every
                // include.
                let included = self.guard_target(parent(path), &named_path);
                if let Some(included) = included.filter(|_| depth < MAX_INCLUDE_DEPTH) {
                    self.follow_config(&included, [checkout, git_dir], depth + 1);
                }
            } else if COMMAND_KEYS.contains(&&*key.name) {
                self.follow_command(value, checkout);
            }
        }
    }

    /// Guards each word of a shell command that names an existing file. Also guards the first word
    /// if it looks like a path.
    fn follow_command(&mut self, command: &[u8], checkout: &Path) {
        let words = command.split(|byte| b" \t\"'!;&|".contains(byte));
        for (index, word) in words.filter(|word| !word.is_empty()).enumerate() {
            let Some(path) = self.resolve_path(checkout, &self.expand_home(word), &mut Vec::new())
            else {
                continue;
            };
            let guarded = match self.root.stat(&path) {
                Ok(Some(meta)) => meta.is_file(),
                _ => index == 0 && word.contains(&b'/'),
            };
            if guarded {
                self.guard_target(checkout, &self.expand_home(word));
            }
        }
    }

    /// Converts a config value to a path, replacing a leading `~/` with the home directory.
    fn expand_home(&self, value: &[u8]) -> PathBuf {
        match (value.strip_prefix(b"~/"), &self.git_env.home) {
            (Some(rest), Some(home)) => Path::new(home).join(path_from_bytes(rest)),
            _ => path_from_bytes(value).into(),
        }
    }

    /// Resolves `to` from `dir`, and guards the result and the targets of any symlinks beneath it.
    /// Returns the result, or `None` if it is outside the root.
    pub(crate) fn guard_target(&mut self, dir: &Path, to: &Path) -> Option<PathBuf> {
        let target = self.resolve_and_record(dir, to)?;
        self.found.insert((target.clone(), Followed::Target));
        self.guard_targets(target.clone(), true);
        Some(target)
    }

    /// Guards the targets of the symlinks at and beneath a guarded path.
    fn guard_symlink_targets(&mut self, guarded: PathBuf) {
        self.guard_targets(guarded, false);
    }

    /// Guards the targets of the symlinks at and beneath a guarded path. If `with_scripts` is true,
    /// also guards the scripts that the files there run.
    fn guard_targets(&mut self, guarded: PathBuf, with_scripts: bool) {
        let mut pending = vec![guarded];
        while let Some(path) = pending.pop() {
            let Ok(Some(meta)) = self.root.stat(&path) else {
                continue;
            };
            // `.claude/worktrees`, the workspace and its parents contain whole checkouts, which are
            // followed one directory at a time instead.
            let has_checkouts =
                path.ends_with(".claude/worktrees") || self.contains_workspace(&path);
            let is_skipped = if meta.is_file() {
                !with_scripts || meta.len() > MAX_SCRIPT_BYTES || !scripts::may_have_commands(&path)
            } else {
                has_checkouts || (meta.is_dir() && is_local_by_name(&path))
            };
            if is_skipped || !self.searched.insert(path.clone()) {
                continue;
            }
            if meta.is_file() {
                pending.extend(self.guard_scripts(&path));
            } else if meta.is_dir() {
                let names = self.root.list(&path).unwrap_or_default();
                pending.extend(names.iter().map(|name| path.join(name)));
            } else if let Some(target) = self.resolve_and_record(Path::new(""), &path) {
                self.found.insert((target.clone(), Followed::Target));
                pending.push(target);
            }
        }
    }

    /// Guards the scripts that the file at `path` runs, and returns them. A relative name may start
    /// at the file's directory or at a parent, such as the top of the checkout.
    ///
    /// This is not charged to the budget: an agent's directory may have any number of logs.
    fn guard_scripts(&mut self, path: &Path) -> Vec<PathBuf> {
        let text = self.root.read_small_file(path).unwrap_or_default();
        let spent = self.spent.get();
        let mut scripts = Vec::new();
        for candidate in scripts::candidates(&text) {
            for dir in parent(path).ancestors().take(3) {
                if self.is_script(dir, &candidate)
                    && let Some(script) = self.resolve_and_record(dir, candidate.path)
                {
                    self.found.insert((script.clone(), Followed::Target));
                    scripts.push(script);
                }
                self.spent.set(spent);
            }
        }
        scripts
    }

    /// Returns whether `candidate`, resolved from `dir`, is a file that is run or would be.
    fn is_script(&self, dir: &Path, candidate: &scripts::Candidate) -> bool {
        let path = candidate.path;
        // Most words are not paths, which one system call shows.
        let may_exist = match path.components().next() {
            Some(Component::Normal(first)) => self
                .root
                .stat(&dir.join(first))
                .is_ok_and(|it| it.is_some()),
            Some(Component::RootDir) => path.starts_with(self.base),
            _ => true,
        };
        let resolved = may_exist.then(|| self.resolve_path(dir, path, &mut Vec::new()));
        match resolved.flatten().and_then(|it| self.root.stat(&it).ok()?) {
            Some(meta) => meta.is_file() && (candidate.has_runner || meta.mode() & 0o100 != 0),
            None => candidate.is_surely_a_script(),
        }
    }

    /// Returns whether `path` is the workspace or one of its parents.
    fn contains_workspace(&self, path: &Path) -> bool {
        self.git_env.workspace.starts_with(self.base.join(path))
    }

    /// Resolves `to` from `dir`, and records each path on the way, so that the guest cannot
    /// redirect it with a symlink. Returns `None` if the result is outside the root.
    fn resolve_and_record(&mut self, dir: &Path, to: &Path) -> Option<PathBuf> {
        let mut visited = Vec::new();
        let end = self.resolve_path(dir, to, &mut visited);
        self.found.extend(visited);
        end
    }

    /// Returns the symlinks through which `path` resolves, and last its target, as far as they are
    /// within the root. Records nothing.
    pub(crate) fn links_and_target(&self, path: &Path) -> Vec<PathBuf> {
        let mut visited = Vec::new();
        let end = self.resolve_path(Path::new(""), path, &mut visited);
        visited.retain(|(_, what)| *what == Followed::Target);
        visited.into_iter().map(|it| it.0).chain(end).collect()
    }

    /// Resolves `to` from `dir` as the kernel would, and appends each visited path within the root
    /// to `visited`. Returns `None` if the result is outside the root, or if a limit is reached.
    fn resolve_path(
        &self,
        dir: &Path,
        to: &Path,
        visited: &mut Vec<(PathBuf, Followed)>,
    ) -> Option<PathBuf> {
        let mut current: PathBuf = self.base.iter().chain(dir).collect();
        let mut remaining: Vec<OsString> = to.iter().rev().map(Into::into).collect();
        let mut links = 0;
        while let Some(name) = remaining.pop() {
            if !self.charge_budget(STEP_BYTES + current.as_os_str().len() + name.len()) {
                return None;
            }
            if name == ".." {
                current.pop();
            } else if name != "." {
                current.push(name);
            }
            let Ok(inside) = current.strip_prefix(self.base) else {
                continue;
            };
            let Ok(target) = self.root.read_link(inside) else {
                visited.push((inside.into(), Followed::Way));
                continue;
            };
            visited.push((inside.into(), Followed::Target));
            links += 1;
            if links > MAX_SYMLINKS {
                return None;
            }
            current.pop();
            remaining.extend(target.iter().rev().map(Into::into));
        }
        current.strip_prefix(self.base).ok().map(Into::into)
    }
}
