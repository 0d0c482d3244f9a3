//! The next steps for the errors of a stored or running sandbox.

use belljar_sandbox::ErrorReport;

use super::did_you_mean;

/// Returns advice on what to do about the error, or `None` if this file has none for its code.
pub(super) fn next_step(report: &ErrorReport) -> Option<String> {
    let detail = |name| report.details.get(name);
    let name = detail("sandbox").unwrap_or("NAME");
    let step = match report.code.as_str() {
        // Sandboxes.
        "sandbox_holds_changes" => {
            format!("See them with `belljar diff {name}`, then apply or discard them, or pass -f")
        }
        "later_run_unrecorded" => "To undo the earlier run, name it: belljar undo NAME".into(),
        "sandbox_name_taken" => format!("Choose another name, or run: belljar rm {name}"),
        "sandbox_not_found" => did_you_mean(report).unwrap_or("`belljar ls` lists them".into()),
        "sandbox_not_running" => "`belljar ls` shows what is".into(),
        "sandbox_running" => format!("Stop it first, with: belljar stop {name}"),
        "sandbox_not_detached" => "Next time start it with -d".into(),
        "sandbox_not_kept" => "Next time give it --name or -d".into(),
        "supervisor_stopped" => format!(
            "Resume it with `kill -CONT {}`, or remove the sandbox with `belljar rm -f {name}`",
            detail("pid")?
        ),
        "supervisor_unresponsive" => {
            format!("See `belljar logs --debug {name}`, or remove it with `belljar rm -f {name}`")
        }
        "no_command" => "Put one after `--`".into(),

        // Guests.
        "guest_out_of_memory" => "Give it more with --memory".into(),
        "guest_died" => "`belljar doctor` checks this host".into(),
        "not_cached" => "The first run fetches it, and so does: belljar setup".into(),

        _ => return None,
    };
    Some(step)
}
