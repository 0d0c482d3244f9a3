//! The Debian packages that contributors need. `belljar setup` installs belljar's own.

use std::process::{Command, Stdio};

use anyhow::{Context, Result};

use crate::process::{as_root, run_checked};

/// Some dependencies have parts in C, and the guest agent links the C library statically.
const FOR_BUILD: &[&str] = &["gcc", "libc6-dev"];

/// The programs that tests without a VM run, mostly to check our output against the real tool.
const FOR_UNIT_TESTS: &[&str] = &[
    "e2fsprogs",
    "erofs-utils",
    "git",
    "openssh-client",
    "openssl",
];

/// What the VM tests and the CI script need in addition. Slow tests fetch their larger tools
/// themselves.
const FOR_TESTS: &[&str] = &[
    "busybox-static",
    "cpio",
    "curl",
    "fakechroot",
    "fakeroot",
    "g++",
    "iproute2",
    "kmod",
    "libacl1-dev",
    "mmdebstrap",
    "python3",
    "python3-venv",
    "qemu-system-x86",
    "shellcheck",
    "strace",
    "tmux",
];

/// A browser for a job's report, the checker of systemd's units, a file system that ignores case,
/// tools that run their configuration, GnuPG, what it takes to unpack and build git's tests, and
/// the toolchains for Go and Java projects.
const FOR_SLOW_TESTS: &[&str] = &[
    "chromium",
    "default-jdk-headless",
    "dpkg-dev",
    "gdb",
    "gnupg",
    "golang-go",
    "maven",
    "ntfs-3g",
    "systemd",
    "vim",
    "zlib1g-dev",
];

pub fn install_for_build() -> Result<()> {
    install(FOR_BUILD)
}

pub fn install_for_unit_tests() -> Result<()> {
    install(&[FOR_BUILD, FOR_UNIT_TESTS].concat())
}

pub fn install_for_tests() -> Result<()> {
    // Debian's npm would conflict with an npm from another Node.js installation.
    let has_npm = Command::new("npm").arg("--version").output().is_ok();
    let npm: &[&str] = if has_npm { &[] } else { &["npm"] };
    install(&[FOR_BUILD, FOR_UNIT_TESTS, FOR_TESTS, npm].concat())
}

pub fn install_for_slow_tests() -> Result<()> {
    install(FOR_SLOW_TESTS)
}

/// Installs those of `packages` that are missing, with `apt-get update` and `apt-get install`,
/// through `sudo` if this process is not root. Fails if the host has no dpkg.
pub fn install(packages: &[&str]) -> Result<()> {
    let mut query = Command::new("dpkg-query");
    query
        .args(["--show", "--showformat=${db:Status-Status} ${Package}\n"])
        .args(packages);
    let statuses = query.output().with_context(|| {
        format!(
            "this is not a Debian system. It needs: {}",
            packages.join(" ")
        )
    })?;

    let statuses = String::from_utf8_lossy(&statuses.stdout);
    let is_installed = |package: &str| {
        statuses
            .lines()
            .any(|line| line.strip_prefix("installed ") == Some(package))
    };
    let missing: Vec<&str> = packages
        .iter()
        .copied()
        .filter(|package| !is_installed(package))
        .collect();
    if missing.is_empty() {
        return Ok(());
    }

    // The exit status is ignored, because one unreachable third-party source fails the update.
    apt_get()?.arg("update").status()?;
    run_checked(
        apt_get()?
            .args(["install", "--yes", "--no-install-recommends"])
            .args(missing),
    )
}

/// Returns a non-interactive `apt-get` command that runs as root.
fn apt_get() -> Result<Command> {
    let mut command = as_root()?;
    // apt's output goes to stderr, because stdout belongs to the command that `run-vm` runs.
    command
        .args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "--quiet"])
        .stdin(Stdio::null())
        .stdout(std::io::stderr());
    Ok(command)
}
