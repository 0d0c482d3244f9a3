//! The Debian packages that each step needs on the host, and their installation.

use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, io};

use super::tool::search_path;
use crate::error::At;
use crate::{Error, Result};

/// To create a sandbox's disk.
pub const DISK: &[&str] = &["e2fsprogs"];
/// To bootstrap the `base` image. Root needs only the first.
pub const BASE: &[&str] = &["mmdebstrap", "fakechroot", "fakeroot"];
/// To unpack the stock kernel.
pub const STOCK_KERNEL: &[&str] = &["kmod"];
/// To build the tuned kernel.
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
/// To run a guest under emulation.
pub const EMULATION: &[&str] = &["qemu-system-x86"];

/// A program or a file that shows a package to be there, whichever way it was installed.
fn evidence(package: &str) -> &str {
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

/// Those of `packages` that this host lacks. One that is not listed above must bring a program of
/// its own name.
pub fn missing<'a>(packages: &[&'a str]) -> Vec<&'a str> {
    let dirs: Vec<_> = env::split_paths(&search_path()).collect();
    let is_missing = |package: &&str| !dirs.iter().any(|dir| dir.join(evidence(package)).is_file());
    packages.iter().copied().filter(is_missing).collect()
}

/// Whether this host's packages are Debian's, so that [`install`] can work.
pub fn can_install() -> bool {
    missing(&["apt-get"]).is_empty()
}

/// The command for a user to type.
pub fn install_command(packages: &[&str]) -> String {
    let sudo = if is_root() { "" } else { "sudo " };
    format!(
        "{sudo}apt-get install -y --no-install-recommends {}",
        packages.join(" ")
    )
}

/// Installs packages with `apt-get`, through `sudo` unless we are root. It talks on standard error.
pub fn install(packages: &[&str]) -> Result<()> {
    if packages.is_empty() {
        return Ok(());
    }
    // A fresh machine has no lists. One broken third-party source is no reason to give up.
    let _ = apt_get(&["update"]);
    apt_get(&[&["install", "-y", "--no-install-recommends"], packages].concat())
}

fn apt_get(arguments: &[&str]) -> Result<()> {
    let program = if is_root() { "env" } else { "sudo" };
    let status = Command::new(program)
        .args((!is_root()).then_some("env"))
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
        .at("run", Path::new(program))?;
    match status.success() {
        true => Ok(()),
        false => Err(Error::Tool {
            program: "apt-get".into(),
            status,
            output: String::new(),
        }),
    }
}

pub(crate) fn require(packages: &[&'static str]) -> Result<()> {
    match missing(packages) {
        none if none.is_empty() => Ok(()),
        some => Err(Error::MissingPackages(some)),
    }
}

pub(crate) fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}
