//! Where debug logs are kept. A debug log is belljar's own log of one sandbox.
//!
//! A log stays in memory until the start has succeeded, and then moves into the sandbox's
//! directory. A failed start removes that directory, so its log goes to `logs/` in the state
//! directory.

use std::fs;
use std::path::{Path, PathBuf};

use belljar_logging::LogFile;
use jiff::Timestamp;
use tracing::{debug, error, warn};

use crate::dirs::Dirs;
use crate::error::{Error, FailedStart, Result};

const SANDBOX_LOG: &str = "debug.log";
const FAILED_STARTS: &str = "logs";
const MAX_FAILED_STARTS: usize = 20;

/// Returns the path of the log in a sandbox's directory.
pub(crate) fn path_in(sandbox_dir: &Path) -> PathBuf {
    sandbox_dir.join(SANDBOX_LOG)
}

/// Writes the log so far to the sandbox's directory, and sends later lines there too. A failure is
/// only logged, because the sandbox can run without its log.
pub(crate) fn move_into(sandbox_dir: &Path, log: &LogFile) {
    if log.is_recording()
        && let Err(error) = log.persist(&path_in(sandbox_dir))
    {
        warn!(%error, "cannot write the debug log");
    }
}

/// Saves the log of a start that failed with `error`, and returns the error with the log's path.
/// Only the newest 20 such logs are kept.
///
/// The error is returned unchanged if nothing was logged, if the error names a log already or needs
/// no explanation, or if the log cannot be saved.
pub fn save_failed_start(dirs: &Dirs, log: &LogFile, error: Error) -> Error {
    let is_self_explanatory = matches!(error, Error::NameTaken(_) | Error::Running(_));
    if !log.is_recording() || is_self_explanatory || error.details().get("log").is_some() {
        return error;
    }
    let _entered = log.span().entered();
    error!(
        code = error.code(),
        error = loggable(&error),
        "the start failed"
    );
    match save(dirs, log) {
        Ok(log) => Error::Start(Box::new(FailedStart { error, log })),
        Err(failure) => {
            warn!(error = failure.with_causes(), "cannot save the debug log");
            error
        }
    }
}

/// Returns as much of the error's text as cannot hold a secret.
fn loggable(error: &Error) -> Option<String> {
    use belljar_images::Error as ImageError;
    use belljar_share::Error as ShareError;
    match error {
        Error::Images(
            ImageError::BadKernel { .. }
            | ImageError::Kernel { .. }
            | ImageError::MissingPackages(_),
        )
        | Error::Workspace(ShareError::Unshareable { .. } | ShareError::HidesTrackedFile { .. }) => {
            Some(error.with_causes())
        }
        // The causes can quote the output of a secret's command.
        Error::Egress(_) => Some(error.to_string()),
        // These can quote the output of a credential helper or of a build step, a git config key,
        // or a line of a policy file.
        Error::Images(_)
        | Error::Workspace(_)
        | Error::Other(_)
        | Error::Reported(_)
        | Error::Start(_) => None,
        _ => Some(error.with_causes()),
    }
}

/// Writes the log to a new file among the logs of failed starts, and returns the file's path.
/// Deletes the oldest logs that are over the limit.
fn save(dirs: &Dirs, log: &LogFile) -> Result<PathBuf> {
    let directory = dirs.private_dir(FAILED_STARTS)?;
    let time = Timestamp::now().strftime("%Y%m%d-%H%M%S%.6f");
    let path = directory.join(format!("start-{time}-{}.log", std::process::id()));
    log.persist(&path).map_err(Error::file("write", &path))?;
    remove_oldest(&directory)?;
    Ok(path)
}

/// Deletes all but the newest [`MAX_FAILED_STARTS`] logs in `directory`. Their names sort by time.
fn remove_oldest(directory: &Path) -> Result<()> {
    let entries = fs::read_dir(directory).map_err(Error::file("list", directory))?;
    let mut logs: Vec<PathBuf> = entries.flatten().map(|entry| entry.path()).collect();
    logs.sort();
    for old in logs.iter().rev().skip(MAX_FAILED_STARTS) {
        // Another failed start may have removed it already.
        if let Err(error) = fs::remove_file(old) {
            debug!(%error, path = ?old, "cannot remove an old debug log");
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An error from another process can be of any kind, so its text may hold a secret.
    #[test]
    fn reported_text_is_not_logged() {
        let report = crate::error::ErrorReport::new("secret_unavailable", "made-up secret");
        assert_eq!(loggable(&Error::Reported(Box::new(report))), None);
        assert!(loggable(&Error::NoCommand).is_some());
    }

    #[test]
    fn old_logs_are_removed() {
        let directory = tempfile::tempdir().unwrap();
        let path = |number: usize| directory.path().join(format!("start-{number:03}.log"));
        for number in 0..MAX_FAILED_STARTS + 5 {
            fs::write(path(number), "").unwrap();
        }
        remove_oldest(directory.path()).unwrap();
        assert_eq!(fs::read_dir(&directory).unwrap().count(), MAX_FAILED_STARTS);
        assert!(!path(4).exists() && path(5).exists());
    }
}
