//! Runs cargo and other programs.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::process::run_checked;
use crate::{packages, paths};

const CARGO_DENY: &str = "0.22.3";

/// `cargo`, at the root of the checkout.
pub fn command() -> Command {
    at_the_root(std::env::var_os("CARGO").unwrap_or_else(|| "cargo".into()))
}

/// A program from the registry, which is built on first use and kept in the tests' cache.
pub fn tool(name: &str, version: &str) -> Result<PathBuf> {
    let home = paths::cache_home()?.join(format!("belljar-tests/{name}-{version}"));
    let program = home.join("bin").join(name);
    if !program.exists() {
        packages::to_build()?;
        let mut install = command();
        install.args([
            "install",
            "--locked",
            "--debug",
            name,
            "--version",
            version,
            "--root",
        ]);
        run_checked(install.arg(&home).env_remove("CARGO_TARGET_DIR"))?;
    }
    Ok(program)
}

/// Checks the dependencies against `deny.toml`.
pub fn deny() -> Result<()> {
    let mut deny = at_the_root(tool("cargo-deny", CARGO_DENY)?);
    run_checked(deny.args(["--locked", "check", "licenses", "bans", "sources"]))
}

/// `program`, which is cargo or runs it.
pub fn at_the_root(program: impl AsRef<OsStr>) -> Command {
    let mut cargo = Command::new(program);
    cargo.current_dir(paths::repo_root());
    // `cargo run` describes this package in variables. Build scripts that watch them would rerun.
    for (name, _) in std::env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"]
            .iter()
            .any(|prefix| name.to_string_lossy().starts_with(prefix))
        {
            cargo.env_remove(name);
        }
    }
    cargo
}

/// The programs of one build.
pub struct Built(Vec<Value>);

impl Built {
    /// The program of the target with this name: a binary, an example, a benchmark or a test.
    pub fn program(&self, name: &str) -> Result<PathBuf> {
        let is_it = |message: &&Value| {
            let target = &message["target"];
            // A library's and a binary's unit tests are programs of the same name.
            let is_test_target = target["kind"][0] == "test" || target["kind"][0] == "bench";
            target["name"] == name && (is_test_target || message["profile"]["test"] == false)
        };
        let path = self
            .0
            .iter()
            .filter(is_it)
            .find_map(|message| message["executable"].as_str());
        path.map(PathBuf::from)
            .with_context(|| format!("cargo did not build {name}"))
    }
}

/// Runs `cargo build` with these arguments.
pub fn build(arguments: &[&str]) -> Result<Built> {
    packages::to_build()?;
    let mut cargo = command();
    cargo
        .args(["build", "--message-format=json-render-diagnostics"])
        .args(arguments)
        .stderr(Stdio::inherit());
    let output = cargo.output().context("cannot run cargo")?;
    ensure!(output.status.success(), "the build failed");
    Ok(Built(
        serde_json::Deserializer::from_slice(&output.stdout)
            .into_iter()
            .collect::<Result<_, _>>()?,
    ))
}

/// Builds every program and test with the features that `cargo test --workspace` uses.
pub fn build_for_tests() -> Result<Built> {
    build(&["--workspace", "--bins", "--tests"])
}
