//! The next step for each error code.

use belljar_sandbox::ErrorReport;

/// Returns the error's message with its [`next_step`], and the path of its log if it has one.
///
/// The next step follows the first line, because any further lines quote output.
pub fn error(report: &ErrorReport) -> String {
    let mut text = report.message.clone();
    if let Some(step) = next_step(report) {
        let end_of_first_line = text.find('\n').unwrap_or(text.len());
        text.insert_str(end_of_first_line, &format!(". {step}"));
    }
    if let Some(log) = report.details.get("log") {
        text += &format!("\nThe log of this start is {log}");
    }
    text
}

/// Returns the flag or command that helps with the error, if its message does not say what to do.
pub fn next_step(report: &ErrorReport) -> Option<String> {
    let detail = |name| report.details.get(name);
    let did_you_mean = || {
        Some(format!(
            "Did you mean {}?",
            detail("similar")?.replace(", ", " or ")
        ))
    };
    let name = detail("sandbox").unwrap_or("NAME");
    let step = match report.code.as_str() {
        // Sandboxes.
        "sandbox_holds_changes" => {
            format!("See them with `belljar diff {name}`, then apply or discard them, or pass -f")
        }
        "sandbox_name_taken" => format!("Choose another name, or run: belljar rm {name}"),
        "sandbox_not_found" => did_you_mean().unwrap_or("`belljar ls` lists them".into()),
        "sandbox_not_running" => "`belljar ls` shows what is".into(),
        "sandbox_running" => format!("Stop it first, with: belljar stop {name}"),
        "sandbox_not_detached" => "Next time start it with -d".into(),
        "sandbox_not_kept" => "Next time give it --name or -d".into(),
        "no_command" => "Put one after `--`".into(),

        // Guests.
        "guest_out_of_memory" => "Give it more with --memory".into(),
        "guest_died" => "`belljar doctor` checks this host".into(),
        "not_cached" => "The first run fetches it, and so does: belljar setup".into(),

        // Policies and recipes.
        "forbidden_by_system_policy" => match detail("forbidden").and_then(flag_for) {
            Some(flag) => format!("Leave out {flag}, or ask this host's administrator"),
            None => "Ask this host's administrator".into(),
        },
        "project_file_links_out" => {
            "To see why: belljar policy show --policy FILE, in another directory".into()
        }
        "preset_exists" => format!(
            "Add to it with --preset {}, or replace it with --force",
            detail("preset")?
        ),
        "recipe_not_found" => match did_you_mean() {
            Some(question) => question,
            None => format!(
                "Choose one of {}, or put a command after `--`",
                detail("known")?
            ),
        },

        // Builds.
        "build_step_failed" => format!("To see what it connected to: belljar audit {name}"),
        "layer_too_large" => "Remove that, or pass a larger --disk".into(),
        _ => return None,
    };
    Some(step)
}

/// Returns the flag that asks for something which the system policy can forbid.
fn flag_for(forbidden: &str) -> Option<&'static str> {
    match forbidden {
        "no-jail" => Some("--no-jail"),
        "volumes" => Some("-v"),
        "add-host" => Some("--add-host"),
        "host-ports" => Some("--host-port"),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn next_step_comes_before_quoted_output() {
        let mut report = ErrorReport::new("build_step_failed", "it exited with 1\n  | oops");
        report.details = report.details.with("sandbox", "box").with("log", "/l");
        assert_eq!(
            error(&report),
            "it exited with 1. To see what it connected to: belljar audit box\n  | oops\n\
             The log of this start is /l"
        );
    }
}
