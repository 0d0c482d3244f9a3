//! Prints errors: as a sentence with the next step, and under `--json` as an object with a code.

use std::io;

use belljar::{Diagnostic, ErrorReport, config, egress, images, job, messages, policy, runner};
use serde_json::json;

use crate::output;

/// The exit code when belljar itself fails.
pub const FAILED: u8 = 125;

/// Prints `error` on standard error, with its next step.
pub fn print(error: impl Into<anyhow::Error>) {
    output::say(&messages::error(&report(&error.into())));
}

/// Prints the error that ends the program, and returns its exit code.
pub fn exit_with(error: anyhow::Error, wants_json: bool) -> u8 {
    const SIGPIPE: u8 = 13;
    let io_error = error.downcast_ref::<io::Error>();
    if io_error.is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        return belljar::ExitStatus::Signal(SIGPIPE).code();
    }
    let report = report(&error);
    output::say(&messages::error(&report));
    if wants_json {
        print_json(&report);
    }
    let library_error = error.downcast_ref::<belljar::Error>();
    library_error.map_or(FAILED, belljar::Error::exit_code)
}

/// Prints `{"error": {...}}` on one line of standard output.
pub fn print_json(report: &ErrorReport) {
    let value = json!({ "error": {
        "code": report.code,
        "message": report.message,
        "next_step": messages::next_step(report),
        "details": report.details,
    }});
    // Standard error has the message already.
    let _ = output::json_line(&value);
}

/// Returns the whole message of `error`, with the code of the first cause that has one.
fn report(error: &anyhow::Error) -> ErrorReport {
    let mut report = ErrorReport::new("command_failed", format!("{error:#}"));
    if let Some(cause) = error.chain().find_map(as_diagnostic) {
        report.code = cause.code().into();
        report.details = cause.details();
    }
    report
}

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
        cast::<config::Error>,
        cast::<egress::Error>,
        cast::<images::Error>,
        cast::<job::Error>,
        cast::<policy::Error>,
        cast::<policy::ValueError>,
        cast::<policy::paths::PatternError>,
        cast::<runner::Error>,
    ];
    casts.iter().find_map(|cast| cast(error))
}
