//! Finds the user's Firecracker, and checks its version.

use std::path::PathBuf;
use std::sync::mpsc;
use std::time::Duration;

use super::FirecrackerProcess;
use crate::backend::{Role, find_program, is_program};
use crate::error::{Context, Error};
use crate::exit::Exit;
use crate::process::monitor::Monitor;

const VARIABLE: &str = "BELLJAR_FIRECRACKER";

/// A major and a minor version.
type Release = (u32, u32);
const OLDEST_TESTED: Release = (1, 16);
const NEWEST_TESTED: Release = (1, 16);

const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
const QUOTED_CHARS: usize = 200;

pub fn find() -> Result<PathBuf, Error> {
    let path = match std::env::var_os(VARIABLE).filter(|value| !value.is_empty()) {
        None => find_program("firecracker").ok_or(Error::FirecrackerMissing)?,
        Some(value) => PathBuf::from(value),
    };
    // A relative path would run a program from the workspace.
    if !path.is_absolute() || !is_program(&path) {
        return Err(Error::FirecrackerPath(path));
    }
    path.canonicalize().context("locate Firecracker")
}

/// Asks `program` for its version, inside its jail, and describes it if it will do.
pub fn describe(program: PathBuf, jail: bool) -> Result<String, Error> {
    let role = Role::Firecracker(FirecrackerProcess::new(program.clone(), None));
    let monitor = Monitor::start(vec![role], jail)?;
    let verdict = match wait_a_while(&monitor) {
        Exit::Stopped => judge(&monitor.console()),
        Exit::Killed => Err(format!("it gave no version within {ANSWER_TIMEOUT:?}")),
        failed => Err(failed.to_string()),
    };
    match verdict {
        Ok(version) => Ok(format!("{}, version {version}", program.display())),
        Err(problem) => Err(Error::FirecrackerUnusable {
            program,
            problem,
            oldest: name(OLDEST_TESTED),
        }),
    }
}

fn wait_a_while(monitor: &Monitor) -> Exit {
    let (ended, timer) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            let _ = timer.recv_timeout(ANSWER_TIMEOUT);
            monitor.kill();
        });
        let exit = monitor.wait();
        drop(ended);
        exit
    })
}

/// The version in `output`, or why it will not do.
fn judge(output: &str) -> Result<String, String> {
    let line = output.lines().next().unwrap_or_default();
    let Some((version, release)) = parse(line) else {
        let quoted: String = line.chars().take(QUOTED_CHARS).collect();
        return Err(format!("it answers --version with {quoted:?}"));
    };
    let version = version.escape_debug();
    match release {
        _ if release < OLDEST_TESTED => Err(format!("its version, {version}, is too old")),
        _ if release > NEWEST_TESTED => Ok(format!(
            "{version} (newer than {}, the last that belljar was tested with)",
            name(NEWEST_TESTED)
        )),
        _ => Ok(version.to_string()),
    }
}

fn parse(line: &str) -> Option<(&str, Release)> {
    let version = line.strip_prefix("Firecracker v")?;
    let mut numbers = version.split('.').map(|number| number.parse().ok());
    Some((version, (numbers.next()??, numbers.next()??)))
}

fn name((major, minor): Release) -> String {
    format!("{major}.{minor}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn old_versions_are_refused_and_untested_ones_are_pointed_out() {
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
            let verdict = judge(output);
            assert_eq!(verdict.is_ok(), accepted, "{output}");
            let (Ok(text) | Err(text)) = verdict;
            assert!(text.contains(words), "{text}");
        }
    }
}
