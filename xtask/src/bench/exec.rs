//! The time of `belljar exec`.

use std::process::Stdio;

use anyhow::Result;

use super::bench_dir::BenchDir;
use super::{Comparison, Programs, ROUNDS};
use crate::process::run_checked;

/// Compares the time of `belljar exec` in a running sandbox with that of a `belljar run` that boots
/// a new guest. Starts the running sandbox, and removes it afterwards.
pub fn warm(programs: &Programs) -> Result<Comparison> {
    let dir = BenchDir::new(programs)?;
    run_checked(
        dir.belljar_run("-d --name warm -- sleep 3600")
            .stdout(Stdio::null()),
    )?;
    let mut exec = dir.belljar("exec warm -- true");
    let comparison = Comparison::time_commands(
        ROUNDS,
        &mut exec,
        &mut dir.belljar_run("--no-template -- true"),
    );
    run_checked(dir.belljar("rm -f warm").stdout(Stdio::null()))?;
    comparison
}
