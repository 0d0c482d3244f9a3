//! Builds our own kernel, from the distribution's source and the fragments in `kernel-config/`.

use std::collections::HashSet;
use std::fs::{self, File};
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::thread;

use super::{elf, open_apt};
use crate::cache::{self, Cache, Work};
use crate::digest::Digest;
use crate::error::At;
use crate::host::Tool;
use crate::progress::Step;
use crate::{Error, Progress, Result, packages};

/// Every file of `kernel-config/`, joined by the build script.
const FRAGMENTS: &str = include_str!(concat!(env!("OUT_DIR"), "/kernel.config"));

/// Where a release has its files, beside the `bin` that holds the program.
const BUNDLE: &str = "lib/belljar";

/// Named by the options alone, so that a change to a comment builds nothing.
pub(super) fn entry() -> String {
    format!(
        "kernels/tuned-{}",
        Digest::of(options(FRAGMENTS).collect::<Vec<_>>().join("\n")).short()
    )
}

/// The kernel that came with this program in a release, or else the one in the cache.
pub(super) fn find(cache: &Cache) -> Option<PathBuf> {
    let program = std::env::current_exe().ok();
    let prefix = program.as_deref().and_then(|path| path.ancestors().nth(2));
    let bundled = prefix.map(|prefix| prefix.join(BUNDLE).join(entry()));
    (bundled.into_iter().chain([cache.path(entry())])).find(|path| path.exists())
}

pub(super) fn obtain(cache: &Cache, progress: &dyn Progress) -> Result<PathBuf> {
    if let Some(vmlinux) = find(cache) {
        return Ok(vmlinux);
    }
    cache.ensure(&entry(), progress, |work, vmlinux| {
        packages::require(packages::TUNED_KERNEL)?;
        let (source, origin) = fetch_source(work, progress)?;
        let _step = Step::begin(
            progress,
            "Building the tuned kernel, once (some minutes)",
            None,
        );
        build(&source, &origin, vmlinux)
    })
}

/// The source tree, and its package as `NAME=VERSION`.
fn fetch_source(work: &Work, progress: &dyn Progress) -> Result<(PathBuf, String)> {
    let apt = open_apt(work, progress)?;
    let package = format!("linux-source-{}", apt.newest("linux-source-", "")?);
    let _step = Step::begin(progress, &format!("Fetching {package}"), None);
    let unpacked = work.path("unpacked");
    apt.unpack(&package, &unpacked)?;

    let is_tarball = |path: &PathBuf| {
        path.file_name().is_some_and(|name| {
            name.to_string_lossy()
                .starts_with(&format!("{package}.tar."))
        })
    };
    let tarball = cache::list(&unpacked.join("usr/src"))?
        .into_iter()
        .find(is_tarball);
    let tarball = tarball.ok_or_else(|| {
        Error::Unsupported(format!("{package} holds no source. Use --kernel stock"))
    })?;
    let source = work.build_dir()?.join("linux");
    cache::create_dirs(&source)?;
    // Headers of one graphics driver are a third of the tree.
    let options = [
        "--extract",
        "--no-same-owner",
        "--strip-components=1",
        "--exclude=drivers/gpu/drm/amd/include",
    ];
    Tool::new("tar")
        .args(options)
        .arg("--file")
        .arg(tarball)
        .in_dir(&source)
        .run()?;
    Ok((source, format!("{package}={}", apt.version(&package)?)))
}

fn build(source: &Path, origin: &str, vmlinux: &Path) -> Result<()> {
    // The user's and the host's names would otherwise show in the guest's /proc/version.
    let make = || {
        Tool::new("make")
            .arg("--silent")
            .env("KBUILD_BUILD_USER", "belljar")
            .env("KBUILD_BUILD_HOST", "belljar")
            // So each copy of the kernel names its source, for `uname -v` and `cargo xtask dist`.
            .env("KBUILD_BUILD_VERSION", format!("1 {origin}"))
            .in_dir(source)
    };
    let (wanted, config) = (source.join("belljar.config"), source.join(".config"));
    fs::write(&wanted, FRAGMENTS).at("write", &wanted)?;
    make()
        .args(["KCONFIG_ALLCONFIG=belljar.config", "allnoconfig"])
        .run()?;

    let config = fs::read_to_string(&config).at("read", &config)?;
    let unmet = unmet(FRAGMENTS, &config);
    if !unmet.is_empty() {
        return Err(Error::Unsupported(format!(
            "this version of Linux does not accept {}. Use --kernel stock",
            unmet.join(", ")
        )));
    }
    let jobs = thread::available_parallelism().map_or(1, NonZero::get);
    make().arg(format!("--jobs={jobs}")).arg("vmlinux").run()?;
    Tool::new("objcopy")
        .args(["--strip-all", "--remove-section=.comment", "vmlinux"])
        .arg(vmlinux)
        .in_dir(source)
        .run()?;
    elf::check(&File::open(vmlinux).at("open", vmlinux)?, vmlinux)
}

/// The lines that set or unset an option.
fn options(config: &str) -> impl Iterator<Item = &str> {
    config
        .lines()
        .map(str::trim)
        .filter(|line| line.starts_with("CONFIG_") || unset_option(line).is_some())
}

fn unset_option(line: &str) -> Option<&str> {
    let name = line
        .strip_prefix("# ")
        .and_then(|rest| rest.strip_suffix(" is not set"))
        .or(line.strip_suffix("=n"));
    name.filter(|name| name.starts_with("CONFIG_"))
}

/// The wanted options that Kconfig changed without a word, for want of a dependency.
pub(super) fn unmet<'a>(wanted: &'a str, config: &str) -> Vec<&'a str> {
    let set: HashSet<&str> = options(config)
        .filter(|line| unset_option(line).is_none())
        .collect();
    let is_unmet = |line: &&str| match unset_option(line) {
        Some(name) => set.iter().any(|line| line.split('=').next() == Some(name)),
        None => !set.contains(line),
    };
    options(wanted).filter(is_unmet).collect()
}
