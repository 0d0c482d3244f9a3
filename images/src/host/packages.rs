//! The Debian packages that each step needs on the host, and their installation.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;
use std::{env, io};

use tracing::{info, warn};

use super::command::search_path;
use crate::error::IoContext;
use crate::{Error, Result};

/// Needed to create a sandbox's disk.
pub const DISK: &[&str] = &["e2fsprogs"];
/// Needed to build `base`, the default image. Root needs only the first package.
pub const BASE: &[&str] = &["mmdebstrap", "fakechroot", "fakeroot"];
/// Needed to unpack the stock kernel, which is the distribution's prebuilt one.
pub const STOCK_KERNEL: &[&str] = &["kmod"];
/// Needed to build the tuned kernel, which has belljar's own configuration.
pub const TUNED_KERNEL: &[&str] = &[
    "bc",
    "binutils",
    "bison",
    "flex",
    "gcc",
    "libc6-dev",
    "libelf-dev",
    "make",
    "xz-utils",
];
/// Needed to run a guest under emulation.
pub const EMULATION: &[&str] = &["qemu-system-x86"];

/// Returns a program or an absolute path whose presence shows that `package` is installed, whether
/// by apt or in some other way.
fn marker_file(package: &str) -> &str {
    match package {
        "binutils" => "objcopy",
        "e2fsprogs" => "mke2fs",
        "erofs-utils" => "fsck.erofs",
        "kmod" => "depmod",
        "libc6-dev" => "/usr/include/stdio.h",
        "libelf-dev" => "/usr/include/gelf.h",
        "qemu-system-x86" => "qemu-system-x86_64",
        "xz-utils" => "xz",
        _ => package,
    }
}

/// Returns those of `packages` that the host lacks. This looks for one program or header of each
/// package, and does not ask dpkg. A package that this module does not know counts as installed if
/// there is a program with the same name.
pub fn missing<'a>(packages: &[&'a str]) -> Vec<&'a str> {
    let dirs: Vec<_> = env::split_paths(&search_path()).collect();
    let is_missing = |package: &&str| {
        !dirs
            .iter()
            .any(|dir| dir.join(marker_file(package)).is_file())
    };
    packages.iter().copied().filter(is_missing).collect()
}

/// Returns whether the host has `apt-get`, which [`install`] needs.
pub fn can_install() -> bool {
    missing(&["apt-get"]).is_empty()
}

/// Returns the shell command with which the user can install `packages`.
pub fn install_command(packages: &[&str]) -> String {
    let sudo = if is_root() { "" } else { "sudo " };
    format!(
        "{sudo}apt-get install -y --no-install-recommends {}",
        packages.join(" ")
    )
}

/// Updates the host's package lists and installs `packages` with `apt-get`, through `sudo` unless
/// this process is root. `sudo` may ask for a password. The output of `apt-get` goes to stderr, and
/// a failed update is only logged.
pub fn install(packages: &[&str]) -> Result<()> {
    if packages.is_empty() {
        return Ok(());
    }

    let started = Instant::now();
    // A new host has no package lists. One broken third-party source fails the update, but the
    // installation may still work.
    if let Err(error) = run_apt_get_as_root(&["update"]) {
        warn!(%error, "cannot update the host's package lists; installing anyway");
    }
    run_apt_get_as_root(&[&["install", "-y", "--no-install-recommends"], packages].concat())?;
    info!(?packages, elapsed = ?started.elapsed(), "installed host packages");
    Ok(())
}

/// Runs `apt-get` without prompts, through `sudo` unless this process is root. `apt-get` waits up
/// to five minutes for dpkg's lock.
fn run_apt_get_as_root(arguments: &[&str]) -> Result<()> {
    let (program, leading_arguments): (_, &[&str]) = if is_root() {
        ("env", &[])
    } else {
        ("sudo", &["env"])
    };
    let status = Command::new(program)
        .args(leading_arguments)
        .args([
            "DEBIAN_FRONTEND=noninteractive",
            "apt-get",
            "-q",
            "-oDPkg::Lock::Timeout=300",
        ])
        .args(arguments)
        .env("PATH", search_path())
        .stdin(Stdio::null())
        .stdout(io::stderr())
        .status()
        .context("run", Path::new(program))?;

    if !status.success() {
        return Err(Error::Tool {
            program: "apt-get".into(),
            status,
            output: String::new(),
        });
    }
    Ok(())
}

/// Fails with [`Error::MissingPackages`] if the host lacks any of `packages`.
pub(crate) fn require(packages: &[&'static str]) -> Result<()> {
    let missing = missing(packages);
    if !missing.is_empty() {
        return Err(Error::MissingPackages(missing));
    }
    Ok(())
}

pub(crate) fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}
