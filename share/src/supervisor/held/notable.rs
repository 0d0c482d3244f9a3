//! Picks the files that the summary names, among those that have reached the host.
//!
//! No list of what the host would run is complete. So the summary also names what the user would not
//! see in `git status`, and the new dot entries at the top, where tools look for their settings.

use std::collections::{BTreeSet, HashSet};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use belljar_policy::paths::{Disposition, GIT_SEQUENCE_DIRS, Kind, Mention, Reason, mention};
use tracing::warn;

use super::Action;
use super::scan::HeldTree;
use crate::common::config::Role;
use crate::common::disk::{RootDir, parent};
use crate::supervisor::git;
use crate::supervisor::journal::{Landed, Reader, staged_or_committed};

/// The files in a git directory's `info` that change what git runs or shows.
const GIT_INFO_FILES: [&str; 4] = ["attributes", "exclude", "grafts", "sparse-checkout"];

/// The changes on the host that the user should know of by name. Each path is in one list only. It
/// is relative to the workspace, or absolute in a volume, and that of a directory ends in `/`. The
/// guest chose the paths, so escape them before printing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Notable {
    /// Files that are held or local by default, or have masked values, and that the guest staged or
    /// committed. Git on the host would write those versions.
    pub committed: Vec<String>,
    /// Instructions for coding agents, such as `AGENTS.md`.
    pub instructions: Vec<String>,
    /// Files that change what git runs or shows, such as `.gitattributes` and `.git/info/exclude`.
    pub git_settings: Vec<String>,
    /// The directories of a rebase, `am` or cherry-pick that the guest left unfinished. Continuing
    /// it on the host applies the commits or patches that the guest chose.
    pub unfinished: Vec<String>,
    /// Files that `git status` does not show, or their topmost ignored directories.
    pub not_in_status: Vec<String>,
    /// New files and directories at the top whose names start with a dot.
    pub new_dot_entries: Vec<String>,
}

