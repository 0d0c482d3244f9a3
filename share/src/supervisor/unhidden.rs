//! Finds what a `hide` rule was probably meant to hide, but does not.
//!
//! A rule hides names. The same content may be in reach under another: as a symlink's target, as a
//! hard link, or in git's history.

use std::collections::{BTreeSet, VecDeque};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use belljar_policy::paths::{Disposition, FileRule, Kind, PathRules, split_list};
use serde::{Deserialize, Serialize};
use tracing::debug;

use super::git::{self, ScratchRepo};
use crate::Result;
use crate::common::disk::RootDir;
use crate::common::git::path_from_bytes;
use crate::error::Context;

/// The most names that are searched for hidden files, nearest the top first.
const MAX_SEARCHED: usize = 200_000;
/// The most hidden files that are examined.
const MAX_EXAMINED: usize = 1000;
/// The most findings that are reported among the files, and again in the history.
const MAX_REPORTED: usize = 5;

/// Something that the guest can read despite a `hide` rule. Paths are relative to the workspace.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "each variant's comment describes its fields")]
pub enum Unhidden {
    /// The `pattern` looks like a list, but matches only a name with those commas.
    List { pattern: String },
    /// The hidden `path` is a symlink to `target`, which is not hidden.
    SymlinkTarget { path: String, target: String },
    /// The hidden file `path` has other hard links.
    HardLink { path: String },
    /// A commit has a file at the hidden `path`.
    InHistory { path: String },
}

/// Calls `report` with what the guest can read despite the `hide` rules among `written`, in the
/// real directory `workspace`. Searching a long history takes seconds, and comes last.
/// `scratch_dir` is an existing private directory, for a temporary repository.
pub fn find_unhidden(
    workspace: &Path,
    written: &[FileRule],
    scratch_dir: &Path,
    mut report: impl FnMut(Unhidden),
) -> Result<()> {
    let hides = written
        .iter()
        .filter(|it| it.disposition == Disposition::Hide);
    let patterns: Vec<&str> = hides.map(|rule| rule.pattern.as_str()).collect();
    for pattern in &patterns {
        if split_list(pattern).iter().any(|it| !patterns.contains(it)) {
            let pattern = (*pattern).into();
            report(Unhidden::List { pattern });
        }
    }

    let rules = super::prepare::workspace_rules(workspace, written, false)?;
    let root = RootDir::new(workspace).context("open", workspace)?;
    let hidden = hidden_paths(&root, &rules);
    let aliases = hidden
        .iter()
        .filter_map(|path| other_name(workspace, &rules, path));
    aliases.take(MAX_REPORTED).for_each(&mut report);

    if !is_hidden(&rules, Path::new(".git"), true) {
        let committed = committed_paths(workspace, &patterns, &hidden, scratch_dir)?;
        let committed = committed.iter().filter(|it| is_hidden(&rules, it, false));
        for path in committed.take(MAX_REPORTED) {
            let path = text(path);
            report(Unhidden::InHistory { path });
        }
    }
    Ok(())
}

fn text(path: &Path) -> String {
    path.to_string_lossy().into()
}

fn is_hidden(rules: &PathRules, path: &Path, is_dir: bool) -> bool {
    let decision = rules.decide(path, is_dir);
    decision.disposition == Disposition::Hide && decision.rule.is_some()
}

/// Returns the paths that a rule hides, and not those beneath them. Skips git directories and local
/// ones.
fn hidden_paths(root: &RootDir, rules: &PathRules) -> Vec<PathBuf> {
    let mut hidden = Vec::new();
    let mut searched = 0;
    let mut pending = VecDeque::from([PathBuf::new()]);
    while let Some(dir) = pending.pop_front().filter(|_| searched < MAX_SEARCHED) {
        let dir_scope = rules.scope(&dir, Kind::Directory);
        let listed = root.for_each_name(&dir, |name, may_be_dir| {
            searched += 1;
            let path = dir.join(name);
            // A symlink matches the patterns for files and those for directories.
            let kind = if may_be_dir {
                Kind::Directory
            } else {
                Kind::Symlink
            };
            let scope = rules.step(dir_scope, &path, kind);
            match rules.decision(scope).disposition {
                Disposition::Hide if hidden.len() < MAX_EXAMINED => hidden.push(path),
                Disposition::Hide | Disposition::Local => {}
                _ if may_be_dir && !scope.in_git_dir() => pending.push_back(path),
                _ => {}
            }
        });
        if let Err(error) = listed {
            debug!(%error, ?dir, "skipping a directory in the search for hidden files");
        }
    }
    hidden.sort();
    hidden
}

