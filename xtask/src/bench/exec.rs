//! The time of `belljar exec`.

use std::process::Stdio;

use anyhow::Result;

use super::bench_dir::BenchDir;
use super::{Comparison, Programs, ROUNDS};
use crate::process::run_checked;

/// Compares a command in a running sandbox with a cold start.
pub fn warm(programs: &Programs) -> Result<Comparison> {
    let dir = BenchDir::new(programs)?;
    run_checked(
        dir.run("-d --name warm -- sleep 3600")
            .stdout(Stdio::null()),
    )?;
    let mut exec = dir.belljar("exec warm -- true");
    let comparison =
        Comparison::time_commands(ROUNDS, &mut exec, &mut dir.run("--no-template -- true"));
    run_checked(dir.belljar("rm -f warm").stdout(Stdio::null()))?;
    comparison
}