impl Notable {
    /// Returns what is notable among `landed`, the changes to the host since the checkpoint `start`.
    pub(super) fn of_run(
        trees: &[HeldTree],
        reader: &Reader<'_>,
        start: u32,
        landed: &[Landed<'_>],
    ) -> Self {
        let mut notable = Self::default();
        if landed.is_empty() {
            return notable;
        }
        for tree in trees {
            let role = tree.view.config.role;
            let in_tree = landed.iter().filter_map(|it| {
                let is_here = reader.journal.manifest.tree(it.at.tree)?.role == role;
                is_here.then_some((it.at.path.clone(), it.action()?))
            });
            notable.add(tree, &in_tree.collect::<Vec<_>>());
            if !role.is_work_tree() {
                continue;
            }
            let is_guarded = |path: &Path| {
                let decision = tree.view.rules.decide(path, false);
                let is_held =
                    matches!(decision.disposition, Disposition::Hold | Disposition::Local)
                        && decision.reason.is_some_and(|it| it != Reason::Review);
                // A checkout would write the placeholders over the real values, without a word if
                // the file is ignored. And once it is tracked, `git commit -a` takes the real ones.
                let is_masked = || tree.view.rules.scope(path, Kind::File).mask().is_some();
                is_held || (is_masked() && tree.has_masked_values(path).unwrap_or(true))
            };
            for path in staged_or_committed(reader, start, landed, role, is_guarded) {
                notable
                    .committed
                    .push(tree.display_path(&path).display().to_string());
            }
        }
        notable
    }

    /// Adds the notable ones among `landed`: the files that the guest changed on the host in `tree`,
    /// relative to it. Pass those in git directories too. Directories are skipped.
    fn add(&mut self, tree: &HeldTree, landed: &[(PathBuf, Action)]) {
        if landed.is_empty() {
            return;
        }
        let host = &tree.view.host;
        let mut instructions = BTreeSet::new();
        let mut git_settings = BTreeSet::new();
        let mut unfinished = BTreeSet::new();
        let mut files = Vec::new();
        let mut added = HashSet::new();
        for (path, action) in landed {
            let exists = matches!(host.stat(path), Ok(Some(meta)) if !meta.is_dir());
            if !exists && *action != Action::Deleted {
                continue;
            }
            let scope = tree.view.rules.scope(path, Kind::File);
            // The guest cannot have written such a file. It is the host's, and moved with a parent.
            if tree.view.rules.decision(scope).disposition == Disposition::Local {
                continue;
            }
            if tree.view.config.role == Role::Git || scope.in_git_dir() {
                if exists && is_git_setting(host, path, *action) {
                    git_settings.insert(path.as_path());
                }
                let dir = parent(path);
                if exists && GIT_SEQUENCE_DIRS.iter().any(|name| dir.ends_with(name)) {
                    unfinished.insert(dir);
                }
                continue;
            }
            match mention(path) {
                Some((Mention::Instructions, named)) => _ = instructions.insert(named),
                Some((Mention::GitView, named)) => _ = git_settings.insert(named),
                _ => {}
            }
            if exists {
                files.push(path.as_path());
            }
            if *action == Action::Added {
                added.insert(path.as_path());
            }
        }

        let unshown = git::not_in_status(&tree.view.config.git, &files).unwrap_or_else(|error| {
            warn!(%error, "cannot tell which changes git shows");
            files.iter().map(PathBuf::from).collect()
        });
        let tops: BTreeSet<_> = added.iter().filter_map(|path| path.iter().next()).collect();
        let dots = tops
            .into_iter()
            .filter(|it| it.as_bytes().starts_with(b"."));
        let new_dots = dots.map(Path::new).filter(|top| is_new(host, top, &added));

        let mut named = HashSet::new();
        let mut add = |list: &mut Vec<String>, paths: Vec<&Path>| {
            for path in paths {
                if !path.ancestors().any(|it| named.contains(it)) {
                    named.insert(path.to_owned());
                    let slash = if host.has_dir(path).unwrap_or(false) {
                        "/"
                    } else {
                        ""
                    };
                    list.push(format!("{}{slash}", tree.display_path(path).display()));
                }
            }
        };
        add(&mut self.instructions, Vec::from_iter(instructions));
        add(&mut self.git_settings, Vec::from_iter(git_settings));
        add(&mut self.unfinished, Vec::from_iter(unfinished));
        add(
            &mut self.not_in_status,
            unshown.iter().map(PathBuf::as_path).collect(),
        );
        add(&mut self.new_dot_entries, new_dots.collect());
    }
}

/// Returns whether the file at `path`, in a git directory, changes what git runs or shows.
fn is_git_setting(host: &RootDir, path: &Path, action: Action) -> bool {
    if parent(path).ends_with("refs/replace") {
        return true;
    }
    if !parent(path).ends_with("info") || !GIT_INFO_FILES.iter().any(|it| path.ends_with(it)) {
        return false;
    }
    // `git init` writes an `exclude` that has only comments.
    let is_template = |text: Vec<u8>| {
        let mut lines = text.split(|&byte| byte == b'\n');
        lines.all(|line| line.is_empty() || line.starts_with(b"#"))
    };
    action != Action::Added || !host.read_small_file(path).is_some_and(is_template)
}

/// Returns whether the guest added every file at and beneath `top`.
fn is_new(host: &RootDir, top: &Path, added: &HashSet<&Path>) -> bool {
    let all_added = host.walk(top, |path, meta| {
        if meta.is_dir() || added.contains(path) {
            Ok(true)
        } else {
            Err(io::ErrorKind::AlreadyExists.into())
        }
    });
    !all_added.is_err_and(|error| error.kind() == io::ErrorKind::AlreadyExists)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::testing::Fixture;

    /// Writes `files` on the host, and returns what is notable about that.
    fn after_writing(fixture: &Fixture, files: &[(&str, &str)], then: impl FnOnce()) -> Notable {
        drop(fixture.start());
        let mut landed = Vec::new();
        for (path, content) in files {
            let action = fixture
                .read(path)
                .map_or(Action::Added, |_| Action::Modified);
            landed.push((PathBuf::from(path), action));
            fixture.put(path, content);
        }
        then();
        let mut notable = Notable::default();
        notable.add(fixture.held().tree(Role::Workspace).unwrap(), &landed);
        notable
    }

    #[test]
    fn each_kind_is_named_once() {
        let fixture = Fixture::new(&[("a/kept.log", ""), (".github/CODEOWNERS", "")]).committed();
        let files = [
            (".gitignore", "*.log\ndist/\n{a,b}.py\n"),
            (".git/info/exclude", "evil.py\nCLAUDE.md\n"),
            (".git/index.old", ""),
            (".github/notes", ""),
            (".newtool/a/b", ""),
            ("a/.gitattributes", ""),
            ("a/evil.py", ""),
            ("a/kept.log", "tracked"),
            ("a.py", ""),
            ("b/.gitignore", "*"),
            ("b/c", ""),
            ("CLAUDE.md", ""),
            ("dist/a/b", ""),
            ("dist/c", ""),
            ("nested/.git/info/exclude", "# template\n"),
            ("nested/a.log", ""),
        ];
        let notable = after_writing(&fixture, &files, || {});
        assert_eq!(notable.instructions, ["CLAUDE.md"]);
        assert_eq!(
            notable.git_settings,
            [".git/info/exclude", "a/.gitattributes"]
        );
        let unshown = ["a/evil.py", "b/.gitignore", "b/c", "dist/", "nested/a.log"];
        assert_eq!(notable.not_in_status, unshown);
        assert_eq!(notable.new_dot_entries, [".gitignore", ".newtool/"]);
    }

    /// Each trick keeps its file out of the real `git status`, and not out of the summary.
    #[test]
    fn hiding_from_git_is_named() {
        let tracked = ["assumed", "committed", "shown", "skipped", "stale"];
        let fixture = Fixture::new(&tracked.map(|path| (path, "old"))).committed();
        let age = |path: &str| {
            let file = fs::File::open(fixture.path(path)).unwrap();
            file.set_modified(std::time::UNIX_EPOCH + std::time::Duration::from_secs(9))
                .unwrap();
        };
        age("stale");
        fixture.git(".", "config core.trustctime false");
        fixture.git(".", "update-index --refresh");
        let mut files = Vec::from(tracked.map(|path| (path, "new")));
        files.extend([("d/.gitignore", "[[:punct:]]*\n[[:alpha:]]\n"), ("d/e", "")]);
        let notable = after_writing(&fixture, &files, || {
            age("stale");
            fs::write(fixture.path("shown"), "longer").unwrap();
            fixture.git(".", "update-index --assume-unchanged assumed");
            fixture.git(".", "update-index --skip-worktree skipped");
            fixture.git(".", "commit -qm second committed");
        });
        assert_eq!(fixture.git(".", "status --porcelain"), " M shown");
        let unshown = ["assumed", "d/.gitignore", "d/e", "skipped", "stale"];
        assert_eq!(notable.not_in_status, unshown);
    }

    /// The enclosing repository's rules count. Without any repository, nothing is hidden from git.
    #[test]
    fn workspace_below_the_checkout() {
        let fixture = Fixture::new(&[("../.gitignore", "work/\n")]);
        let files = [("a/b", ""), ("c", "")];
        assert_eq!(after_writing(&fixture, &files, || {}), Notable::default());
        fixture.git("../", "init -q");
        assert_eq!(
            after_writing(&fixture, &files, || {}).not_in_status,
            ["a/", "c"]
        );
    }
}
