//! Runs cargo.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::process::{capture_stdout, run_checked};
use crate::{packages, paths};

const CARGO_DENY_VERSION: &str = "0.22.3";

/// Returns a `cargo` command that runs in the root of the repository.
pub fn command() -> Command {
    command_in_repo(std::env::var_os("CARGO").unwrap_or_else(|| "cargo".into()))
}

/// Returns the path of a program from crates.io. Installs it in the tests' cache on first use.
pub fn install_tool(name: &str, version: &str) -> Result<PathBuf> {
    let home = paths::cache_home()?.join(format!("belljar-tests/{name}-{version}"));
    let program = home.join("bin").join(name);
    if !program.exists() {
        packages::install_for_build()?;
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

/// Checks the dependencies against `deny.toml`. Installs cargo-deny on first use.
pub fn deny() -> Result<()> {
    let mut deny = command_in_repo(install_tool("cargo-deny", CARGO_DENY_VERSION)?);
    run_checked(deny.args(["--locked", "check", "licenses", "bans", "sources"]))
}

/// Returns a command for cargo, or for a program that runs cargo, in the root of the repository.
pub fn command_in_repo(program: impl AsRef<OsStr>) -> Command {
    let mut cargo = Command::new(program);
    cargo.current_dir(paths::repo_root());
    // `cargo run` sets these variables for xtask. If they were inherited, build scripts that watch
    // them would rerun.
    for (name, _) in std::env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(name);
        }
    }
    cargo
}

/// The JSON messages of one `cargo build`, which say where each output is.
pub struct Artifacts(Vec<Value>);

impl Artifacts {
    /// Returns the executable of the binary, example, benchmark or integration test called `name`.
    pub fn executable(&self, name: &str) -> Result<PathBuf> {
        let is_match = |message: &&Value| {
            let target = &message["target"];
            // The unit tests of a library or a binary are an executable with the same target name.
            let is_test_target = target["kind"][0] == "test" || target["kind"][0] == "bench";
            target["name"] == name && (is_test_target || message["profile"]["test"] == false)
        };
        let path = self
            .0
            .iter()
            .filter(is_match)
            .find_map(|message| message["executable"].as_str());
        path.map(PathBuf::from)
            .with_context(|| format!("cargo did not build {name}"))
    }

    /// Returns every executable of unit tests or integration tests.
    pub fn test_executables(&self) -> impl Iterator<Item = TestExecutable> {
        self.0.iter().filter_map(TestExecutable::from_message)
    }
}

/// An executable that runs tests.
pub struct TestExecutable {
    pub path: PathBuf,
    /// The name of its cargo target.
    pub target: String,
    /// The target's root source file, relative to the repository.
    pub source: PathBuf,
    pub package_dir: PathBuf,
}

impl TestExecutable {
    /// Returns the test executable that cargo's `message` announces, or `None` if the message is
    /// about anything else.
    fn from_message(message: &Value) -> Option<Self> {
        if message["profile"]["test"] != true {
            return None;
        }
        let source = Path::new(message["target"]["src_path"].as_str()?);
        let manifest = Path::new(message["manifest_path"].as_str()?);
        Some(Self {
            path: message["executable"].as_str()?.into(),
            target: message["target"]["name"].as_str()?.into(),
            source: source
                .strip_prefix(paths::repo_root())
                .unwrap_or(source)
                .into(),
            package_dir: manifest.parent()?.into(),
        })
    }
}

/// Returns the full name of every test in `executable`.
pub fn list_tests(executable: &Path) -> Result<Vec<String>> {
    let listing = capture_stdout(Command::new(executable).arg("--list"))?;
    let names = listing
        .lines()
        .filter_map(|line| line.strip_suffix(": test"));
    Ok(names.map(String::from).collect())
}

/// Installs the Debian packages that a build needs, runs `cargo build` with these arguments, and
/// returns where its outputs are.
pub fn build(arguments: &[&str]) -> Result<Artifacts> {
    packages::install_for_build()?;
    let mut cargo = command();
    cargo
        .args(["build", "--message-format=json-render-diagnostics"])
        .args(arguments)
        .stderr(Stdio::inherit());
    let output = cargo.output().context("cannot run cargo")?;
    ensure!(output.status.success(), "the build failed");
    Ok(Artifacts(
        serde_json::Deserializer::from_slice(&output.stdout)
            .into_iter()
            .collect::<Result<_, _>>()?,
    ))
}

/// Builds every program and test with the features that `cargo test --workspace` uses.
pub fn build_for_tests() -> Result<Artifacts> {
    build(&["--workspace", "--bins", "--tests"])
}
