//! Finds the changed files that the host's `git status` does not show.
//!
//! This reads the ignore files and the index as they are now, and runs no git. So a change that a
//! guest hides, by editing those, is found all the more. Where this code cannot be sure what git
//! would do, it counts the file as not shown.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::env;
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use ignore::Match;
use ignore::gitignore::{Gitignore, GitignoreBuilder};
use tracing::debug;

use super::environment::user_configs;
use super::index::{blob_id, for_each_index_entry, workspace_git_dir};
use crate::common::disk::{RootDir, parent};
use crate::common::git::{Config, GitEnvironment, IndexEntry, path_from_bytes};

/// The most bytes of ignore files that are compiled.
const MAX_IGNORE_BYTES: usize = 4 << 20;
/// The most bytes of files that are compared with the index.
const MAX_HASHED_BYTES: u64 = 256 << 20;
/// The most repositories that are read.
const MAX_REPOSITORIES: usize = 100;

/// What is left of the limits.
struct Budget {
    ignore_bytes: usize,
    hashed_bytes: u64,
}

/// Returns those of `files` that `git status` does not show, each as its topmost ignored directory
/// or else as itself. The files exist, and are relative to the shared directory that `git_env` is
/// for. A file outside every repository is not returned.
pub(crate) fn not_in_status(
    git_env: &GitEnvironment,
    files: &[&Path],
) -> io::Result<BTreeSet<PathBuf>> {
    let top = &git_env.workspace;
    let has_git = |dir: &Path| fs::symlink_metadata(dir.join(".git")).is_ok();
    let enclosing = top.ancestors().find(|dir| has_git(dir));

    // A file in a nested repository must be shown by that and by each one around it.
    let mut by_repository: HashMap<&Path, Vec<&Path>> = HashMap::new();
    let absolute: Vec<PathBuf> = files.iter().map(|file| top.join(file)).collect();
    let mut is_nested = HashMap::new();
    for file in &absolute {
        let dirs = parent(file).ancestors().take_while(|dir| dir != top);
        let nested = dirs.filter(|dir| *is_nested.entry(*dir).or_insert_with(|| has_git(dir)));
        for repository in nested.chain(enclosing) {
            let files = by_repository.entry(repository).or_default();
            files.extend(file.strip_prefix(repository));
        }
    }

    let mut repositories: Vec<_> = by_repository.into_iter().collect();
    repositories.sort_by_key(|(dir, _)| (dir.iter().count(), *dir));
    let mut budget = Budget {
        ignore_bytes: MAX_IGNORE_BYTES,
        hashed_bytes: MAX_HASHED_BYTES,
    };
    let fs_root = RootDir::new(Path::new("/"))?;
    let mut found = BTreeSet::new();
    for (number, (dir, files)) in repositories.into_iter().enumerate() {
        let mut unshown = || {
            if number >= MAX_REPOSITORIES {
                return Err(io::Error::other("there are too many repositories"));
            }
            let root = fs_root.open_subdir(dir.strip_prefix("/").unwrap_or(dir))?;
            let git_env = GitEnvironment {
                workspace: dir.into(),
                outer: git_env.outer.clone().filter(|_| dir == top),
                ..git_env.clone()
            };
            unshown_in_repository(&root, &git_env, top, &files, &mut budget)
        };
        let unshown = unshown().unwrap_or_else(|error| {
            debug!(%error, ?dir, "cannot tell what git shows in a repository");
            files.clone()
        });
        for path in unshown {
            found.extend(dir.join(path).strip_prefix(top).map(PathBuf::from));
        }
    }
    Ok(found)
}

/// Does the work of [`not_in_status`] for the checkout at `root`, to which `files` are relative.
/// Returns no directory at or above the shared directory `top`.
fn unshown_in_repository<'a>(
    root: &RootDir,
    git_env: &GitEnvironment,
    top: &Path,
    files: &[&'a Path],
    budget: &mut Budget,
) -> io::Result<Vec<&'a Path>> {
    let mut unshown = Vec::new();
    let mut untracked: HashSet<&Path> = files.iter().copied().collect();
    for_each_index_entry(git_env, |entry| {
        if let Some(file) = untracked.take(entry.path)
            && is_hidden_by_index(root, &entry, budget)
        {
            unshown.push(file);
        }
    })?;

    let mut ignores = Ignores::new(root, git_env, budget);
    let levels_above = top
        .iter()
        .count()
        .saturating_sub(git_env.workspace.iter().count());
    for file in untracked {
        let mut paths: Vec<&Path> = file.ancestors().collect();
        paths.pop();
        paths.reverse();
        if let Some(level) = paths
            .iter()
            .position(|path| ignores.is_ignored(path, *path != file))
        {
            unshown.extend(paths.get(level.max(levels_above)));
        }
    }
    Ok(unshown)
}

/// Returns whether git takes a tracked file for unchanged although no object has its content. A
/// flag can tell git to, and so can a size and a time that match the file's.
fn is_hidden_by_index(root: &RootDir, entry: &IndexEntry, budget: &mut Budget) -> bool {
    let mut differs = || {
        let meta = root.stat(entry.path)?.ok_or(io::ErrorKind::NotFound)?;
        let [seconds, _] = entry.mtime;
        // The index keeps the low 32 bits of each.
        let looks_same = u64::from(entry.size) == meta.len() & 0xffff_ffff
            && i64::from(seconds) == meta.mtime() & 0xffff_ffff;
        if !entry.is_assumed_unchanged() && !looks_same {
            return Ok(false);
        }
        let left = budget.hashed_bytes.checked_sub(meta.len());
        budget.hashed_bytes = left.ok_or(io::ErrorKind::FileTooLarge)?;
        let id = if meta.is_symlink() {
            let target = root.read_link(entry.path)?.into_os_string();
            blob_id(entry.id.len(), meta.len(), target.as_encoded_bytes())
        } else {
            blob_id(entry.id.len(), meta.len(), root.open_regular(entry.path)?)
        };
        io::Result::Ok(id != Some(hex::encode(entry.id)))
    };
    differs().unwrap_or(true)
}

