//! Downloads the npm packages that a coding agent's recipe lists. They are then added to the
//! sandbox's image as a layer.
//!
//! The host's own npm fetches them, so the user's registry, login and proxy all apply, and npm
//! checks their digests. It runs none of their scripts, and they are streamed into the image
//! without being unpacked on the host. So the image needs no tool for this, and no guest is booted.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use belljar_images::{BASE, Store};
use belljar_supervisor::text::os_path;
use serde::Serialize;
use serde_json::Value;
use tracing::{debug, warn};

use super::Error;
use super::definition::{Definition, Package};
use crate::event::{Reporter, with_host_packages};
use crate::host_tools::HostTools;
use crate::{Dirs, Result};

const INSTALL_DIR: &str = "/opt/belljar";
const DOWNLOAD_TIMEOUT: Duration = Duration::from_mins(30);
/// An image that has one of these dynamic loaders uses musl as its C library.
const MUSL_LOADERS: [&str; 2] = ["/lib/ld-musl-x86_64.so.1", "/usr/lib/ld-musl-x86_64.so.1"];

/// Fails unless each package is a name with an exact version, because npm would also accept a path,
/// a URL or an option. The recipe's own `version` may be a tag such as `latest`, if `releases`
/// names the package to look the tag up in.
pub(super) fn check(definition: &Definition) -> Result<(), String> {
    let version = definition.version.as_deref();
    match (version, &definition.releases) {
        (Some(version), _) if is_exact_version(version) => {}
        (Some(tag), Some(package)) if is_safe_word(tag) && is_package_name(package) => {}
        (Some(other), _) => {
            return Err(format!(
                "`{other}` is neither a version such as 1.2.3 nor a tag of the package in `releases`"
            ));
        }
        (None, _) => {}
    }
    let packages = definition.npm.values();
    for spec in packages.flat_map(|it| [&it.package].into_iter().chain(&it.musl)) {
        let filled = with_version(spec, version.map(|_| "0.0.0"));
        let parts = filled.rsplit_once('@');
        if !parts.is_some_and(|(name, version)| is_package_name(name) && is_exact_version(version))
        {
            return Err(format!(
                "`{spec}` is not an npm package with an exact version, such as name@1.2.3"
            ));
        }
    }
    Ok(())
}

/// Whether `text` has only letters, digits and `-._`, and starts with a letter or a digit.
fn is_safe_word(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
}

fn is_package_name(name: &str) -> bool {
    match name.strip_prefix('@').and_then(|rest| rest.split_once('/')) {
        Some((scope, name)) => is_safe_word(scope) && is_safe_word(name),
        None => is_safe_word(name),
    }
}

/// Whether `version` has the form `1.2.3` or `1.2.3-suffix`.
fn is_exact_version(version: &str) -> bool {
    let numbers = version.split('-').next().unwrap_or_default().split('.');
    is_safe_word(version)
        && numbers
            .map(|part| part.parse::<u64>().is_ok())
            .eq([true; 3])
}

/// Replaces `{version}` in `spec`.
fn with_version(spec: &str, version: Option<&str>) -> String {
    version.map_or_else(|| spec.into(), |it| spec.replace("{version}", it))
}

/// A tar on the host, whose top directory becomes a world-readable directory in the guest.
///
/// The JSON form is part of a cache key, so a rename here invalidates the cache.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Archive {
    /// The tar, compressed or not. The cache key has only its path and size, so it must never
    /// change.
    #[serde(with = "os_path")]
    pub path: PathBuf,
    /// An absolute path in the guest.
    pub target: String,
}

/// Downloads a recipe's npm packages into the cache.
pub(super) struct Installer<'a> {
    pub dirs: &'a Dirs,
    pub workspace: &'a Path,
    pub image: Option<&'a str>,
    pub reporter: &'a dyn Reporter,
}

