//! Gives the guest the name and email address under which the user commits in this workspace.

use std::path::Path;

use belljar_supervisor::spec::FileTemplate;
use tracing::warn;

use crate::Dirs;
use crate::host_tools::HostTools;

/// The weakest of git's per-user files, so that the image's and the repository's settings override
/// it.
const GUEST_FILE: &str = "~/.config/git/config";

/// Runs `git config` on the host, and returns a configuration file for the guest with `user.name`
/// and `user.email`. Returns `None` if the host has neither, or git cannot be run.
///
/// No other setting is passed on, because those name helpers and keys, and can hold tokens.
pub(super) fn identity(dirs: &Dirs, workspace: &Path) -> Option<FileTemplate> {
    let host = HostTools::new(dirs, workspace)
        .inspect_err(|error| warn!(%error, "cannot read git's identity"))
        .ok()?;
    let pattern = r"^user\.(name|email)$";
    let mut command = host.command(&["git", "config", "--null", "--get-regexp", pattern]);
    // git needs the repository, because an `includeIf` can choose the identity by it. That is safe
    // even if a guest wrote the repository's settings: `git config` runs no program that they name.
    let mut repositories = workspace.ancestors().map(|it| it.join(".git"));
    if let Some(repository) = repositories.find(|it| it.exists()) {
        command.env("GIT_DIR", repository);
    }
    // `run` logs a failure.
    let output = host.run(command).ok().filter(|output| output.succeeded)?;

    let mut text = String::from("[user]\n");
    for entry in output.stdout.split('\0') {
        if let Some((key @ ("user.name" | "user.email"), value)) = entry.split_once('\n')
            && !value.contains(char::is_control)
        {
            let value = value.replace('\\', r"\\").replace('"', "\\\"");
            text += &format!("\t{} = \"{value}\"\n", key.trim_start_matches("user."));
        }
    }
    Some(FileTemplate {
        path: GUEST_FILE.into(),
        text,
        values: Vec::new(),
    })
}
