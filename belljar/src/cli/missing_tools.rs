//! Names the tool to add when a guest's shell has exited with 127, "command not found".
//!
//! The shell does not tell belljar which command it missed. So the guest is asked which it lacks,
//! of those that the command line mentions and those that the project's tools stand for.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::time::Duration;

use belljar::{Command, Dirs, Sandbox, messages, tools};
use tokio::time::timeout;
use tracing::debug;

/// The exit code of a shell that has not found a command.
pub const NOT_FOUND: u8 = 127;
const TIMEOUT: Duration = Duration::from_secs(10);
const PRINT_MISSING: &str = r#"for name; do command -v "$name" >/dev/null || echo "$name"; done"#;

/// Returns a line for each tool that the running `sandbox` lacks, and that `argv` may have needed.
pub async fn advice(dirs: &Dirs, sandbox: &Sandbox, argv: &[OsString]) -> Vec<String> {
    let known = tools::commands(dirs);
    let line = argv.join(OsStr::new(" "));
    let line = line.to_string_lossy();
    let words = Vec::from_iter(line.split(|c: char| c.is_whitespace() || ";&|()`'\"".contains(c)));
    let mut suspects = Vec::from_iter(known.iter().filter(|it| words.contains(&&*it.command)));
    if suspects.is_empty() {
        // Without the project's files there is only less to ask about.
        let project = tools::wanted(dirs, Path::new(".")).unwrap_or_default();
        let main_command = |it: &tools::Wanted| known.iter().find(|known| known.tool == it.tool);
        suspects.extend(project.wanted.iter().filter_map(main_command));
    }
    if suspects.is_empty() {
        return Vec::new();
    }

    let names = suspects.iter().map(|it| it.command.as_str());
    let command = Command::new(
        ["/bin/sh", "-c", PRINT_MISSING, "sh"]
            .into_iter()
            .chain(names),
    );
    let ask = async { sandbox.spawn(command).await?.output().await };
    let Ok(Ok(output)) = timeout(TIMEOUT, ask).await else {
        debug!("the guest did not say which commands it lacks");
        return Vec::new();
    };
    let missing = String::from_utf8_lossy(&output.stdout);
    let mut by_tool = BTreeMap::new();
    for suspect in suspects {
        if missing.lines().any(|name| name == suspect.command) {
            by_tool.entry(&suspect.tool).or_insert(suspect);
        }
    }
    by_tool
        .into_values()
        .map(messages::missing_command)
        .collect()
}
