//! `cargo xtask fresh`: tests each installation method as a new user on a new Debian system.

use std::ffi::OsString;

use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::process::{as_root, capture_stdout, run_checked};
use crate::{packages, paths};

const METHODS: [&str; 4] = ["deb", "tarball", "cargo", "readme"];

/// Runs `fresh.sh` for the named methods, or for all of them. Each runs as root in its own mount
/// and PID namespaces. Builds a release first for `deb` and `tarball`, and stops at the first
/// method that fails.
pub fn run(arguments: &[OsString]) -> Result<()> {
    ensure!(
        arguments
            .iter()
            .all(|word| METHODS.iter().any(|method| word == method)),
        "usage: cargo xtask fresh [METHOD...]\nmethods: {}",
        METHODS.join(" ")
    );
    packages::install(&["git", "mmdebstrap"])?;
    let toolchain = capture_stdout(Command::new("rustc").args(["--print", "sysroot"]))?;
    let is_wanted =
        |method: &&str| arguments.is_empty() || arguments.iter().any(|word| word == method);
    for method in METHODS.into_iter().filter(is_wanted) {
        let install_from = match method {
            "deb" => super::build_release()?.deb,
            "tarball" => super::build_release()?.tarball,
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
            .args([method, toolchain.trim_end()])
            .args([
                install_from,
                std::env::home_dir().context("cannot find the home directory")?,
            ]);
        run_checked(&mut script).with_context(|| format!("installing by `{method}` fails"))?;
        eprintln!("installing by `{method}` works");
    }
    Ok(())
}
