//! The default dispositions, which apply without any rule. A disposition says what happens to the
//! guest's reads and writes of a workspace path.
//!
//! A path is "guarded" if a program on the host might later run its content without asking, as with
//! git hooks, shell start-up files and editor settings. Writes to a guarded path are held: they
//! reach the host only when the user runs `belljar apply`. `names.toml` lists most of them.
//! This file has the rules for git's own files, whose meaning depends on where they are.

use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::Kind;
use super::fold::Fold;
use super::git_sequence::{GIT_SEQUENCE_DIRS, is_plain_data};
use super::names::FullPath;

/// The name prefix of belljar's temporary files in a workspace. Such files are always hidden.
#[doc(hidden)]
pub const SCRATCH_PREFIX: &str = ".belljar-tmp-";

/// The reason for a default disposition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Reason {
    /// A git hook, or the configuration of a tool that installs itself as one.
    GitHook,
    /// A repository's configuration.
    GitConfig,
    /// Configuration that git reads or installs, other than a repository's own.
    GitSettings,
    /// A file or symlink that redirects git to another directory.
    GitPointer,
    /// The to-do list of a rebase or a similar operation, which can contain commands.
    GitSequence,
    /// A name that would turn its directory into a repository.
    GitRepository,
    /// A file that a shell reads when it starts or changes directory.
    Shell,
    /// The configuration of a tool that chooses versions of other tools.
    VersionManager,
    /// A package manager's configuration that names code for it to load.
    PackageManager,
    /// The configuration of a version control tool other than git.
    VersionControl,
    /// An editor's configuration.
    Editor,
    /// A coding agent's configuration.
    Agent,
    /// belljar's own policy.
    Policy,
    /// A path that a guarded file refers to.
    Followed,
    /// A symlink in place of a parent directory of a guarded path.
    #[serde(rename = "detour")]
    SymlinkedParent,
    /// A symlink in place of a parent directory of a name that is held or local by default.
    Redirect,
    /// Review mode holds every write.
    Review,
    /// Installed packages, which are built for the guest and may not work on the host.
    Packages,
    /// A cache of compiled code, which the host would run in place of the source.
    Cache,
    /// A path with a local name that git tracks, or a new one among such paths.
    Tracked,
    /// An 8.3 name, which the file system may take for any other.
    ShortName,
    /// One of belljar's own temporary files.
    Scratch,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::GitHook => "git runs hooks",
            Self::GitConfig | Self::GitSettings => "git config can name programs to run",
            Self::GitPointer => "it redirects git to another directory",
            Self::GitSequence => "`git rebase --continue` runs what it lists",
            Self::GitRepository => "git would trust the config and hooks beside it",
            Self::Shell => "shells run it",
            Self::VersionManager => "version managers run what it configures",
            Self::PackageManager => "package managers run what it configures",
            Self::VersionControl => "version control tools run what it configures",
            Self::Editor => "editors run what it configures",
            Self::Agent => "coding agents run what it configures",
            Self::Policy => "it is belljar's policy",
            Self::Followed => "your PATH or a guarded file points at it",
            Self::SymlinkedParent | Self::Redirect => {
                "it is a symlink in place of a guarded path's parent directory"
            }
            Self::Review => "--review holds everything",
            Self::Packages => "installed packages stay in the sandbox",
            Self::Cache => "caches of compiled code stay in the sandbox",
            Self::Tracked => "git tracks packages or caches here, which the host may run",
            Self::ShortName => "this file system may take it for another file's short name",
            Self::Scratch => "it is belljar's temporary file",
        })
    }
}

/// The kind of directory that a path is, or is inside. The meaning of some names depends on it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum DirContext {
    /// An ordinary directory, outside any git directory.
    #[default]
    WorkTree,
    /// `.claude` itself.
    Claude,
    /// `.claude/worktrees`, whose children are checkouts.
    ClaudeWorktrees,
    /// A git directory itself, or one of its `worktrees/ID`.
    GitRoot,
    /// A git directory's `worktrees`.
    GitWorktrees,
    /// In `refs` or `logs`, where users choose the names.
    GitRefs,
    /// `refs` in a submodule's git directory, or a submodule of that name.
    GitNestedRefs,
    /// A git directory's `remotes` or `branches`, the old way to name remotes.
    GitRemotes,
    /// A git directory's `hooks`.
    GitHooks,
    /// The state of an unfinished command, such as a git directory's `rebase-merge`.
    GitSequence,
    /// Anywhere else in a git directory. The git directories of submodules are here, at any depth.
    GitOther,
}

impl DirContext {
    /// Returns whether this is a git directory, such as `.git`, or is inside one.
    pub(super) fn in_git(self) -> bool {
        !matches!(self, Self::WorkTree | Self::Claude | Self::ClaudeWorktrees)
    }
}

