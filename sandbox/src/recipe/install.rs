//! Turns a recipe's packages into a layer.
//!
//! The host's own npm fetches them, so the user's registry, login and proxy all apply, and npm checks
//! their digests. It runs none of their scripts, and they are streamed into the image unopened. So an
//! image needs no tool of its own for this, and no guest is booted.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use belljar_images::{BASE, Store};
use belljar_supervisor::text::os_path;
use serde::Serialize;
use serde_json::Value;

use super::Error;
use super::definition::{Definition, Package};
use crate::event::{Reporter, with_host_packages};
use crate::host_tools::HostTools;
use crate::{Dirs, Result};

const PREFIX: &str = "/opt/belljar";
const DOWNLOAD_DEADLINE: Duration = Duration::from_mins(30);
const MUSL_LOADERS: [&str; 2] = ["/lib/ld-musl-x86_64.so.1", "/usr/lib/ld-musl-x86_64.so.1"];

/// Only names and versions may reach npm, which would also take a path, a URL or an option.
pub(super) fn check(definition: &Definition) -> Result<(), String> {
    let version = definition.version.as_deref();
    match (version, &definition.releases) {
        (Some(version), _) if is_exact(version) => {}
        (Some(tag), Some(package)) if is_word(tag) && is_package(package) => {}
        (Some(other), _) => {
            return Err(format!(
                "`{other}` is neither a version such as 1.2.3 nor a tag of the package in `releases`"
            ));
        }
        (None, _) => {}
    }
    let packages = definition.npm.values();
    for spec in packages.flat_map(|it| [&it.package].into_iter().chain(&it.musl)) {
        let filled = fill(spec, version.map(|_| "0.0.0"));
        let parts = filled.rsplit_once('@');
        if !parts.is_some_and(|(name, version)| is_package(name) && is_exact(version)) {
            return Err(format!(
                "`{spec}` is not an npm package with an exact version, such as name@1.2.3"
            ));
        }
    }
    Ok(())
}

fn is_word(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
}

fn is_package(name: &str) -> bool {
    match name.strip_prefix('@').and_then(|rest| rest.split_once('/')) {
        Some((scope, name)) => is_word(scope) && is_word(name),
        None => is_word(name),
    }
}

fn is_exact(version: &str) -> bool {
    let numbers = version.split('-').next().unwrap_or_default().split('.');
    is_word(version)
        && numbers
            .map(|part| part.parse::<u64>().is_ok())
            .eq([true; 3])
}

fn fill(spec: &str, version: Option<&str>) -> String {
    version.map_or_else(|| spec.into(), |it| spec.replace("{version}", it))
}

/// A tar on the host, whose top directory becomes a directory of the guest that all may read.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Archive {
    /// The tar, compressed or not. The cache knows it by its path and size, so it must never change.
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
    pub fn archives(&self, definition: &Definition) -> Result<Vec<Archive>> {
        let version = match (&definition.version, &definition.releases) {
            (Some(tag), Some(package)) if !is_exact(tag) => Some(self.look_up(package, tag)?),
            (version, _) => version.clone(),
        };
        let archive = |(name, it): (&String, &Package)| {
            let spec = match &it.musl {
                Some(spec) if self.has_musl()? => spec,
                _ => &it.package,
            };
            Ok(Archive {
                path: self.fetch(&fill(spec, version.as_deref()))?,
                target: format!("{PREFIX}/{name}"),
            })
        };
        definition.npm.iter().map(archive).collect()
    }

    fn has_musl(&self) -> Result<bool> {
        let Some(reference) = self.image.filter(|it| *it != BASE) else {
            return Ok(false);
        };
        let (store, reporter) = (Store::open(&self.dirs.cache)?, self.reporter);
        let image = with_host_packages(reporter, || store.image(reference, reporter))?;
        let [first, second] = MUSL_LOADERS;
        Ok(image.has(first)? || image.has(second)?)
    }

    fn look_up(&self, package: &str, tag: &str) -> Result<String> {
        let spec = format!("{package}@{tag}");
        let answer = self.npm(&spec, &["view", &spec, "version"])?;
        let version = answer.as_str().filter(|it| is_exact(it));
        let reason = "it does not name one version".into();
        let error = Error::Fetch {
            package: spec.clone(),
            reason,
        };
        Ok(version.ok_or(error)?.into())
    }

    /// The package's tarball in the cache. It appears by rename, and then never changes.
    fn fetch(&self, spec: &str) -> Result<PathBuf> {
        let shelf = self.dirs.cache.join("packages");
        let path = shelf.join(format!("{}.tgz", spec.replace('/', "+")));
        if path.exists() {
            return Ok(path);
        }
        self.reporter.begin(&format!("Fetching {spec}, once"), None);
        let fetched = self.download(spec, &shelf, &path);
        self.reporter.end();
        fetched.map(|()| path)
    }

    fn download(&self, spec: &str, shelf: &Path, path: &Path) -> Result<()> {
        let work = shelf.join("partial");
        let take_turn = || {
            fs::create_dir_all(shelf)?;
            let lock = File::open(shelf)?;
            lock.lock()?;
            // A process that was killed may have left it.
            let _ = fs::remove_dir_all(&work);
            fs::create_dir(&work).map(|()| lock)
        };
        let _turn = take_turn().map_err(crate::Error::file("write to", shelf))?;
        if !path.exists() {
            let destination = format!("--pack-destination={}", work.display());
            self.npm(spec, &["pack", spec, "--ignore-scripts", &destination])?;
            let publish = || {
                let entry = fs::read_dir(&work)?.next();
                let packed = entry.ok_or(std::io::ErrorKind::NotFound)??.path();
                File::open(&packed)?.sync_all()?;
                fs::rename(packed, path)
            };
            publish().map_err(crate::Error::file("store", path))?;
        }
        fs::remove_dir_all(&work).map_err(crate::Error::file("remove", &work))
    }

    fn npm(&self, spec: &str, words: &[&str]) -> Result<Value> {
        let failed = |reason| Error::Fetch {
            package: spec.into(),
            reason,
        };
        let mut host = HostTools::new(self.dirs, self.workspace)?;
        host.deadline = DOWNLOAD_DEADLINE;
        let words = [&["npm"], words, &["--json", "--logs-max=0"]].concat();
        let output = host.run(host.command(&words)).map_err(|reason| {
            failed(format!("{reason}. Agents come through the host's own npm"))
        })?;
        let answer: Value = serde_json::from_str(&output.stdout).unwrap_or_default();
        if output.succeeded {
            return Ok(answer);
        }
        // Its messages are not passed on: they can quote a line with a token in it.
        let code = answer["error"]["code"].as_str().filter(|it| is_word(it));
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
