//! Prints errors: as a sentence with the next step, which is advice on what to do about the error,
//! and under `--json` as an object with a code.

use std::io;

use belljar::{
    Diagnostic, ErrorReport, build, config, egress, images, job, messages, policy, recipe, runner,
};
use serde_json::{Value, json};
use tracing::debug;

use crate::command_error::CommandError;
use crate::output;

/// The exit code when belljar itself fails.
pub const FAILED: u8 = 125;

/// Prints `error` on standard error, with its next step.
pub fn print(error: impl Into<anyhow::Error>) {
    output::message(&messages::error(&to_report(&error.into())));
}

/// Prints the error that ends the program, and returns its exit code. With `wants_json`, also
/// prints the error as JSON on standard output. Prints nothing for a broken pipe.
pub fn report_fatal(error: anyhow::Error, wants_json: bool) -> u8 {
    const SIGPIPE: u8 = 13;
    // When the reader of the output goes away, exit silently, as if killed by SIGPIPE.
    let io_error = error.downcast_ref::<io::Error>();
    if io_error.is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        return belljar::ExitStatus::Signal(SIGPIPE).code();
    }

    let report = to_report(&error);
    // The message may quote a secret, so only the code is logged.
    debug!(code = report.code, "the command failed");
    output::message(&messages::error(&report));
    // After a failed write, standard output may end in the middle of a document.
    if wants_json && report.code != output::STDOUT_WRITE_FAILED {
        print_json(&report);
    }
    let library_error = error.downcast_ref::<belljar::Error>();
    library_error.map_or(FAILED, belljar::Error::exit_code)
}

/// Prints `{"error": {...}}` on one line of standard output.
pub fn print_json(report: &ErrorReport) {
    // If this fails, standard error still has the message.
    _ = output::json_line(&json!({ "error": to_json(report) }));
}

/// Returns the value of the `error` field in `--json` output.
pub fn to_json(report: &ErrorReport) -> Value {
    json!({
        "code": report.code,
        "message": report.message,
        "next_step": messages::next_step(report),
        "details": report.details,
    })
}

/// Returns the whole message of `error`, with the code of its [`CommandError`] or else of its first
/// cause from the library. If `error` has neither, the code is `command_failed`.
pub fn to_report(error: &anyhow::Error) -> ErrorReport {
    let mut report = ErrorReport::new("command_failed", format!("{error:#}"));
    if let Some(own) = error.downcast_ref::<CommandError>() {
        report.code = own.code.into();
    } else if let Some(cause) = error.chain().find_map(as_diagnostic) {
        report.code = cause.code().into();
        report.details = cause.details();
    }
    report
}

/// Returns `error` as a [`Diagnostic`], if it has one of the library's error types.
fn as_diagnostic<'a>(error: &'a (dyn std::error::Error + 'static)) -> Option<&'a dyn Diagnostic> {
    fn cast<'a, T: Diagnostic>(
        error: &'a (dyn std::error::Error + 'static),
    ) -> Option<&'a dyn Diagnostic> {
        Some(error.downcast_ref::<T>()?)
    }
    let casts = [
        cast::<belljar::Error>,
        cast::<belljar::logging::Error>,
        cast::<belljar::workspace::Error>,
        cast::<build::Error>,
        cast::<config::Error>,
        cast::<egress::Error>,
        cast::<images::Error>,
        cast::<job::Error>,
        cast::<policy::Error>,
        cast::<policy::ValueError>,
        cast::<policy::paths::PatternError>,
        cast::<recipe::Error>,
        cast::<runner::Error>,
    ];
    casts.iter().find_map(|cast| cast(error))
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;

    #[test]
    fn own_errors_keep_their_codes() {
        let own = || CommandError::new("some_code", "outer");
        assert_eq!(to_report(&anyhow!(own())).code, "some_code");
        assert_eq!(to_report(&anyhow!("plain")).code, "command_failed");

        let as_context = to_report(&anyhow!("inner").context(own()));
        assert_eq!(as_context.code, "some_code");
        assert_eq!(as_context.message, "outer: inner");
    }
}
