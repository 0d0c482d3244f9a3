//! `cargo xtask test`: every test, VM boots included.

use std::ffi::OsString;
use std::process::Command;

use anyhow::{Context, Result};

use crate::process::run_checked;
use crate::{cargo, lab, packages, setup, take_flag};

pub fn run(arguments: &[OsString]) -> Result<()> {
    let (full, filters) = take_flag(arguments, "--full");
    let mut tests = prepare()?;
    tests.args(&filters);
    if !full {
        tests.args(["--skip", "slow::"]);
    }
    run_checked(&mut tests)?;
    match (filters.is_empty(), full) {
        (true, true) => lab::run(&[]),
        (true, false) => lab::run(&["--part".into()]),
        (false, _) => Ok(()),
    }
}

/// `cargo xtask soak`.
pub fn soak(arguments: &[OsString]) -> Result<()> {
    let minutes = match arguments {
        [] => Some(60),
        [minutes] => minutes.to_string_lossy().parse::<u16>().ok(),
        _ => None,
    };
    let minutes = minutes
        .context("usage: cargo xtask soak [MINUTES]")?
        .to_string();
    run_checked(
        prepare()?
            .args(["soak::slow::", "--nocapture"])
            .env("BELLJAR_TEST_SOAK_MINUTES", minutes),
    )
}

/// Builds and fetches all that the tests need. What is added to the command goes to each test program.
fn prepare() -> Result<Command> {
    packages::for_tests()?;
    let belljar = cargo::build_for_tests()?.program("belljar")?;
    setup::prefetch(&belljar, &["tuned", "stock"])?;
    let mut tests = cargo::command();
    tests
        .args(["test", "--workspace", "--no-fail-fast", "--"])
        .env("BELLJAR_TEST_BINARY", &belljar);
    Ok(tests)
}
