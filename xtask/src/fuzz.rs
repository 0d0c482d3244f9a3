//! `cargo xtask fuzz`: runs each harness in `fuzz/` under cargo-fuzz, on the stable compiler.

use std::ffi::OsString;
use std::fs;

use anyhow::{Context, Result, ensure};

use crate::process::run_checked;
use crate::{cargo, packages, paths};

const CARGO_FUZZ_VERSION: &str = "0.13.2";
const DEFAULT_SECONDS: &str = "600";
/// An input that exceeds this time, or this size of a single allocation, counts as a failure.
const LIMIT_FLAGS: [&str; 2] = ["-timeout=20", "-malloc_limit_mb=256"];
/// libFuzzer generates long inputs from the start. Otherwise a slow target would never get beyond a
/// few operations.
const LENGTH_FLAGS: [&str; 2] = ["-max_len=4096", "-len_control=0"];

/// Fuzzes the named targets, or all of them, one after another. Stops at the first failure.
/// Installs cargo-fuzz on first use, and keeps each target's corpus in the user's cache directory.
pub fn run(arguments: &[OsString]) -> Result<()> {
    let words: Vec<_> = arguments
        .iter()
        .map(|word| word.to_string_lossy())
        .collect();
    let (seconds, requested) = match &words[..] {
        [flag, seconds, requested @ ..] if flag == "--seconds" => (&**seconds, requested),
        requested => (DEFAULT_SECONDS, requested),
    };
    let mut targets = list_targets()?;
    ensure!(
        seconds.parse::<u32>().is_ok()
            && requested
                .iter()
                .all(|name| targets.iter().any(|known| known == name)),
        "usage: cargo xtask fuzz [--seconds N] [TARGET...]\ntargets: {}",
        targets.join(" ")
    );
    targets.retain(|target| requested.is_empty() || requested.iter().any(|name| name == target));

    packages::install(&["g++"])?;
    let program = cargo::install_tool("cargo-fuzz", CARGO_FUZZ_VERSION)?;
    let corpus_root = paths::cache_home()?.join("belljar-tests/fuzz");
    for target in targets {
        let corpus = corpus_root.join(&target);
        let seeds = paths::repo_root().join("fuzz/seeds").join(&target);
        fs::create_dir_all(&corpus)?;
        let mut fuzz = cargo::command_in_repo(&program);
        // The release profile takes minutes to link each target.
        fuzz.envs([
            ("CARGO_PROFILE_RELEASE_LTO", "false"),
            ("CARGO_PROFILE_RELEASE_STRIP", "false"),
            ("CARGO_PROFILE_RELEASE_OPT_LEVEL", "1"),
        ]);
        fuzz.args([
            "run",
            "--sanitizer=none",
            "--features=libfuzzer",
            "--codegen-units=16",
            &target,
        ]);
        fuzz.arg(corpus);
        if seeds.exists() {
            fuzz.arg(seeds);
        }
        fuzz.arg("--")
            .args(LIMIT_FLAGS)
            .args(LENGTH_FLAGS)
            .arg(format!("-max_total_time={seconds}"));
        run_checked(&mut fuzz).with_context(|| {
            format!("{target} has found a bug. Fix it, and move its input from fuzz/artifacts/ to fuzz/seeds/")
        })?;
    }
    Ok(())
}

/// Returns the names of the files in `fuzz/targets/`, sorted and without their extension.
fn list_targets() -> Result<Vec<String>> {
    let mut targets = Vec::new();
    for file in fs::read_dir(paths::repo_root().join("fuzz/targets"))? {
        let path = file?.path();
        let name = path.file_stem().context("a target has no name")?;
        targets.push(name.to_string_lossy().into_owned());
    }
    targets.sort();
    Ok(targets)
}
