//! `cargo xtask test`: every test, VM boots included.

use std::ffi::OsString;

use anyhow::Result;

use crate::{cargo, lab, packages, take_flag};

pub fn run(arguments: &[OsString]) -> Result<()> {
    let (full, filters) = take_flag(arguments, "--full");
    packages::for_tests()?;
    let belljar = cargo::build_for_tests()?.program("belljar")?;
    cargo::set_up(&belljar, &["tuned", "stock"])?;

    let mut tests = cargo::command();
    tests
        .args(["test", "--workspace", "--no-fail-fast", "--"])
        .args(&filters)
        .env("BELLJAR_TEST_BINARY", &belljar);
    if !full {
        tests.args(["--skip", "slow::"]);
    }
    cargo::check(&mut tests)?;
    match (filters.is_empty(), full) {
        (true, true) => lab::run(&[]),
        (true, false) => lab::run(&["--part".into()]),
        (false, _) => Ok(()),
    }
}
