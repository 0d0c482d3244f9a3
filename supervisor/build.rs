//! Builds the guest agent as a static binary, for the library to embed.

use std::env;
use std::error::Error;
use std::fs;
use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

const GUEST_AGENT: &str = "belljar-guest-agent";
/// With an explicit target, Cargo applies [`RUSTFLAGS`] to the guest agent but not to build
/// scripts.
const TARGET: &str = "x86_64-unknown-linux-gnu";
/// Links statically, and at a fixed address, so that the guest agent needs no relocations at boot.
const RUSTFLAGS: &str = "-Ctarget-feature=+crt-static\x1f-Crelocation-model=static";

fn main() -> Result<(), Box<dyn Error>> {
    for input in [
        "../guest-agent",
        "../logging",
        "../protocol",
        "../Cargo.toml",
        "../Cargo.lock",
    ] {
        println!("cargo::rerun-if-changed={input}");
    }

    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
    let target_dir = cargo_target_dir(&out).join("guest-agent");
    let status = Command::new(env::var_os("CARGO").ok_or("CARGO is not set")?)
        .args([
            "build",
            "--profile",
            "guest",
            "--package",
            GUEST_AGENT,
            "--target",
            TARGET,
            "--target-dir",
        ])
        .arg(&target_dir)
        .env("CARGO_ENCODED_RUSTFLAGS", RUSTFLAGS)
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()?;
    if !status.success() {
        return Err("the guest agent did not build. It needs a static C library, such as Debian's libc6-dev".into());
    }

    let agent = fs::read(target_dir.join(TARGET).join("guest").join(GUEST_AGENT))?;
    let mut hasher = DefaultHasher::new();
    hasher.write(&agent);
    println!("cargo::rustc-env=BELLJAR_AGENT_ID={:016x}", hasher.finish());
    Ok(fs::write(out.join(GUEST_AGENT), agent)?)
}

/// Returns Cargo's target directory, or `out` if it is not found. Building there lets every profile
/// and `cargo clippy` share one build of the guest agent.
fn cargo_target_dir(out: &Path) -> &Path {
    let is_target = |directory: &&Path| directory.join(".rustc_info.json").exists();
    out.ancestors().take(6).find(is_target).unwrap_or(out)
}