impl Installer<'_> {
    /// Returns an archive for each package, and downloads those that are not cached. If the
    /// recipe's version is a tag, every call asks the registry what the tag names.
    pub fn fetch_archives(&self, definition: &Definition) -> Result<Vec<Archive>> {
        let version = match (&definition.version, &definition.releases) {
            (Some(tag), Some(package)) if !is_exact_version(tag) => {
                Some(self.resolve_tag(package, tag)?)
            }
            (version, _) => version.clone(),
        };
        let archive = |(name, it): (&String, &Package)| {
            let spec = match &it.musl {
                Some(spec) if self.has_musl()? => spec,
                _ => &it.package,
            };
            Ok(Archive {
                path: self.fetch(&with_version(spec, version.as_deref()))?,
                target: format!("{INSTALL_DIR}/{name}"),
            })
        };
        definition.npm.iter().map(archive).collect()
    }

    /// Whether the image uses musl. This pulls the image if it is not cached.
    fn has_musl(&self) -> Result<bool> {
        let Some(reference) = self.image.filter(|it| *it != BASE) else {
            return Ok(false);
        };
        let store = Store::open(&self.dirs.cache)?;
        let reporter = self.reporter;
        let image = with_host_packages(reporter, || store.image(reference, reporter))?;
        let [first, second] = MUSL_LOADERS;
        Ok(image.has(first)? || image.has(second)?)
    }

    /// Asks the npm registry which version a tag such as `latest` names.
    fn resolve_tag(&self, package: &str, tag: &str) -> Result<String> {
        let spec = format!("{package}@{tag}");
        let json = self.npm(&spec, &["view", &spec, "version"])?;
        let version = json.as_str().filter(|it| is_exact_version(it));
        let reason = "it does not name one version".into();
        let error = Error::Fetch {
            package: spec.clone(),
            reason,
        };
        Ok(version.ok_or(error)?.into())
    }

    /// Returns the package's tarball in the cache, and downloads it if it is not there.
    fn fetch(&self, spec: &str) -> Result<PathBuf> {
        let packages_dir = self.dirs.cache.join("packages");
        let path = packages_dir.join(format!("{}.tgz", spec.replace('/', "+")));
        let cached = path.exists();
        debug!(package = spec, cached, "looked up an npm package");
        if cached {
            return Ok(path);
        }
        self.reporter.begin(&format!("Fetching {spec}, once"), None);
        let fetched = self.download(spec, &packages_dir, &path);
        self.reporter.end();
        fetched.map(|()| path)
    }

    /// Downloads the package to `path`, which appears by an atomic rename. Waits for any other
    /// download to end first, and downloads nothing if `path` exists by then.
    fn download(&self, spec: &str, packages_dir: &Path, path: &Path) -> Result<()> {
        let partial_dir = packages_dir.join("partial");
        let lock_and_prepare = || {
            fs::create_dir_all(packages_dir)?;
            let lock = File::open(packages_dir)?;
            lock.lock()?;
            // A process that was killed may have left the directory.
            if let Err(error) = fs::remove_dir_all(&partial_dir)
                && error.kind() != ErrorKind::NotFound
            {
                warn!(%error, path = ?partial_dir, "cannot remove a partial download");
            }
            fs::create_dir(&partial_dir).map(|()| lock)
        };
        let _lock = lock_and_prepare().map_err(crate::Error::file("write to", packages_dir))?;
        if !path.exists() {
            let destination = format!("--pack-destination={}", partial_dir.display());
            self.npm(spec, &["pack", spec, "--ignore-scripts", &destination])?;
            let publish = || {
                let entry = fs::read_dir(&partial_dir)?.next();
                let packed = entry.ok_or(ErrorKind::NotFound)??.path();
                File::open(&packed)?.sync_all()?;
                fs::rename(packed, path)
            };
            publish().map_err(crate::Error::file("store", path))?;
        }
        fs::remove_dir_all(&partial_dir).map_err(crate::Error::file("remove", &partial_dir))
    }

    /// Runs npm with the arguments `words`, and returns its JSON output. Errors name the package
    /// `spec`.
    fn npm(&self, spec: &str, words: &[&str]) -> Result<Value> {
        let failed = |reason| Error::Fetch {
            package: spec.into(),
            reason,
        };
        let mut host = HostTools::new(self.dirs, self.workspace)?;
        host.timeout = DOWNLOAD_TIMEOUT;
        let words = [&["npm"], words, &["--json", "--logs-max=0"]].concat();
        let output = host.run(host.command(&words)).map_err(|reason| {
            failed(format!(
                "{reason}. Coding agents are installed with the host's own npm"
            ))
        })?;
        // Output that is not JSON counts as null, which callers that need a value reject.
        let json: Value = serde_json::from_str(&output.stdout).unwrap_or_default();
        if output.succeeded {
            return Ok(json);
        }
        // The error leaves out npm's messages, which can quote a line with a token in it.
        let code = json["error"]["code"].as_str().filter(|it| is_safe_word(it));
        Err(failed(match code {
            Some("E404" | "ETARGET") => "your npm registry has no such version".into(),
            code => format!(
                "npm fails ({}). To see why: npm view {spec}",
                code.unwrap_or("with no code")
            ),
        })
        .into())
    }
}
