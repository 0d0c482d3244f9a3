//! The next step for each error code: a sentence that tells the user what to do about the error.

#[cfg(feature = "jobs")]
mod jobs;
mod planning;
mod resources;
mod running;

use belljar_sandbox::ErrorReport;

#[cfg(feature = "jobs")]
pub(super) use self::jobs::KEPT_COPY_ADVICE;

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
    #[cfg(feature = "jobs")]
    if let Some(step) = jobs::next_step(report) {
        return Some(step);
    }
    running::next_step(report)
        .or_else(|| planning::next_step(report))
        .or_else(|| resources::next_step(report))
}

/// Returns a question that offers the names in the error's `similar` detail, if it has any.
fn did_you_mean(report: &ErrorReport) -> Option<String> {
    let similar = report.details.get("similar")?;
    Some(format!("Did you mean {}?", similar.replace(", ", " or ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn library_errors_get_their_flags() {
        use belljar_sandbox::{Diagnostic, MachineError, images};

        let not_stored = images::Error::NotStored("a".into());
        for (report, flag) in [
            (
                MachineError::KvmUnusable("no".into()).report(),
                "--vmm qemu",
            ),
            (
                MachineError::JailUnavailable("no".into()).report(),
                "--no-jail",
            ),
            (MachineError::BootFilesTooLarge.report(), "--memory"),
            (MachineError::Cpus(0).report(), "--cpus"),
            (not_stored.report(), "belljar image ls"),
        ] {
            assert!(!report.message.contains(flag), "{report}");
            assert!(error(&report).contains(flag), "{report}");
        }
    }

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
