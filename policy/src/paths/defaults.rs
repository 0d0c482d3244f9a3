//! The default dispositions, which apply without any rule. A disposition says what happens to the
//! guest's reads and writes of a workspace path.
//!
//! A path is "guarded" if a program on the host might later run its content without asking, as with
//! git hooks, shell start-up files and editor settings. Writes to a guarded path are held: they
//! reach the host only when the user runs `belljar apply`.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Kind;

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
    /// Review mode holds every write.
    Review,
    /// Installed packages, which are built for the guest and may not work on the host.
    Packages,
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
            Self::Editor => "editors run what it configures",
            Self::Agent => "coding agents run what it configures",
            Self::Policy => "it is belljar's policy",
            Self::Followed => "a guarded file points at it",
            Self::SymlinkedParent => {
                "it is a symlink in place of a guarded path's parent directory"
            }
            Self::Review => "--review holds everything",
            Self::Packages => "installed packages stay in the sandbox",
            Self::Scratch => "it is belljar's temporary file",
        })
    }
}

/// The names that are held at any depth, with everything beneath them. Git's own files are held
/// too, and are not in this list.
#[doc(hidden)]
pub const GUARDED_NAMES: &[(&str, Reason)] = &[
    (".bash_aliases", Reason::Shell),
    (".bash_login", Reason::Shell),
    (".bash_logout", Reason::Shell),
    (".bash_profile", Reason::Shell),
    (".bashrc", Reason::Shell),
    (".claude", Reason::Agent),
    (".codex", Reason::Agent),
    (".cursor", Reason::Agent),
    (".devcontainer", Reason::Editor),
    (".dir-locals.el", Reason::Editor),
    (".envrc", Reason::Shell),
    (".exrc", Reason::Editor),
    (".gemini", Reason::Agent),
    (".gitconfig", Reason::GitSettings),
    (".husky", Reason::GitHook),
    (".idea", Reason::Editor),
    (".lazy.lua", Reason::Editor),
    (".lefthook", Reason::GitHook),
    (".lefthook-local", Reason::GitHook),
    (".mcp.json", Reason::Agent),
    (".nvim.lua", Reason::Editor),
    (".nvimrc", Reason::Editor),
    (".pre-commit-config.yaml", Reason::GitHook),
    (".profile", Reason::Shell),
    (".vimrc", Reason::Editor),
    (".vscode", Reason::Editor),
    (".zed", Reason::Editor),
    (".zlogin", Reason::Shell),
    (".zlogout", Reason::Shell),
    (".zprofile", Reason::Shell),
    (".zshenv", Reason::Shell),
    (".zshrc", Reason::Shell),
    ("belljar.toml", Reason::Policy),
    ("config.fish", Reason::Shell),
    ("lefthook.yml", Reason::GitHook),
];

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
    /// Anywhere else in a git directory. The git directories of submodules are here, at any depth.
    GitOther,
}

impl DirContext {
    /// Returns whether this is a git directory, such as `.git`, or is inside one.
    pub(super) fn in_git(self) -> bool {
        !matches!(self, Self::WorkTree | Self::Claude | Self::ClaudeWorktrees)
    }
}

/// Returns the context of the entry `name`, and the reason to hold it, if any. `parent` is the
/// context of its directory, and `inherited` is the reason why that directory is held.
///
/// Case is ignored, because the host's file system may ignore it too. The exceptions are `HEAD`,
/// `*.sample`, `*.code-workspace` and the names in [`is_lefthook_config`], which must match
/// exactly.
pub(super) fn classify(
    parent: DirContext,
    inherited: Option<Reason>,
    name: &[u8],
    kind: Kind,
) -> (DirContext, Option<Reason>) {
    let name_is = |other: &str| name.eq_ignore_ascii_case(other.as_bytes());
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
    if name_is(".git") && !matches!(parent, DirContext::GitHooks | DirContext::GitRemotes) {
        let reason = if is_dir {
            None
        } else {
            Some(Reason::GitPointer)
        };
        return (DirContext::GitRoot, reason);
    }

    let by_name = GUARDED_NAMES.iter().find(|(guarded, _)| name_is(guarded));
    let by_name = by_name.map(|&(_, reason)| reason);
    if parent.in_git() {
        let (context, reason) = classify_in_git(parent, name, kind);
        (context, reason.or(by_name))
    } else if name_is(".claude") {
        (DirContext::Claude, by_name)
    } else if name == b"HEAD" && !is_dir {
        // Git treats a directory as a repository only if it has a `HEAD`.
        (DirContext::WorkTree, Some(Reason::GitRepository))
    } else if is_lefthook_config(name) {
        (DirContext::WorkTree, Some(Reason::GitHook))
    } else if name.ends_with(b".code-workspace") {
        (DirContext::WorkTree, Some(Reason::Editor))
    } else {
        (DirContext::WorkTree, by_name)
    }
}

/// Returns whether `name` is a configuration file of lefthook, a tool that runs git hooks. Such a
/// name has the form `[.]lefthook[-local].EXTENSION`.
fn is_lefthook_config(name: &[u8]) -> bool {
    let name = name.strip_prefix(b".").unwrap_or(name);
    let Some(suffix) = name.strip_prefix(b"lefthook") else {
        return false;
    };
    let extension = suffix.strip_prefix(b"-local").unwrap_or(suffix);
    matches!(
        extension,
        b".yml" | b".yaml" | b".toml" | b".json" | b".jsonc"
    )
}

/// Does the work of [`classify`] for an entry inside a git directory.
fn classify_in_git(parent: DirContext, name: &[u8], kind: Kind) -> (DirContext, Option<Reason>) {
    let name_is = |other: &str| name.eq_ignore_ascii_case(other.as_bytes());
    let held = |reason| (DirContext::GitOther, Some(reason));
    match (parent, kind) {
        (DirContext::GitHooks, Kind::File) if name.ends_with(b".sample") => {
            (DirContext::GitOther, None)
        }
        (DirContext::GitHooks, _) => held(Reason::GitHook),
        (DirContext::GitRemotes, _) => held(Reason::GitSettings),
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
        (_, Kind::Directory)
            if name_is("rebase-merge") || name_is("rebase-apply") || name_is("sequencer") =>
        {
            held(Reason::GitSequence)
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

/// Returns whether `name` is a directory of installed packages, or a symlink in place of one.
pub(super) fn is_package_dir(name: &[u8], kind: Kind) -> bool {
    kind != Kind::File && matches!(name, b"node_modules" | b".venv")
}