/// Returns the context of the entry at `path`, and the reason to hold it, if any. `parent` is the
/// context of its directory, and `inherited` is the reason why that directory is held.
///
/// Every spelling of a name counts, because the files may be copied to a file system that ignores
/// case. The exception is `HEAD`, as `head` is an ordinary name: it follows `fold`.
pub(super) fn classify(
    parent: DirContext,
    inherited: Option<Reason>,
    path: FullPath,
    kind: Kind,
    fold: Fold,
) -> (DirContext, Option<Reason>) {
    let spelled = path.relative.file_name().unwrap_or_default().as_bytes();
    let name = &*Fold::Case.name(spelled);
    let name_is = |other: &str| name == other.as_bytes();
    let is_dir = kind == Kind::Directory;
    // `.claude` is held, but the checkouts in `.claude/worktrees` are ordinary work trees.
    if parent == DirContext::Claude && is_dir && name_is("worktrees") {
        return (DirContext::ClaudeWorktrees, None);
    }
    if inherited.is_some() {
        let context = if parent.in_git() || (is_dir && name_is(".git")) {
            DirContext::GitOther
        } else {
            DirContext::WorkTree
        };
        return (context, inherited);
    }
    let holds_any_name = matches!(
        parent,
        DirContext::GitHooks | DirContext::GitRemotes | DirContext::GitSequence
    );
    if name_is(".git") && !holds_any_name {
        let reason = if is_dir {
            None
        } else {
            Some(Reason::GitPointer)
        };
        return (DirContext::GitRoot, reason);
    }

    let by_name = path.held(kind);
    if parent.in_git() {
        // `sequencer/head` is data, but a `HEAD` would make the directory a repository.
        if parent == DirContext::GitSequence && spelled == b"HEAD" {
            return (DirContext::GitOther, Some(Reason::GitSequence));
        }
        let (context, reason) = classify_in_git(parent, name, kind);
        // A branch, a worktree or a submodule may be called `rust-toolchain`.
        let by_name = by_name.filter(|_| parent == DirContext::GitRoot || name.starts_with(b"."));
        return (context, reason.or(by_name));
    }
    if name_is(".claude") {
        return (DirContext::Claude, by_name);
    }
    let is_in_jj_dir = || {
        let dir = path.relative.parent().and_then(Path::file_name);
        dir.is_some_and(|dir| *Fold::Case.name(dir.as_bytes()) == *b".jj")
    };
    let reason = match kind {
        _ if by_name.is_some() => by_name,
        Kind::Directory => None,
        // Git treats a directory as a repository only if it has a `HEAD`.
        _ if spelled == b"HEAD" || (fold == Fold::Case && name_is("head")) => {
            Some(Reason::GitRepository)
        }
        // As a file, it points Jujutsu to another repository and its configuration.
        _ if name_is("repo") && is_in_jj_dir() => Some(Reason::VersionControl),
        Kind::Symlink if path.is_parent_of_listed() => Some(Reason::Redirect),
        _ => None,
    };
    (DirContext::WorkTree, reason)
}

/// Does the work of [`classify`] for an entry inside a git directory. `name` is folded.
fn classify_in_git(parent: DirContext, name: &[u8], kind: Kind) -> (DirContext, Option<Reason>) {
    let name_is = |other: &str| name == other.as_bytes();
    let held = |reason| (DirContext::GitOther, Some(reason));
    match (parent, kind) {
        (DirContext::GitHooks, Kind::File) if name.ends_with(b".sample") => {
            (DirContext::GitOther, None)
        }
        (DirContext::GitHooks, _) => held(Reason::GitHook),
        (DirContext::GitRemotes, _) => held(Reason::GitSettings),
        (DirContext::GitSequence, Kind::File) if is_plain_data(name) => {
            (DirContext::GitOther, None)
        }
        (DirContext::GitSequence, _) => held(Reason::GitSequence),
        (_, Kind::Symlink) => held(Reason::GitPointer),
        (_, Kind::File) if name_is("commondir") => held(Reason::GitPointer),
        // A branch may be called `config`, and `refs/remotes/origin` has a `HEAD`, so those names
        // are not held here. Such a directory cannot become a repository without `objects`.
        (DirContext::GitRefs, _) if name_is("objects") => held(Reason::GitRepository),
        (DirContext::GitRefs, _) => (DirContext::GitRefs, None),
        (_, Kind::Directory) if name_is("hooks") => (DirContext::GitHooks, None),
        (DirContext::GitWorktrees, Kind::Directory) => (DirContext::GitRoot, None),
        (DirContext::GitRoot, Kind::Directory) if name_is("refs") || name_is("logs") => {
            (DirContext::GitRefs, None)
        }
        (DirContext::GitRoot, Kind::Directory) if name_is("worktrees") => {
            (DirContext::GitWorktrees, None)
        }
        (_, Kind::Directory) if name_is("refs") => (DirContext::GitNestedRefs, None),
        (_, Kind::Directory)
            if parent != DirContext::GitNestedRefs
                && (name_is("remotes") || name_is("branches")) =>
        {
            (DirContext::GitRemotes, None)
        }
        (_, Kind::Directory) if GIT_SEQUENCE_DIRS.into_iter().any(name_is) => {
            (DirContext::GitSequence, None)
        }
        (_, Kind::File) if name_is("config") || name_is("config.worktree") => {
            held(Reason::GitConfig)
        }
        // The host's git renames its lock file over the config, with whatever is in it by then.
        (_, Kind::File) if name_is("config.lock") || name_is("config.worktree.lock") => {
            held(Reason::GitSettings)
        }
        (_, Kind::File) if name_is("gitdir") || name_is("alternates") => held(Reason::GitPointer),
        _ => (DirContext::GitOther, None),
    }
}