/// The ignore rules of one checkout (gitignore(5)). `None` stands for rules that are not understood.
struct Ignores<'a> {
    root: &'a RootDir,
    budget: &'a mut Budget,
    ignores_case: bool,
    by_dir: HashMap<PathBuf, Option<Gitignore>>,
    /// `info/exclude`, then the user's global file.
    outer: Vec<Option<Gitignore>>,
}

impl<'a> Ignores<'a> {
    fn new(root: &'a RootDir, git_env: &GitEnvironment, budget: &'a mut Budget) -> Self {
        let read_own = |name: &str| match &git_env.outer {
            Some(outer) => read_ignore_file(&RootDir::new(&outer.path).ok()?, Path::new(name)),
            None => match workspace_git_dir(root, &git_env.workspace) {
                Some(dir) => read_ignore_file(root, &dir.join(name)),
                None => Some(Vec::new()),
            },
        };
        let texts = user_configs().into_iter().map(|it| read_users_file(&it));
        let texts = texts.chain([read_own("config")]).flatten();
        let configs: Vec<_> = texts.filter_map(|text| Config::parse(&text)).collect();
        let setting = |name| configs.iter().rev().find_map(|it| it.last("core", name));

        let home = PathBuf::from(git_env.home.clone().unwrap_or_default());
        let global = match setting("excludesfile") {
            Some([b'~', b'/', rest @ ..]) => home.join(path_from_bytes(rest)),
            Some(path) => git_env.workspace.join(path_from_bytes(path)),
            None => env::var_os("XDG_CONFIG_HOME")
                .map_or_else(|| home.join(".config"), PathBuf::from)
                .join("git/ignore"),
        };
        let is_case_set = |config: &Config| {
            let mut settings = config.keys_in("core");
            settings.any(|key| key.name == "ignorecase")
        };
        let mut ignores = Self {
            root,
            budget,
            ignores_case: configs.iter().any(is_case_set)
                && setting("ignorecase") != Some(b"false"),
            by_dir: HashMap::new(),
            outer: Vec::new(),
        };
        for text in [read_own("info/exclude"), read_users_file(&global)] {
            let rules = ignores.compile(text);
            ignores.outer.push(rules);
        }
        ignores
    }

    fn compile(&mut self, text: Option<Vec<u8>>) -> Option<Gitignore> {
        let text = text?;
        self.budget.ignore_bytes = self.budget.ignore_bytes.checked_sub(text.len())?;
        let mut builder = GitignoreBuilder::new(".");
        builder.case_insensitive(self.ignores_case).ok()?;
        let text = String::from_utf8_lossy(&text);
        let lines = text.trim_start_matches('\u{feff}').lines();
        for line in lines.filter(|line| !line.starts_with('#') && !line.trim().is_empty()) {
            // The `ignore` crate and git read these differently.
            let ends_oddly = line.trim_end() != line.trim_end_matches(' ');
            if ends_oddly || line.contains("[:") || line.contains(['\0', '\u{fffd}']) {
                return None;
            }
            let line = line.replace('{', "\\{").replace('}', "\\}");
            builder.add_line(None, &line).ok()?;
        }
        builder.build().ok()
    }

    /// Returns whether the rules ignore `path` itself. Its parents are not tested.
    fn is_ignored(&mut self, path: &Path, is_dir: bool) -> bool {
        let verdict = |rules: &Option<Gitignore>, path: &Path| match rules {
            Some(rules) => match rules.matched(path, is_dir) {
                Match::None => None,
                found => Some(found.is_ignore()),
            },
            None => Some(true),
        };
        for dir in parent(path).ancestors() {
            if !self.by_dir.contains_key(dir) {
                let rules = self.compile(read_ignore_file(self.root, &dir.join(".gitignore")));
                self.by_dir.insert(dir.into(), rules);
            }
            let relative = path.strip_prefix(dir).unwrap_or(path);
            if let Some(answer) = self.by_dir.get(dir).and_then(|it| verdict(it, relative)) {
                return answer;
            }
        }
        let mut outer = self.outer.iter();
        outer.find_map(|it| verdict(it, path)).unwrap_or(false)
    }
}

/// Returns a file's content, which is empty if there is no regular file. Returns `None` if it cannot
/// be read.
fn read_ignore_file(root: &RootDir, path: &Path) -> Option<Vec<u8>> {
    match root.stat(path).ok()? {
        Some(meta) if meta.is_file() => root.read_small_file(path),
        _ => Some(Vec::new()),
    }
}

/// Like [`read_ignore_file`], for one of the user's own files, which may be a symlink.
fn read_users_file(path: &Path) -> Option<Vec<u8>> {
    let Ok(real) = fs::canonicalize(path) else {
        return Some(Vec::new());
    };
    read_ignore_file(
        &RootDir::new(Path::new("/")).ok()?,
        real.strip_prefix("/").ok()?,
    )
}
