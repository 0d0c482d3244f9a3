//! `cargo xtask test`, `cargo xtask soak` and `cargo xtask nomad`.

use std::ffi::OsString;
use std::process::Command;

use anyhow::{Context, Result, bail};

use crate::process::run_checked;
use crate::{cargo, lab, packages, setup, unit};

const USAGE: &str = "usage: cargo xtask test [--unit | --full] [FILTER...]";

/// Runs the tests that `arguments` select. Without a filter or `--unit`, then tests the `kvm` back
/// end in the lab, which is an emulated host: fully with `--full`, and otherwise in part.
pub fn run(arguments: &[OsString]) -> Result<()> {
    let mut full = false;
    let mut unit_only = false;
    let mut filters = Vec::new();
    for argument in arguments {
        match argument.to_str() {
            Some("--full") => full = true,
            Some("--unit") => unit_only = true,
            Some(filter) => filters.push(filter),
            None => bail!("{USAGE}"),
        }
    }
    if unit_only && full {
        bail!("{USAGE}");
    }
    if unit_only {
        return unit::run(&filters);
    }

    if full {
        packages::install_for_slow_tests()?;
    }
    run_workspace_tests(&filters, full)?;

    if !filters.is_empty() {
        Ok(())
    } else if full {
        lab::run(&["backend::".into(), "differential::slow::all".into()])
    } else {
        lab::run(&["--part".into()])
    }
}

/// Runs the test against a real Nomad cluster. It is slow, but needs no other slow test's packages.
pub fn nomad() -> Result<()> {
    run_workspace_tests(&["jobs::slow::nomad::"], true)
}

/// Runs the soak tests for the number of minutes in `arguments`, or for an hour.
pub fn soak(arguments: &[OsString]) -> Result<()> {
    let minutes = match arguments {
        [] => Some(60),
        [minutes] => minutes.to_string_lossy().parse::<u16>().ok(),
        _ => None,
    };
    let minutes = minutes.context("usage: cargo xtask soak [MINUTES]")?;

    let mut tests = prepare_cargo_test()?;
    tests
        .args(["soak::slow::", "--nocapture"])
        .env("BELLJAR_TEST_SOAK_MINUTES", minutes.to_string());
    run_checked(&mut tests)
}

/// Installs and builds what the tests need, and runs those that match `filters`, or all of them.
/// Modules named `slow` run only with `include_slow`.
fn run_workspace_tests(filters: &[&str], include_slow: bool) -> Result<()> {
    let mut tests = prepare_cargo_test()?;
    tests.args(filters);
    if !include_slow {
        tests.args(["--skip", "slow::"]);
    }
    run_checked(&mut tests)
}

/// Installs, builds and fetches everything that the tests need, and returns `cargo test`.
/// Arguments that are added to the command go to each test binary.
fn prepare_cargo_test() -> Result<Command> {
    packages::install_for_tests()?;
    let belljar = cargo::build_for_tests()?.executable("belljar")?;
    setup::prefetch(&belljar, &["tuned", "stock"])?;

    let mut tests = cargo::command();
    tests
        .args(["test", "--workspace", "--no-fail-fast", "--"])
        .env("BELLJAR_TEST_BINARY", &belljar);
    Ok(tests)
}
