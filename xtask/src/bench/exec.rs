//! The time for a command in a running sandbox, beside a cold start.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::Result;

use super::{Pair, ROUNDS};
use crate::cargo::check;

pub fn warm(belljar: &Path) -> Result<Pair> {
    let scratch = tempfile::tempdir()?;
    let workspace = scratch.path().join("workspace");
    fs::create_dir(&workspace)?;
    let command = |arguments: &str| {
        let mut command = Command::new(belljar);
        command.args(arguments.split(' ')).current_dir(&workspace);
        command.stdin(Stdio::null()).stdout(Stdio::null());
        command.envs(["XDG_STATE_HOME", "XDG_CONFIG_HOME"].map(|name| (name, scratch.path())));
        command
    };
    check(&mut command("run -q -d --name warm -- sleep 3600"))?;
    let pair = Pair::race(
        ROUNDS,
        &mut command("exec warm -- true"),
        &mut command("run -q -- true"),
    );
    check(&mut command("rm -f warm"))?;
    pair
}
