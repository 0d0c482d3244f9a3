//! Finds the user's Firecracker, and checks its version.

use std::path::PathBuf;
use std::sync::mpsc;
use std::time::Duration;

use tracing::debug;

use super::FirecrackerProcess;
use crate::backend::{Role, find_program, is_program};
use crate::error::{Context, Error};
use crate::exit::Exit;
use crate::process::monitor::Monitor;

const PATH_VARIABLE: &str = "BELLJAR_FIRECRACKER";

/// A major and a minor version.
type Release = (u32, u32);
const OLDEST_TESTED: Release = (1, 16);
const NEWEST_TESTED: Release = (1, 16);

const VERSION_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_QUOTED_CHARS: usize = 200;

/// Returns the real path of Firecracker's binary, from [`PATH_VARIABLE`] or else from the `PATH`.
/// Fails if there is none, or if the variable is not the absolute path of a program.
pub fn find() -> Result<PathBuf, Error> {
    let path = match std::env::var_os(PATH_VARIABLE).filter(|value| !value.is_empty()) {
        None => find_program("firecracker").ok_or(Error::FirecrackerMissing)?,
        Some(value) => PathBuf::from(value),
    };
    // A relative path could name a program in the project's directory, which a guest can write.
    if !path.is_absolute() || !is_program(&path) {
        return Err(Error::FirecrackerPath(path));
    }
    debug!(?path, "found Firecracker");
    path.canonicalize().context("locate Firecracker")
}

/// Runs `program --version`, jailed if `jail` is set, and returns the program's path and version as
/// text. Fails if the version is too old, or is not printed within [`VERSION_TIMEOUT`].
pub fn check_version(program: PathBuf, jail: bool) -> Result<String, Error> {
    let role = Role::Firecracker(FirecrackerProcess::new(program.clone(), None));
    let monitor = Monitor::start(vec![role], jail)?;
    let result = match wait_with_timeout(&monitor) {
        Exit::Stopped => supported_version(&monitor.console()),
        Exit::Killed => Err(format!("it gave no version within {VERSION_TIMEOUT:?}")),
        failed => Err(failed.to_string()),
    };
    match result {
        Ok(version) => Ok(format!("{}, version {version}", program.display())),
        Err(problem) => Err(Error::FirecrackerUnusable {
            program,
            problem,
            oldest: format_release(OLDEST_TESTED),
        }),
    }
}

/// Waits for the process to exit, and kills it after [`VERSION_TIMEOUT`].
fn wait_with_timeout(monitor: &Monitor) -> Exit {
    let (ended, timer) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            // This returns at the timeout or when `ended` is dropped. A kill after the exit does
            // nothing.
            let _ = timer.recv_timeout(VERSION_TIMEOUT);
            monitor.kill();
        });
        let exit = monitor.wait();
        drop(ended);
        exit
    })
}

/// Returns the version in the `output` of `--version`, with a note if it is newer than any that was
/// tested. The error says why the version is too old or cannot be read.
fn supported_version(output: &str) -> Result<String, String> {
    let line = output.lines().next().unwrap_or_default();
    let Some((version, release)) = parse_version(line) else {
        let quoted: String = line.chars().take(MAX_QUOTED_CHARS).collect();
        return Err(format!("it answers --version with {quoted:?}"));
    };
    let version = version.escape_debug();
    if release < OLDEST_TESTED {
        return Err(format!("its version, {version}, is too old"));
    }
    if release > NEWEST_TESTED {
        let newest = format_release(NEWEST_TESTED);
        return Ok(format!(
            "{version} (newer than {newest}, the last that belljar was tested with)"
        ));
    }
    Ok(version.to_string())
}

/// Returns the full version in the first line of `--version`, and its major and minor numbers.
fn parse_version(line: &str) -> Option<(&str, Release)> {
    let version = line.strip_prefix("Firecracker v")?;
    let mut numbers = version.split('.');
    let major = numbers.next()?.parse().ok()?;
    let minor = numbers.next()?.parse().ok()?;
    Some((version, (major, minor)))
}

fn format_release((major, minor): Release) -> String {
    format!("{major}.{minor}")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Old versions are refused, and versions newer than the tested one are accepted with a note.
    #[test]
    fn version_check() {
        for (output, accepted, words) in [
            ("Firecracker v1.16.1\n\nlog line\n", true, "1.16.1"),
            ("Firecracker v1.17.0-dev\n", true, "1.17.0-dev (newer than"),
            ("Firecracker v2.0.0\n", true, "newer than 1.16"),
            ("Firecracker v1.15.1\n", false, "1.15.1, is too old"),
            ("Firecracker v1.9.1\n", false, "too old"),
            ("Firecracker v1\n", false, "answers --version"),
            ("Jailer v1.16.1\n", false, "\"Jailer v1.16.1\""),
            ("\x1b[2J", false, r"\u{1b}[2J"),
            ("", false, "answers --version"),
        ] {
            let result = supported_version(output);
            assert_eq!(result.is_ok(), accepted, "{output}");
            let (Ok(text) | Err(text)) = result;
            assert!(text.contains(words), "{text}");
        }
    }
}