/// Returns how the content of the hidden `path` can be read under another name, if it can.
fn other_name(workspace: &Path, rules: &PathRules, path: &Path) -> Option<Unhidden> {
    let absolute = workspace.join(path);
    let meta = fs::symlink_metadata(&absolute).ok()?;
    if meta.is_file() && meta.nlink() > 1 && is_hidden(rules, path, false) {
        return Some(Unhidden::HardLink { path: text(path) });
    }
    if !meta.is_symlink() {
        return None;
    }
    let real = fs::canonicalize(absolute).ok()?;
    let target = real.strip_prefix(workspace).ok()?;
    (!is_hidden(rules, target, real.is_dir())).then(|| Unhidden::SymlinkTarget {
        path: text(path),
        target: text(target),
    })
}

/// Returns the paths that any commit of a ref, or of the reflog of `HEAD`, has at one of `hidden` or
/// of `patterns`. The patterns are taken from the top only, which spares git most of each tree.
fn committed_paths(
    workspace: &Path,
    patterns: &[&str],
    hidden: &[PathBuf],
    scratch_dir: &Path,
) -> Result<BTreeSet<PathBuf>> {
    let (git_env, _) = git::inspect_environment(workspace).context("read", workspace)?;
    let top = git_env.outer.as_ref().map_or(workspace, |it| &it.path);
    let root = RootDir::new(top).context("open", top)?;
    let git_dir = match &git_env.outer {
        Some(_) => Some(PathBuf::new()),
        None => git::workspace_git_dir(&root, workspace),
    };
    let Some(git_dir) = git_dir else {
        return Ok(BTreeSet::new());
    };

    let mut refs = git::packed_refs(&root, &git_dir).context("read the refs in", top)?;
    refs.extend(git::loose_refs(&root, &git_dir).context("read the refs in", top)?);
    let mut lines: Vec<String> = refs.into_values().collect();
    let reflog = root.read_small_file(&git_dir.join("logs/HEAD"));
    for entry in reflog.unwrap_or_default().split(|&byte| byte == b'\n') {
        let new_id = entry.split(|&byte| byte == b' ').nth(1);
        lines.extend(new_id.and_then(git::object_id));
    }
    if lines.is_empty() {
        return Ok(BTreeSet::new());
    }

    lines.push("--".into());
    let tips = lines.len();
    for pattern in patterns.iter().filter(|it| !it.starts_with('!')) {
        let from_top = pattern.trim_start_matches("./").trim_start_matches("**/");
        lines.push(format!(":(glob){}", from_top.trim_matches('/')));
    }
    let names = hidden.iter().filter_map(|path| path.to_str());
    lines.extend(
        names
            .filter(|it| !it.contains('\n'))
            .map(|it| format!(":(literal){it}")),
    );
    if lines.len() == tips {
        return Ok(BTreeSet::new());
    }

    let dir = scratch_dir.join("history.git");
    let scratch = ScratchRepo::new(dir, &root, top, None, &git_dir)?;
    let log = "log --ignore-missing --stdin --full-history --diff-filter=A --no-renames --name-only --format= -z";
    let arguments: Vec<&str> = log.split(' ').collect();
    let output = scratch.run(&arguments, (lines.join("\n") + "\n").as_bytes())?;
    let paths = output.split(|&byte| byte == 0).filter(|it| !it.is_empty());
    Ok(paths.map(|path| path_from_bytes(path).into()).collect())
}
