//! `cargo xtask run-vm`: builds belljar, and runs `belljar run`.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};

use crate::cargo;
use crate::process::run_checked;

/// Builds belljar, runs `belljar setup`, and replaces this process with `belljar run ARGUMENTS`.
/// Without a `--`, all arguments are the guest's command. Returns only on error.
pub fn run(arguments: &[OsString]) -> Result<()> {
    let belljar = cargo::build(&["--package", "belljar"])?.executable("belljar")?;
    run_checked(Command::new(&belljar).args(["setup", "--yes"]))?;
    let mut run = Command::new(&belljar);
    run.arg("run");
    if !arguments.iter().any(|argument| argument == "--") {
        run.arg("--");
    }
    Err(run.args(arguments).exec()).context("cannot run belljar")
}
