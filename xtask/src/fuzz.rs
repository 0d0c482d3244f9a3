//! `cargo xtask fuzz`: each harness of `fuzz/` under cargo-fuzz, on the stable compiler.

use std::ffi::OsString;
use std::fs;

use anyhow::{Context, Result, ensure};

use crate::process::run_checked;
use crate::{cargo, packages, paths};

const CARGO_FUZZ: &str = "0.13.2";
const DEFAULT_SECONDS: &str = "600";
/// An input that takes longer, or has more allocated at once, is a finding too.
const LIMITS: [&str; 2] = ["-timeout=20", "-malloc_limit_mb=256"];
/// Long inputs come from the start, or a slow target would never get beyond a few operations.
const LENGTHS: [&str; 2] = ["-max_len=4096", "-len_control=0"];

pub fn run(arguments: &[OsString]) -> Result<()> {
    let words: Vec<_> = arguments
        .iter()
        .map(|word| word.to_string_lossy())
        .collect();
    let (seconds, named) = match &words[..] {
        [flag, seconds, named @ ..] if flag == "--seconds" => (&**seconds, named),
        named => (DEFAULT_SECONDS, named),
    };
    let mut targets = Vec::new();
    for file in fs::read_dir(paths::repo_root().join("fuzz/targets"))? {
        let path = file?.path();
        targets.push(
            path.file_stem()
                .context("a target has no name")?
                .to_string_lossy()
                .into_owned(),
        );
    }
    targets.sort();
    ensure!(
        seconds.parse::<u32>().is_ok()
            && named
                .iter()
                .all(|name| targets.iter().any(|known| known == name)),
        "usage: cargo xtask fuzz [--seconds N] [TARGET...]\ntargets: {}",
        targets.join(" ")
    );
    targets.retain(|target| named.is_empty() || named.iter().any(|name| name == target));

    packages::install(&["g++"])?;
    let program = cargo::tool("cargo-fuzz", CARGO_FUZZ)?;
    let home = paths::cache_home()?.join("belljar-tests/fuzz");
    for target in targets {
        let (corpus, seeds) = (
            home.join(&target),
            paths::repo_root().join("fuzz/seeds").join(&target),
        );
        fs::create_dir_all(&corpus)?;
        let mut fuzz = cargo::at_the_root(&program);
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
        fuzz.arg(corpus).args(seeds.exists().then_some(seeds));
        fuzz.arg("--")
            .args(LIMITS)
            .args(LENGTHS)
            .arg(format!("-max_total_time={seconds}"));
        run_checked(&mut fuzz).with_context(|| {
            format!("{target} has a finding. Mend it, and move its input from fuzz/artifacts/ to fuzz/seeds/")
        })?;
    }
    Ok(())
}
