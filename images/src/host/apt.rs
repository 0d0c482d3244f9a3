//! Runs apt with its own package lists in a work directory.
//!
//! This needs neither root nor an earlier `apt-get update` on the host. Of the host's sources, only
//! the distribution's official archives are used.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use tracing::{debug, info, warn};

use super::sources::{Distribution, Source};
use super::{HostCommand, packages};
use crate::cache::{self, WorkDir};
use crate::error::IoContext;
use crate::progress::ProgressStep;
use crate::{Error, Progress, Result};

/// Clears host settings that must not apply. For example, the host's update hooks would run on our
/// update, and most of them need root.
const PRIVATE_CONFIG: &str =
    "#clear APT::Update;\n#clear APT::Architectures;\n#clear APT::Default-Release;\n";

/// A private apt state with up-to-date package lists.
pub(crate) struct Apt {
    pub distribution: Distribution,
    /// The official sources whose signatures were verified.
    pub sources: Vec<Source>,
    dir: PathBuf,
}

impl Apt {
    /// Creates a private apt state in `work`, and downloads the package lists into it. A source
    /// that fails to update, or that the distribution has not signed, is left out.
    ///
    /// Returns `None` if the host has no apt, or no source for the main archive of Debian or
    /// Ubuntu. Fails if the update failed and left no such archive.
    pub fn open(work: &WorkDir, progress: &dyn Progress) -> Result<Option<Self>> {
        let os_release = fs::read_to_string("/etc/os-release")
            .inspect_err(|error| debug!(%error, "cannot read /etc/os-release"))
            .unwrap_or_default();
        let Some(distribution) = Distribution::parse(&os_release) else {
            debug!("the host is not based on Debian or Ubuntu");
            return Ok(None);
        };
        if !packages::can_install() {
            debug!("the host has no apt-get");
            return Ok(None);
        }

        let mut sources = list_sources(HostCommand::new("apt-get"), &["--no-release-info"])?;
        sources.iter_mut().for_each(resolve_mirror_list);
        sources.retain(|source| distribution.may_be_official(source));
        if sources.is_empty() {
            debug!(?distribution, "the host has no official apt source");
            return Ok(None);
        }

        let _step = ProgressStep::begin(progress, "Reading the host's apt sources", None);
        let started = Instant::now();
        let mut apt = Self {
            distribution,
            sources,
            dir: work.path("apt"),
        };
        for dir in ["lists/partial", "cache/archives/partial", "none", "debs"] {
            cache::create_dirs(&apt.dir.join(dir))?;
        }
        work.write("apt/apt.conf", PRIVATE_CONFIG)?;
        work.write("apt/status", "")?;
        apt.write_sources_list(work)?;

        // Only the distribution's keys are trusted, so a third party's archive fails its signature
        // check, which fails the whole update. The update's error therefore matters only if the
        // main archive is missing. Its suite has no suffix: `bookworm`, not `bookworm-updates`.
        let updated = apt
            .command("apt-get")
            .args(["update", "--error-on=any"])
            .run();
        apt.retain_verified_sources()?;
        let has_main_archive = apt.sources.iter().any(|source| !source.suite.contains('-'));
        if !has_main_archive {
            updated?;
            debug!("no apt source is the distribution's main archive");
            return Ok(None);
        }
        if let Err(error) = updated {
            warn!(
                code = error.code(),
                "some apt sources failed to update; using the others"
            );
        }

        apt.write_sources_list(work)?;
        info!(sources = apt.sources.len(), elapsed = ?started.elapsed(), "fetched the apt package lists");
        Ok(Some(apt))
    }

    /// Writes `self.sources` to the private `sources.list`.
    fn write_sources_list(&self, work: &WorkDir) -> Result<()> {
        work.write(
            "apt/sources.list",
            self.distribution.sources_list(&self.sources),
        )?;
        Ok(())
    }

    /// Keeps only the sources whose lists were downloaded and are signed by the distribution.
    fn retain_verified_sources(&mut self) -> Result<()> {
        let origin = format!("Origin: {}", self.distribution.family.origin());
        let verified = list_sources(self.command("apt-get"), &[&origin])?;
        let verified: Vec<_> = verified.iter().map(Source::without_credentials).collect();
        self.sources
            .retain(|source| verified.contains(&source.without_credentials()));
        Ok(())
    }

    /// Returns the highest VERSION for which there is a package named `prefix` VERSION `suffix`.
    /// Fails if there is no such package.
    pub fn newest_kernel_version(&self, prefix: &str, suffix: &str) -> Result<String> {
        let names = self.command("apt-cache").args(["pkgnames", prefix]).run()?;
        match newest_version(&names, prefix, suffix) {
            Some(version) => Ok(version.into()),
            None => Err(Error::KernelUnavailable(format!(
                "the host's apt sources have no {prefix}*{suffix}"
            ))),
        }
    }

