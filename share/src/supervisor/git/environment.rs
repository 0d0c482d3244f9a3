//! Reads the git configuration around the workspace, where the jailed file server cannot look.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

use belljar_policy::paths::Followed;

use crate::common::disk::{RootDir, parent};
use crate::common::git::{
    Config, GitEnvironment, OuterGitDir, ReferenceFollower, head_branch, path_from_bytes,
    pointer_target,
};
use crate::supervisor::search_path;

/// Collects the git environment of `workspace`, which must be canonical.
///
/// Also returns the absolute paths that git may run or read, such as hook directories and included
/// configs, so that the guest can be kept from changing them. They come from the workspace's
/// repository, the repositories that enclose it, and the user's and the system's git configs. The
/// workspace's directories on the user's `PATH` are among them too.
pub(crate) fn inspect_environment(
    workspace: &Path,
) -> io::Result<(GitEnvironment, Vec<(PathBuf, Followed)>)> {
    let fs_root = Path::new("/");
    let root = RootDir::new(fs_root)?;
    let relative = |path: &Path| path.strip_prefix(fs_root).ok().map(Path::to_owned);
    let workspace_from_root = relative(workspace).unwrap_or_default();
    let outer = outer_git_dir(&root, workspace);
    let head_dir = match &outer {
        Some(outer) => outer.path.join(&outer.head_dir),
        None => workspace.join(".git"),
    };
    let head = relative(&head_dir).and_then(|dir| root.read_small_file(&dir.join("HEAD")));
    let mut git_env = GitEnvironment {
        workspace: workspace.into(),
        outer,
        home: env::var_os("HOME"),
        relative_hooks: Vec::new(),
        branch: head.as_deref().and_then(head_branch).map(Into::into),
        mounted_in_place: Vec::new(),
    };

    let mut follower = ReferenceFollower::new(&root, fs_root, &git_env);
    for config in user_configs().iter().filter_map(|path| relative(path)) {
        // It may be a symlink into the workspace, as dotfiles often are.
        follower.guard_target(Path::new(""), &config);
        follower.follow_config(&config, [&workspace_from_root; 2], 0);
    }
    if git_env.outer.is_some() {
        follower.follow_checkout(&workspace_from_root);
    }
    let relative_hooks = follower.relative_hooks.clone();
    for enclosing in workspace_from_root.ancestors() {
        follower.follow_checkout(enclosing);
    }
    let found = follower.finish()?.into_iter();
    let found = found
        .map(|(path, what)| (fs_root.join(path), what))
        .chain(search_path::entries_beneath(workspace))
        .collect();
    git_env.relative_hooks = relative_hooks;
    Ok((git_env, found))
}

/// Returns the paths of the system's and the user's git config files.
pub(super) fn user_configs() -> Vec<PathBuf> {
    let variable = |name| env::var_os(name).map(PathBuf::from);
    let home = variable("HOME").unwrap_or_default();
    let config = variable("XDG_CONFIG_HOME").unwrap_or_else(|| home.join(".config"));
    let system = variable("GIT_CONFIG_SYSTEM").unwrap_or_else(|| "/etc/gitconfig".into());
    let global = variable("GIT_CONFIG_GLOBAL").unwrap_or_else(|| home.join(".gitconfig"));
    vec![system, config.join("git/config"), global]
}

/// Returns the workspace's git directory, if that is outside the workspace.
///
/// The workspace's `.git` file could name any of the user's repositories. So this function returns
/// `None` unless the repository also points back to the workspace. A guest that can write only the
/// workspace cannot forge that reference.
pub(super) fn outer_git_dir(root: &RootDir, workspace: &Path) -> Option<OuterGitDir> {
    // A path that cannot be read or resolved proves no link, so the result is then `None`.
    let text = |path: PathBuf| root.read_small_file(path.strip_prefix("/").ok()?);
    let resolve = |dir: &Path, to: &[u8]| {
        fs::canonicalize(dir.join(path_from_bytes(to.trim_ascii_end()))).ok()
    };
    let pointer = text(workspace.join(".git"))?;
    let git_dir = fs::canonicalize(workspace.join(pointer_target(&pointer)?)).ok()?;
    let common = match text(git_dir.join("commondir")) {
        Some(common) => {
            // A linked worktree points back with its `gitdir` file.
            let common = resolve(&git_dir, &common)?;
            let back_reference = resolve(&git_dir, &text(git_dir.join("gitdir"))?)?;
            let is_linked = back_reference == workspace.join(".git")
                && parent(&git_dir) == common.join("worktrees");
            if !is_linked {
                return None;
            }
            common
        }
        None => {
            // A submodule points back with `core.worktree`.
            let mut configs = ["config.worktree", "config"].into_iter();
            let back_reference = configs.find_map(|name| {
                let config = Config::parse(&text(git_dir.join(name))?)?;
                resolve(&git_dir, config.last("core", "worktree")?)
            })?;
            if back_reference != workspace {
                return None;
            }
            git_dir.clone()
        }
    };

    if common.starts_with(workspace) {
        return None;
    }
    let head_dir = git_dir.strip_prefix(&common).ok()?.into();
    Some(OuterGitDir {
        path: common,
        head_dir,
    })
}
