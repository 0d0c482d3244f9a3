//! `cargo xtask fresh`: each way to install, tried by a new user on a new Debian system.

use std::ffi::OsString;

use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::process::{as_root, capture_stdout, run_checked};
use crate::{packages, paths};

const WAYS: [&str; 4] = ["deb", "tarball", "cargo", "readme"];

pub fn run(arguments: &[OsString]) -> Result<()> {
    ensure!(
        arguments
            .iter()
            .all(|word| WAYS.iter().any(|way| word == way)),
        "usage: cargo xtask fresh [WAY...]\nways: {}",
        WAYS.join(" ")
    );
    packages::install(&["git", "mmdebstrap"])?;
    let toolchain = capture_stdout(Command::new("rustc").args(["--print", "sysroot"]))?;
    let is_wanted = |way: &&str| arguments.is_empty() || arguments.iter().any(|word| word == way);
    for way in WAYS.into_iter().filter(is_wanted) {
        let offered = match way {
            "deb" => super::make()?.deb,
            "tarball" => super::make()?.tarball,
            _ => paths::repo_root(),
        };
        let mut script = as_root()?;
        script
            .args([
                "unshare",
                "--mount",
                "--pid",
                "--fork",
                "--kill-child",
                "--mount-proc",
                "sh",
            ])
            .arg(paths::repo_root().join("xtask/src/dist/fresh.sh"))
            .args([way, toolchain.trim_end()])
            .args([offered, std::env::home_dir().context("there is no home")?]);
        run_checked(&mut script).with_context(|| format!("the way `{way}` does not work"))?;
        eprintln!("the way `{way}` works");
    }
    Ok(())
}
