//! A private apt, with lists of its own in a work directory. It needs no root and no earlier
//! `apt-get update`, and it sees only the distribution's own archives among the host's sources.

use std::fs;
use std::path::{Path, PathBuf};

use super::sources::{Distribution, Source};
use super::{Tool, packages};
use crate::cache::{self, Work};
use crate::error::At;
use crate::progress::Step;
use crate::{Error, Progress, Result};

/// The host's hooks would run on our update, and most want root.
const PRIVATE_CONFIG: &str =
    "#clear APT::Update;\n#clear APT::Architectures;\n#clear APT::Default-Release;\n";

pub(crate) struct Apt {
    pub distribution: Distribution,
    pub sources: Vec<Source>,
    dir: PathBuf,
}

impl Apt {
    /// Downloads the lists. `None` if the host has no apt, or no source that could be Debian's or
    /// Ubuntu's.
    pub fn open(work: &Work, progress: &dyn Progress) -> Result<Option<Self>> {
        let os_release = fs::read_to_string("/etc/os-release").unwrap_or_default();
        let Some(distribution) =
            Distribution::parse(&os_release).filter(|_| packages::can_install())
        else {
            return Ok(None);
        };
        let mut sources = targets(Tool::new("apt-get"), &["--no-release-info"])?;
        sources.iter_mut().for_each(resolve_mirror_list);
        sources.retain(|source| distribution.may_own(source));
        if sources.is_empty() {
            return Ok(None);
        }

        let _step = Step::begin(progress, "Reading the host's apt sources", None);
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
        work.write(
            "apt/sources.list",
            apt.distribution.sources_list(&apt.sources),
        )?;

        // A third party's archive fails its signature check here, and so the whole update.
        let updated = apt.tool("apt-get").args(["update", "--error-on=any"]).run();
        let verified = targets(
            apt.tool("apt-get"),
            &[&format!("Origin: {}", apt.distribution.family.origin())],
        )?;
        apt.sources.retain(|source| {
            verified
                .iter()
                .any(|other| other.anonymous() == source.anonymous())
        });
        if !apt.sources.iter().any(|source| !source.suite.contains('-')) {
            return updated.map(|_| None);
        }
        work.write(
            "apt/sources.list",
            apt.distribution.sources_list(&apt.sources),
        )?;
        Ok(Some(apt))
    }

    /// The highest version that stands between `prefix` and `suffix` in the name of a package.
    pub fn newest(&self, prefix: &str, suffix: &str) -> Result<String> {
        let names = self.tool("apt-cache").args(["pkgnames", prefix]).run()?;
        newest_version(&names, prefix, suffix)
            .map(Into::into)
            .ok_or_else(|| {
                Error::Unsupported(format!(
                    "the host's apt sources have no {prefix}*{suffix}. Pass --kernel PATH"
                ))
            })
    }

    /// The version of a package that [`unpack`](Self::unpack) would get.
    pub fn version(&self, package: &str) -> Result<String> {
        let show = ["show", "--no-all-versions", package];
        let fields = self.tool("apt-cache").args(show).run()?;
        let version = fields
            .lines()
            .find_map(|line| line.strip_prefix("Version: "));
        version
            .map(Into::into)
            .ok_or_else(|| Error::Unsupported(format!("apt knows no version of {package}")))
    }

    /// Downloads a package, verified by apt, and unpacks its files into `dir`.
    pub fn unpack(&self, package: &str, dir: &Path) -> Result<()> {
        let debs = self.dir.join("debs");
        self.tool("apt-get")
            .args(["download", package])
            .in_dir(&debs)
            .run()?;
        for deb in cache::list(&debs)? {
            Tool::new("dpkg-deb")
                .arg("--extract")
                .arg(&deb)
                .arg(dir)
                .run()?;
            fs::remove_file(&deb).at("remove", &deb)?;
        }
        Ok(())
    }

    /// The host's settings for reaching its archives, as lines of an `apt.conf`.
    pub fn settings(keys: &[&str]) -> Result<String> {
        Tool::new("apt-config")
            .args(["dump", "--no-empty"])
            .args(keys)
            .run()
    }

    fn tool(&self, program: &str) -> Tool {
        let places = [
            ("Dir::State::Lists", "lists"),
            ("Dir::State::Status", "status"),
            ("Dir::Cache", "cache"),
            ("Dir::Etc::SourceList", "sources.list"),
            ("Dir::Etc::SourceParts", "none"),
        ];
        let mut tool = Tool::new(program).arg("-c").arg(self.dir.join("apt.conf"));
        for (key, place) in places {
            let mut option = std::ffi::OsString::from(format!("-o{key}="));
            option.push(self.dir.join(place));
            tool = tool.arg(option);
        }
        tool.args([
            "-oDir::Cache::pkgcache=pkgcache.bin",
            "-oAcquire::Languages=none",
            "-oAcquire::Retries=3",
            // Only root drops to this user, and apt's own could not enter the work directory.
            "-oAPT::Sandbox::User=root",
            "-oAcquire::IndexTargets::deb::DEP-11::DefaultEnabled=false",
            "-oAcquire::IndexTargets::deb::Contents-deb::DefaultEnabled=false",
        ])
    }
}

fn targets(apt_get: Tool, filters: &[&str]) -> Result<Vec<Source>> {
    let listed = apt_get
        .args([
            "indextargets",
            "--format",
            Source::FORMAT,
            "Created-By: Packages",
        ])
        .args(filters);
    Ok(Source::parse_all(&listed.run()?))
}

/// Cloud images name a file that lists mirrors. A guest has no such file, so take the first.
fn resolve_mirror_list(source: &mut Source) {
    if let Some(path) = source.uri.strip_prefix("mirror+file:")
        && let Ok(list) = fs::read_to_string(path.trim_end_matches('/'))
        && let Some(first) = list
            .lines()
            .filter_map(|line| line.split_whitespace().next())
            .find(|uri| uri.starts_with("http"))
    {
        source.uri = format!("{}/", first.trim_end_matches('/'));
    }
}

/// Versions are like `6.1.0-59` or `6.12.9+deb12`. One with a word in it names another flavour.
pub(super) fn newest_version<'a>(names: &'a str, prefix: &str, suffix: &str) -> Option<&'a str> {
    let versions = names
        .lines()
        .filter_map(|name| name.strip_prefix(prefix)?.strip_suffix(suffix));
    let is_plain = |version: &&str| {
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
    versions.filter(is_plain).max_by_key(numbers)
}
