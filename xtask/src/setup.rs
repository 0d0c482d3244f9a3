//! Runs `setup` and `doctor` of a `belljar` binary that a task has built.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::process::{capture_stdout, run_checked};

/// Runs `belljar setup`, which installs host packages and fetches the base image and `kernels`.
pub fn prefetch(belljar: &Path, kernels: &[&str]) -> Result<()> {
    for kernel in kernels {
        run_checked(Command::new(belljar).args(["setup", "--yes", "--kernel", kernel]))?;
    }
    Ok(())
}

/// Returns the output of `belljar doctor --json`. Fails if the host cannot run sandboxes.
pub fn doctor_report(belljar: &Path) -> Result<Value> {
    let json = capture_stdout(Command::new(belljar).args(["doctor", "--json"]))?;
    Ok(serde_json::from_str(&json)?)
}

/// Returns the path of the kernel that `belljar` uses by default. That is the tuned kernel, which
/// belljar compiles itself, once it has been built.
pub fn default_kernel_path(belljar: &Path) -> Result<String> {
    let report = doctor_report(belljar)?;
    let path = report["kernel_path"]
        .as_str()
        .context("`belljar doctor` reports no kernel")?;
    Ok(path.into())
}
