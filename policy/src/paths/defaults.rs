//! What is guarded without any rule: whatever the host would later run without being asked.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Kind;

/// How the names of belljar's own temporary files in a workspace begin. They are always hidden.
#[doc(hidden)]
pub const SCRATCH_PREFIX: &str = ".belljar-tmp-";

/// Why belljar itself gives a path its disposition.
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
    /// A file or link that sends git to another directory.
    GitPointer,
    /// The plan of a rebase or the like, which can name commands.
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
    /// What a guarded file points at.
    Followed,
    /// A symlink in place of a directory on the way to a guarded path.
    Detour,
    /// Everything is held.
    Review,
    /// Installed packages, which are built for one system.
    Packages,
    /// One of belljar's own temporary files.
    Scratch,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::GitHook => "git runs hooks",
            Self::GitConfig | Self::GitSettings => "git config can name programs to run",
            Self::GitPointer => "it sends git to another directory",
            Self::GitSequence => "`git rebase --continue` runs what it lists",
            Self::GitRepository => "git would trust the config and hooks beside it",
            Self::Shell => "shells run it",
            Self::Editor => "editors run what it configures",
            Self::Agent => "coding agents run what it configures",
            Self::Policy => "it is belljar's policy",
            Self::Followed => "a guarded file points at it",
            Self::Detour => "it is a symlink on the way to a guarded path",
            Self::Review => "--review holds everything",
            Self::Packages => "installed packages stay in the sandbox",
            Self::Scratch => "it is belljar's temporary file",
        })
    }
}

/// The names that are held at any depth, with all that is beneath them. Git's own come on top.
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

/// Where a path lies, for the names whose meaning depends on that.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Place {
    #[default]
    Checkout,
    /// `.claude` itself.
    Claude,
    /// `.claude/worktrees`, whose children are checkouts.
    ClaudeWorktrees,
    /// A git directory itself, or one of its `worktrees/ID`.
    GitTop,
    /// A git directory's `worktrees`.
    GitWorktrees,
    /// In `refs` or `logs`, where users choose the names.
    GitRefs,
    /// `refs` in a submodule's git directory, or a submodule of that name.
    GitInnerRefs,
    /// A git directory's `remotes` or `branches`, the old way to name remotes.
    GitRemotes,
    /// A git directory's `hooks`.
    GitHooks,
    /// Anywhere else in a git directory. Submodules have theirs here, at any depth.
    GitInside,
}

impl Place {
    pub(super) fn in_git(self) -> bool {
        !matches!(self, Self::Checkout | Self::Claude | Self::ClaudeWorktrees)
    }
}

/// The place of `name` in a directory at `parent`, and why it is held, given why that one is.
///
/// Case is ignored, since the host's file system may ignore it too.
pub(super) fn step(
    parent: Place,
    inherited: Option<Reason>,
    name: &[u8],
    kind: Kind,
) -> (Place, Option<Reason>) {
    let is = |other: &str| name.eq_ignore_ascii_case(other.as_bytes());
    let is_dir = kind == Kind::Directory;
    if parent == Place::Claude && is_dir && is("worktrees") {
        return (Place::ClaudeWorktrees, None);
    }
    if inherited.is_some() {
        let place = if parent.in_git() || (is_dir && is(".git")) {
            Place::GitInside
        } else {
            Place::Checkout
        };
        return (place, inherited);
    }
    if is(".git") && !matches!(parent, Place::GitHooks | Place::GitRemotes) {
        return (Place::GitTop, (!is_dir).then_some(Reason::GitPointer));
    }
    let by_name = GUARDED_NAMES.iter().find(|(guarded, _)| is(guarded));
    let by_name = by_name.map(|&(_, reason)| reason);
    if parent.in_git() {
        let (place, reason) = step_in_git(parent, name, kind);
        (place, reason.or(by_name))
    } else if is(".claude") {
        (Place::Claude, by_name)
    } else if name == b"HEAD" && !is_dir {
        // Git takes no directory for a repository without it.
        (Place::Checkout, Some(Reason::GitRepository))
    } else if is_lefthook_config(name) {
        (Place::Checkout, Some(Reason::GitHook))
    } else if name.ends_with(b".code-workspace") {
        (Place::Checkout, Some(Reason::Editor))
    } else {
        (Place::Checkout, by_name)
    }
}

fn is_lefthook_config(name: &[u8]) -> bool {
    let ending = name
        .strip_prefix(b".")
        .unwrap_or(name)
        .strip_prefix(b"lefthook");
    let ending = ending.map(|ending| ending.strip_prefix(b"-local").unwrap_or(ending));
    matches!(
        ending,
        Some(b".yml" | b".yaml" | b".toml" | b".json" | b".jsonc")
    )
}

fn step_in_git(parent: Place, name: &[u8], kind: Kind) -> (Place, Option<Reason>) {
    let is = |other: &str| name.eq_ignore_ascii_case(other.as_bytes());
    let held = |reason| (Place::GitInside, Some(reason));
    match (parent, kind) {
        (Place::GitHooks, Kind::File) if name.ends_with(b".sample") => (Place::GitInside, None),
        (Place::GitHooks, _) => held(Reason::GitHook),
        (Place::GitRemotes, _) => held(Reason::GitSettings),
        (_, Kind::Symlink) => held(Reason::GitPointer),
        (_, Kind::File) if is("commondir") => held(Reason::GitPointer),
        // A branch may be called `config`, and `refs/remotes/origin` has a `HEAD`. Without
        // `objects`, such a directory is still no repository.
        (Place::GitRefs, _) if is("objects") => held(Reason::GitRepository),
        (Place::GitRefs, _) => (Place::GitRefs, None),
        (_, Kind::Directory) if is("hooks") => (Place::GitHooks, None),
        (Place::GitWorktrees, Kind::Directory) => (Place::GitTop, None),
        (Place::GitTop, Kind::Directory) if is("refs") || is("logs") => (Place::GitRefs, None),
        (Place::GitTop, Kind::Directory) if is("worktrees") => (Place::GitWorktrees, None),
        (_, Kind::Directory) if is("refs") => (Place::GitInnerRefs, None),
        (_, Kind::Directory)
            if parent != Place::GitInnerRefs && (is("remotes") || is("branches")) =>
        {
            (Place::GitRemotes, None)
        }
        (_, Kind::Directory) if is("rebase-merge") || is("rebase-apply") || is("sequencer") => {
            held(Reason::GitSequence)
        }
        (_, Kind::File) if is("config") || is("config.worktree") => held(Reason::GitConfig),
        // The host's git renames its lock file over the config, with whatever is in it by then.
        (_, Kind::File) if is("config.lock") || is("config.worktree.lock") => {
            held(Reason::GitSettings)
        }
        (_, Kind::File) if is("gitdir") || is("alternates") => held(Reason::GitPointer),
        _ => (Place::GitInside, None),
    }
}

/// Whether `name` is a directory of installed packages.
pub(super) fn is_packages(name: &[u8], kind: Kind) -> bool {
    kind != Kind::File && matches!(name, b"node_modules" | b".venv")
}