    /// Returns the version of `package` that [`download_and_unpack`](Self::download_and_unpack)
    /// gets.
    pub fn package_version(&self, package: &str) -> Result<String> {
        let arguments = ["show", "--no-all-versions", package];
        let fields = self.command("apt-cache").args(arguments).run()?;
        match fields
            .lines()
            .find_map(|line| line.strip_prefix("Version: "))
        {
            Some(version) => Ok(version.into()),
            None => Err(Error::KernelUnavailable(format!(
                "apt lists no version of {package}"
            ))),
        }
    }

    /// Downloads a package, verified by apt, unpacks its files into `dir`, and deletes the
    /// download. Its dependencies are not fetched, and its install scripts are not run.
    pub fn download_and_unpack(&self, package: &str, dir: &Path) -> Result<()> {
        let started = Instant::now();
        let debs = self.dir.join("debs");
        self.command("apt-get")
            .args(["download", package])
            .current_dir(&debs)
            .run()?;
        for deb in cache::list_dir(&debs)? {
            HostCommand::new("dpkg-deb")
                .arg("--extract")
                .arg(&deb)
                .arg(dir)
                .run()?;
            fs::remove_file(&deb).context("remove", &deb)?;
        }
        info!(package, elapsed = ?started.elapsed(), "fetched and unpacked a package");
        Ok(())
    }

    /// Returns the host's apt settings under `keys`, as lines of an `apt.conf`. They may hold
    /// passwords.
    pub fn host_settings(keys: &[&str]) -> Result<String> {
        HostCommand::new("apt-config")
            .args(["dump", "--no-empty"])
            .args(keys)
            .run()
    }

    /// Returns a command that runs an apt `program` on the private state, and not on the host's.
    fn command(&self, program: &str) -> HostCommand {
        let paths = [
            ("Dir::State::Lists", "lists"),
            ("Dir::State::Status", "status"),
            ("Dir::Cache", "cache"),
            ("Dir::Etc::SourceList", "sources.list"),
            ("Dir::Etc::SourceParts", "none"),
        ];
        let mut command = HostCommand::new(program)
            .arg("-c")
            .arg(self.dir.join("apt.conf"));
        for (key, path) in paths {
            let mut option = std::ffi::OsString::from(format!("-o{key}="));
            option.push(self.dir.join(path));
            command = command.arg(option);
        }
        command.args([
            "-oDir::Cache::pkgcache=pkgcache.bin",
            "-oAcquire::Languages=none",
            "-oAcquire::Retries=3",
            // Run as root, apt downloads as this user. The default, `_apt`, cannot enter the work
            // directory.
            "-oAPT::Sandbox::User=root",
            "-oAcquire::IndexTargets::deb::DEP-11::DefaultEnabled=false",
            "-oAcquire::IndexTargets::deb::Contents-deb::DefaultEnabled=false",
        ])
    }
}

/// Runs `apt_get` with `indextargets` and the extra arguments `filters`, and returns the sources of
/// binary packages that it lists.
fn list_sources(apt_get: HostCommand, filters: &[&str]) -> Result<Vec<Source>> {
    let command = apt_get
        .args([
            "indextargets",
            "--format",
            Source::FORMAT,
            "Created-By: Packages",
        ])
        .args(filters);
    Ok(Source::parse_all(&command.run()?))
}

/// Replaces a `mirror+file:` URI, as cloud hosts use, with the first HTTP mirror in that file,
/// because a guest does not have the file. If the file is unreadable or has no such mirror, the
/// source is unchanged, and the caller then drops it for not being HTTP.
fn resolve_mirror_list(source: &mut Source) {
    let Some(path) = source.uri.strip_prefix("mirror+file:") else {
        return;
    };
    let list = match fs::read_to_string(path.trim_end_matches('/')) {
        Ok(list) => list,
        Err(error) => {
            warn!(%error, "cannot read an apt mirror list; skipping its source");
            return;
        }
    };
    let mut uris = list
        .lines()
        .filter_map(|line| line.split_whitespace().next());
    if let Some(first) = uris.find(|uri| uri.starts_with("http")) {
        source.uri = format!("{}/", first.trim_end_matches('/'));
    }
}

/// Returns the highest version that appears between `prefix` and `suffix` in a line of `names`.
///
/// Versions look like `6.1.0-59` or `6.12.9+deb12`. One with a part that starts with a letter, such
/// as `unsigned-6.1.0`, belongs to another kernel flavour and is skipped.
pub(super) fn newest_version<'a>(names: &'a str, prefix: &str, suffix: &str) -> Option<&'a str> {
    let is_numeric = |version: &&str| {
        version
            .split('-')
            .all(|part| part.starts_with(|c: char| c.is_ascii_digit()))
    };
    let numbers = |version: &&str| -> Vec<u64> {
        version
            .split(|c: char| !c.is_ascii_digit())
            .flat_map(str::parse)
            .collect()
    };
    names
        .lines()
        .filter_map(|name| name.strip_prefix(prefix)?.strip_suffix(suffix))
        .filter(is_numeric)
        .max_by_key(numbers)
}
