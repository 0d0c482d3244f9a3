//! The sentences about the tools in a guest.

use belljar_sandbox::tools::{self, KnownCommand, Source, Unreadable, Used};
use belljar_sandbox::{Dirs, printable};

/// Returns the line that says where each tool came from, and one for each of the host's tools that
/// could not be used.
pub(super) fn added(used: &[Used]) -> Vec<String> {
    let mut lines = Vec::new();
    let mut parts = Vec::new();
    for tool in used {
        let name = printable(&tool.tool);
        if let Some(obstacle) = &tool.obstacle {
            lines.push(format!("the host's {name} cannot be used, as {obstacle}"));
        }
        let version = tool
            .version
            .as_ref()
            .map(|it| format!(" {}", printable(it)));
        let source = match &tool.source {
            Source::Host(prefix) => format!("the host's, from {}", printable(prefix)),
            Source::Image => "the image's own".into(),
            Source::Distribution => "from the image's distribution".into(),
            Source::Script => "downloaded".into(),
        };
        parts.push(format!("{name}{} ({source})", version.unwrap_or_default()));
    }
    lines.push(format!("tools: {}", parts.join(", ")));
    lines
}

/// Returns the line for a version file that cannot be understood.
pub(super) fn ignored(file: &Unreadable) -> String {
    format!(
        "no version is taken from {}: {}",
        printable(&file.file),
        printable(&file.cause)
    )
}

/// Returns the line for a command that a guest lacks.
pub fn missing_command(missing: &KnownCommand) -> String {
    let command = printable(&missing.command);
    format!(
        "the guest has no `{command}`. {}",
        how_to_add(&missing.tool)
    )
}

/// Returns the next step for a `command` that was not found, if a tool brings it.
pub(super) fn for_command(command: &str) -> Option<String> {
    let known = tools::commands(&Dirs::from_env().ok()?);
    let found = known.iter().find(|it| it.command == command)?;
    Some(how_to_add(&found.tool))
}

fn how_to_add(tool: &str) -> String {
    format!("Add it with --tool {tool}, or with `tools` in the policy, which `belljar init` writes")
}
