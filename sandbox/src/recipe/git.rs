//! The name and address under which the user commits in this workspace.

use std::path::Path;

use belljar_supervisor::spec::FileTemplate;

use crate::Dirs;
use crate::host_tools::HostTools;

/// Git's weakest file of the user's, so that the image's and the repository's own still count.
const GUEST_FILE: &str = "~/.config/git/config";

/// Nothing else of git's settings is passed on: they name helpers and keys, and can hold tokens.
pub(super) fn identity(dirs: &Dirs, workspace: &Path) -> Option<FileTemplate> {
    let host = HostTools::new(dirs, workspace).ok()?;
    let pattern = r"^user\.(name|email)$";
    let mut command = host.command(&["git", "config", "--null", "--get-regexp", pattern]);
    // `includeIf` goes by the repository. Reading a setting runs no program that settings name.
    let mut repositories = workspace.ancestors().map(|it| it.join(".git"));
    if let Some(repository) = repositories.find(|it| it.exists()) {
        command.env("GIT_DIR", repository);
    }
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
