//! The Debian packages that contributors need. `belljar setup` installs belljar's own.

use std::process::{Command, Stdio};

use anyhow::{Context, Result};

use crate::process::{as_root, run_checked};

/// Some dependencies have parts in C, and the guest agent links the C library statically.
const TO_BUILD: &[&str] = &["gcc", "libc6-dev"];

/// Slow tests fetch their heavier tools themselves.
const FOR_TESTS: &[&str] = &[
    "busybox-static",
    "cpio",
    "curl",
    "e2fsprogs",
    "fakechroot",
    "fakeroot",
    "g++",
    "kmod",
    "libacl1-dev",
    "mmdebstrap",
    "erofs-utils",
    "git",
    "openssh-client",
    "openssl",
    "python3",
    "python3-venv",
    "qemu-system-x86",
    "shellcheck",
    "strace",
    "tmux",
];

/// A browser for a job's report, `ip` for a network namespace, and the checker of systemd's units.
const FOR_SLOW_TESTS: &[&str] = &["chromium", "iproute2", "systemd"];

pub fn to_build() -> Result<()> {
    install(TO_BUILD)
}

pub fn for_tests() -> Result<()> {
    // Debian's npm would clash with one that came with another Node.js.
    let has_npm = Command::new("npm").arg("--version").output().is_ok();
    let npm: &[&str] = if has_npm { &[] } else { &["npm"] };
    install(&[TO_BUILD, FOR_TESTS, npm].concat())
}

pub fn for_slow_tests() -> Result<()> {
    install(FOR_SLOW_TESTS)
}

pub fn install(packages: &[&str]) -> Result<()> {
    let mut query = Command::new("dpkg-query");
    query
        .args(["--show", "--showformat=${db:Status-Status} ${Package}\n"])
        .args(packages);
    let known = query.output().with_context(|| {
        format!(
            "this is not a Debian system. It needs: {}",
            packages.join(" ")
        )
    })?;
    let known = String::from_utf8_lossy(&known.stdout);
    let is_installed = |package: &str| {
        known
            .lines()
            .any(|line| line.strip_prefix("installed ") == Some(package))
    };
    let missing: Vec<&str> = packages
        .iter()
        .copied()
        .filter(|package| !is_installed(package))
        .collect();
    if !missing.is_empty() {
        // One unreachable third-party source is no reason to stop.
        apt_get()?.arg("update").status()?;
        run_checked(
            apt_get()?
                .args(["install", "--yes", "--no-install-recommends"])
                .args(missing),
        )?;
    }
    Ok(())
}

fn apt_get() -> Result<Command> {
    let mut command = as_root()?;
    // Standard output belongs to the command that `run-vm` runs.
    command
        .args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "--quiet"])
        .stdin(Stdio::null())
        .stdout(std::io::stderr());
    Ok(command)
}
