//! What lies outside the workspace and bears on git inside it. The jailed server cannot look there.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

use belljar_policy::paths::Followed;

use crate::common::disk::{Root, parent};
use crate::common::git::{Config, Follower, Outer, Surroundings, path_of, pointer_target};

/// Looks round `workspace`, which is canonical. Also returns the absolute paths that its own
/// repository, those that enclose it and the user's own config point at.
pub(crate) fn survey(workspace: &Path) -> io::Result<(Surroundings, Vec<(PathBuf, Followed)>)> {
    let top = Path::new("/");
    let root = Root::new(top)?;
    let relative = |path: &Path| path.strip_prefix(top).ok().map(Path::to_owned);
    let here = relative(workspace).unwrap_or_default();
    let mut around = Surroundings {
        workspace: workspace.into(),
        outer: outer_git_dir(&root, workspace),
        home: env::var_os("HOME"),
        relative_hooks: Vec::new(),
    };

    let mut follower = Follower::new(&root, top, &around);
    for config in user_configs().iter().filter_map(|path| relative(path)) {
        follower.config(&config, [&here; 2], 0);
    }
    if around.outer.is_some() {
        follower.checkout(&here);
    }
    let relative_hooks = follower.relative_hooks.clone();
    for enclosing in here.ancestors() {
        follower.checkout(enclosing);
    }
    let found = follower.finish()?.into_iter();
    let found = found.map(|(path, what)| (top.join(path), what)).collect();
    around.relative_hooks = relative_hooks;
    Ok((around, found))
}

fn user_configs() -> Vec<PathBuf> {
    let variable = |name| env::var_os(name).map(PathBuf::from);
    let home = variable("HOME").unwrap_or_default();
    let config = variable("XDG_CONFIG_HOME").unwrap_or_else(|| home.join(".config"));
    let system = variable("GIT_CONFIG_SYSTEM").unwrap_or_else(|| "/etc/gitconfig".into());
    let global = variable("GIT_CONFIG_GLOBAL").unwrap_or_else(|| home.join(".gitconfig"));
    vec![system, config.join("git/config"), global]
}

/// The workspace's `.git` could name any repository of the user's. One is shared only if it
/// points back, which nothing in the workspace can make it do.
fn outer_git_dir(root: &Root, workspace: &Path) -> Option<Outer> {
    let text = |path: PathBuf| root.text(path.strip_prefix("/").ok()?);
    let lead =
        |dir: &Path, to: &[u8]| fs::canonicalize(dir.join(path_of(to.trim_ascii_end()))).ok();
    let pointer = text(workspace.join(".git"))?;
    let own = fs::canonicalize(workspace.join(pointer_target(&pointer)?)).ok()?;
    let common = match text(own.join("commondir")) {
        Some(common) => {
            let common = lead(&own, &common)?;
            let back = lead(&own, &text(own.join("gitdir"))?)?;
            let linked = back == workspace.join(".git") && parent(&own) == common.join("worktrees");
            linked.then_some(common)?
        }
        None => {
            let mut configs = ["config.worktree", "config"].into_iter();
            let back = configs.find_map(|name| {
                let config = Config::parse(&text(own.join(name))?)?;
                lead(&own, config.last("core", "worktree")?)
            })?;
            (back == workspace).then(|| own.clone())?
        }
    };
    let own = own.strip_prefix(&common).ok()?.into();
    (!common.starts_with(workspace)).then_some(Outer {
        path: common,
        head_dir: own,
    })
}
