//! The time to start in a huge workspace, beside the time in a tiny one.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::{Pair, ROUNDS};

const FILES_PER_DIRECTORY: usize = 500;

pub fn huge(belljar: &Path) -> Result<Pair> {
    let scratch = belljar.with_file_name("bench");
    let run_among = |files: usize| -> Result<Command> {
        let workspace = scratch.join(format!("{files}-files"));
        let path = |number| workspace.join(format!("{}/{number}", number / FILES_PER_DIRECTORY));
        // They are kept for the next time, and the last one is made last.
        if !path(files - 1).exists() {
            for number in 0..files {
                if number % FILES_PER_DIRECTORY == 0 {
                    fs::create_dir_all(path(number).with_file_name(""))?;
                }
                File::create(path(number))?;
            }
        }
        let mut run = Command::new(belljar);
        run.args(["run", "-q", "--kernel", "tuned", "--", "true"]);
        run.current_dir(workspace);
        run.envs(["XDG_STATE_HOME", "XDG_CONFIG_HOME"].map(|name| (name, &scratch)));
        Ok(run)
    };
    Pair::race(ROUNDS, &mut run_among(500_000)?, &mut run_among(5)?)
}
