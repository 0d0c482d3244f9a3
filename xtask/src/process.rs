//! Runs other programs.

use std::os::unix::fs::MetadataExt;
use std::process::Command;

use anyhow::{Context, Result, ensure};

/// Runs `command`, and fails unless it succeeds.
pub fn run_checked(command: &mut Command) -> Result<()> {
    let status = command
        .status()
        .with_context(|| format!("cannot run {:?}", command.get_program()))?;
    ensure!(
        status.success(),
        "{:?} failed ({status})",
        command.get_program()
    );
    Ok(())
}

/// Runs `command` and returns its stdout. If it fails, the error holds its stderr.
pub fn capture_stdout(command: &mut Command) -> Result<String> {
    let output = command
        .output()
        .with_context(|| format!("cannot run {:?}", command.get_program()))?;
    ensure!(
        output.status.success(),
        "{command:?} failed: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8(output.stdout)?)
}

/// Returns a command that runs its arguments as root: `sudo`, or `env` if this process is root.
pub fn as_root() -> Result<Command> {
    let is_root = std::fs::metadata("/proc/self")?.uid() == 0;
    Ok(Command::new(if is_root { "env" } else { "sudo" }))
}
