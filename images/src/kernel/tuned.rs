//! Builds the tuned kernel: the distribution's Linux source, compiled with belljar's own options.
//! The files in `kernel-config/` each hold a part (a fragment) of those options.

use std::collections::HashSet;
use std::fs::{self, File};
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Instant;

use tracing::{debug, info};

use super::{elf, open_apt};
use crate::cache::{self, Cache, WorkDir};
use crate::digest::Digest;
use crate::error::IoContext;
use crate::host::HostCommand;
use crate::progress::ProgressStep;
use crate::{Error, Progress, Result, packages};

/// Every file of `kernel-config/`, joined by the build script.
const FRAGMENTS: &str = include_str!(concat!(env!("OUT_DIR"), "/kernel.config"));

/// Where a release keeps its bundled files, relative to the parent of the program's `bin`
/// directory.
const BUNDLE_DIR: &str = "lib/belljar";

/// Returns the kernel's cache key. It covers only the options, so editing a comment causes no
/// rebuild.
pub(super) fn cache_key() -> String {
    let options: Vec<_> = option_lines(FRAGMENTS).collect();
    format!("kernels/tuned-{}", Digest::of(options.join("\n")).short())
}

/// Returns the tuned kernel that is bundled with a release, or else the one in the cache, if any.
pub(super) fn find(cache: &Cache) -> Option<PathBuf> {
    if let Some(bundled) = bundled_path()
        && bundled.exists()
    {
        return Some(bundled);
    }
    let cached = cache.path(cache_key());
    cached.exists().then_some(cached)
}

/// Returns the path that a bundled kernel would have.
fn bundled_path() -> Option<PathBuf> {
    let program = std::env::current_exe()
        .inspect_err(|error| debug!(%error, "cannot look for a bundled kernel"))
        .ok()?;
    let prefix = program.parent()?.parent()?;
    Some(prefix.join(BUNDLE_DIR).join(cache_key()))
}

/// Returns the path of the tuned kernel, after building it if it is neither bundled nor cached. A
/// build downloads the source and takes some minutes.
pub(super) fn prepare(cache: &Cache, progress: &dyn Progress) -> Result<PathBuf> {
    if let Some(vmlinux) = find(cache) {
        debug!(path = ?vmlinux, "tuned kernel cache hit");
        return Ok(vmlinux);
    }
    cache.get_or_create(&cache_key(), progress, |work, vmlinux| {
        packages::require(packages::TUNED_KERNEL)?;
        let (source, source_package) = fetch_source(work, progress)?;
        let _step = ProgressStep::begin(
            progress,
            "Building the tuned kernel, once (some minutes)",
            None,
        );
        build(&source, &source_package, vmlinux)
    })
}

/// Downloads and unpacks the newest kernel source. Returns its directory, and its package as
/// `NAME=VERSION`.
fn fetch_source(work: &WorkDir, progress: &dyn Progress) -> Result<(PathBuf, String)> {
    let apt = open_apt(work, progress)?;
    let package = format!(
        "linux-source-{}",
        apt.newest_kernel_version("linux-source-", "")?
    );
    let _step = ProgressStep::begin(progress, &format!("Fetching {package}"), None);
    let unpacked = work.path("unpacked");
    apt.download_and_unpack(&package, &unpacked)?;

    let is_tarball = |path: &PathBuf| {
        path.file_name().is_some_and(|name| {
            name.to_string_lossy()
                .starts_with(&format!("{package}.tar."))
        })
    };
    let tarball = cache::list_dir(&unpacked.join("usr/src"))?
        .into_iter()
        .find(is_tarball);
    let tarball = tarball
        .ok_or_else(|| Error::KernelUnavailable(format!("{package} has no source tarball")))?;

    let source = work.build_dir()?.join("linux");
    cache::create_dirs(&source)?;
    // One graphics driver's headers are a third of the tree, and the build does not need them.
    let options = [
        "--extract",
        "--no-same-owner",
        "--strip-components=1",
        "--exclude=drivers/gpu/drm/amd/include",
    ];
    HostCommand::new("tar")
        .args(options)
        .arg("--file")
        .arg(tarball)
        .current_dir(&source)
        .run()?;
    Ok((
        source,
        format!("{package}={}", apt.package_version(&package)?),
    ))
}

/// Configures and compiles the kernel in `source`, and writes the stripped result to `vmlinux`.
/// Fails before compiling if this version of Linux does not accept one of the options.
fn build(source: &Path, source_package: &str, vmlinux: &Path) -> Result<()> {
    let started = Instant::now();
    let make = || {
        HostCommand::new("make")
            .arg("--silent")
            // The user's and the host's names would otherwise show in the guest's /proc/version.
            .env("KBUILD_BUILD_USER", "belljar")
            .env("KBUILD_BUILD_HOST", "belljar")
            // This records the source package in the kernel, for `uname -v` and `cargo xtask dist`.
            .env("KBUILD_BUILD_VERSION", format!("1 {source_package}"))
            .current_dir(source)
    };

    let fragments_path = source.join("belljar.config");
    fs::write(&fragments_path, FRAGMENTS).context("write", &fragments_path)?;
    make()
        .args(["KCONFIG_ALLCONFIG=belljar.config", "allnoconfig"])
        .run()?;

    let config_path = source.join(".config");
    let config = fs::read_to_string(&config_path).context("read", &config_path)?;
    let unmet = unmet_options(FRAGMENTS, &config);
    if !unmet.is_empty() {
        return Err(Error::KernelUnavailable(format!(
            "this version of Linux does not accept {}",
            unmet.join(", ")
        )));
    }

    let jobs = thread::available_parallelism().map_or(1, NonZero::get);
    make().arg(format!("--jobs={jobs}")).arg("vmlinux").run()?;
    HostCommand::new("objcopy")
        .args(["--strip-all", "--remove-section=.comment", "vmlinux"])
        .arg(vmlinux)
        .current_dir(source)
        .run()?;
    elf::check_pvh_entry(&File::open(vmlinux).context("open", vmlinux)?, vmlinux)?;
    info!(source_package, jobs, elapsed = ?started.elapsed(), "built the tuned kernel");
    Ok(())
}

/// Returns the lines of a kernel configuration that set or unset an option.
fn option_lines(config: &str) -> impl Iterator<Item = &str> {
    config
        .lines()
        .map(str::trim)
        .filter(|line| line.starts_with("CONFIG_") || unset_option(line).is_some())
}

/// Returns the option's name if `line` is `# CONFIG_NAME is not set` or `CONFIG_NAME=n`.
fn unset_option(line: &str) -> Option<&str> {
    let name = line
        .strip_prefix("# ")
        .and_then(|rest| rest.strip_suffix(" is not set"))
        .or(line.strip_suffix("=n"));
    name.filter(|name| name.starts_with("CONFIG_"))
}

/// Returns the options in `wanted` that the generated `config` does not match. Kconfig silently
/// changes an option whose dependencies are not met.
pub(super) fn unmet_options<'a>(wanted: &'a str, config: &str) -> Vec<&'a str> {
    let enabled: HashSet<&str> = option_lines(config)
        .filter(|line| unset_option(line).is_none())
        .collect();
    let is_unmet = |line: &&str| match unset_option(line) {
        Some(name) => enabled
            .iter()
            .any(|line| line.split('=').next() == Some(name)),
        None => !enabled.contains(line),
    };
    option_lines(wanted).filter(is_unmet).collect()
}
