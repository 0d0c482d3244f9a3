//! Reads a package manager's built-in index from the files of an installed copy, on the host or in
//! an image. Nothing is run.

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::{env, fs};

use belljar_images::{ImageConfig, ImageFiles};
use belljar_policy::packages::IndexKind;
use flate2::bufread::DeflateDecoder;
use regex::bytes::Regex;
use serde::{Deserialize, Serialize};

use crate::files::{open_regular, read_with_limit};

/// The largest file that is read is cargo's program.
const MAX_FILE_BYTES: u64 = 128 << 20;
const MAX_POM_BYTES: u64 = 1 << 20;
/// The most entries that are read of a directory, and of a `PATH`.
const MAX_NAMES: usize = 256;
/// Where an image that sets no `PATH` has its programs.
const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

/// A setting that is built into a package manager.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Setting {
    NpmRegistry,
    YarnRegistry,
    PipIndex,
    /// The URL of the host that has the files of pip's index. Lock files lead straight there.
    PipFiles,
    /// With `sparse+` before the URL.
    CargoIndex,
    GoProxy,
    GoSumDb,
    MavenCentral,
}

impl Setting {
    pub const ALL: [Self; 8] = [
        Self::NpmRegistry,
        Self::YarnRegistry,
        Self::PipIndex,
        Self::PipFiles,
        Self::CargoIndex,
        Self::GoProxy,
        Self::GoSumDb,
        Self::MavenCentral,
    ];

    /// Returns the name of the package manager.
    pub fn manager(self) -> &'static str {
        match self {
            Self::NpmRegistry => "npm",
            Self::YarnRegistry => "Yarn",
            Self::PipIndex | Self::PipFiles => "pip",
            Self::CargoIndex => "cargo",
            Self::GoProxy | Self::GoSumDb => "Go",
            Self::MavenCentral => "Maven",
        }
    }

    /// Returns the indexes that `value` names.
    pub fn indexes(self, value: &str) -> Vec<(IndexKind, String)> {
        let (kind, urls) = match self {
            Self::NpmRegistry | Self::YarnRegistry => (IndexKind::Npm, vec![value.into()]),
            Self::PipIndex => (IndexKind::Pip, vec![value.into()]),
            Self::CargoIndex => (IndexKind::Cargo, vec![value.replace("sparse+", "")]),
            Self::PipFiles | Self::MavenCentral => (IndexKind::Redirects, vec![value.into()]),
            Self::GoProxy => {
                let urls = value.split([',', '|']).filter_map(go_proxy_url);
                (IndexKind::Redirects, urls.collect())
            }
            Self::GoSumDb => (IndexKind::Redirects, Vec::from_iter(go_sumdb_url(value))),
        };
        urls.into_iter().map(|url| (kind, url)).collect()
    }
}

/// The programs on one `PATH`, and the files around them.
pub(super) struct Installed<'a> {
    /// `None` stands for the host.
    image: Option<&'a ImageFiles>,
    search_path: Vec<PathBuf>,
    /// Where rustup keeps its toolchains, if the image says so.
    rustup_home: Option<PathBuf>,
}

impl<'a> Installed<'a> {
    pub fn on_host(search_path: Vec<PathBuf>) -> Self {
        Self {
            image: None,
            search_path,
            rustup_home: None,
        }
    }

    pub fn in_image(files: &'a ImageFiles, config: &ImageConfig) -> Self {
        let variable = |name: &str| {
            let mut entries = config.env.iter().rev();
            entries.find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
        };
        let search_path = env::split_paths(variable("PATH").unwrap_or(DEFAULT_PATH));
        Self {
            image: Some(files),
            search_path: search_path.take(MAX_NAMES).collect(),
            rustup_home: variable("RUSTUP_HOME").map(PathBuf::from),
        }
    }

    /// Returns the value of `setting`, if a copy of its package manager is here.
    pub fn read_setting(&self, setting: Setting) -> Option<String> {
        match setting {
            Setting::NpmRegistry => self.npm_registry(),
            Setting::YarnRegistry => self.yarn_registry(),
            Setting::PipIndex | Setting::PipFiles => {
                self.pip_setting(&self.pip_package()?, setting)
            }
            Setting::CargoIndex => self.cargo_index(),
            Setting::GoProxy => self.go_setting("GOPROXY"),
            Setting::GoSumDb => self.go_setting("GOSUMDB"),
            Setting::MavenCentral => self.maven_central(),
        }
    }

    /// Returns the directory above the `bin` or `dist` that really has `program`.
    pub fn home_of(&self, program: &str) -> Option<PathBuf> {
        Some(self.which(program)?.parent()?.parent()?.into())
    }

    fn npm_registry(&self) -> Option<String> {
        let library = "node_modules/npm-registry-fetch/lib/default-opts.js";
        let file = self.home_of("npm")?.join(library);
        self.search(&file, r#"registry: ['"](http[^'"]+)"#)
    }

    /// Yarn 1 has its registry as a constant, and Corepack downloads Yarn 1 from there.
    fn yarn_registry(&self) -> Option<String> {
        let of_yarn = || {
            let file = self.home_of("yarn")?.join("lib/cli.js");
            self.search(&file, r"YARN_REGISTRY = '(http[^']+)")
        };
        let of_corepack = || {
            let file = self.home_of("corepack")?.join("dist/lib/corepack.cjs");
            self.search(&file, r#""(http[^"]+)/yarn/-/yarn-\{\}\.tgz""#)
        };
        of_yarn().or_else(of_corepack)
    }

    /// Returns the directory of the Python package `pip`.
    fn pip_package(&self) -> Option<PathBuf> {
        let lib = self.home_of("pip3")?.join("lib");
        let pythons = self.list(&lib, "python3");
        let packages = pythons.iter().flat_map(|python| {
            ["site-packages/pip", "dist-packages/pip"].map(|name| python.join(name))
        });
        packages.filter_map(|path| self.canonicalize(&path)).next()
    }

    /// Reads one of pip's two settings from its Python package.
    pub fn pip_setting(&self, package: &Path, setting: Setting) -> Option<String> {
        let file = package.join("_internal/models/index.py");
        let start = r#"(?m)^PyPI = PackageIndex\(\s*['"]"#;
        if setting == Setting::PipIndex {
            let root = self.search(&file, &format!(r#"{start}([^'"]+)"#))?;
            return Some(format!("{}/simple", root.trim_end_matches('/')));
        }
        let pattern = format!(r#"{start}[^)]+file_storage_domain=['"]([^'"]+)"#);
        Some(format!("https://{}/", self.search(&file, &pattern)?))
    }

    /// The index is a string in cargo's program. The `cargo` on the `PATH` may be rustup's stand-in.
    fn cargo_index(&self) -> Option<String> {
        let toolchains = self.rustup_home.iter();
        let toolchains = toolchains.flat_map(|home| self.list(&home.join("toolchains"), ""));
        let of_rustup = toolchains.take(1).map(|path| path.join("bin/cargo"));
        let mut programs = self.which("cargo").into_iter().chain(of_rustup);
        programs.find_map(|program| self.search(&program, r"(sparse\+https://[a-z0-9.-]+/)"))
    }

    /// Go has had `go.env` since 1.21. Before, the values were in its source.
    fn go_setting(&self, name: &str) -> Option<String> {
        let root = self.home_of("go")?;
        let source = root.join("src/cmd/go/internal/cfg/cfg.go");
        self.search(&root.join("go.env"), &format!(r"(?m)^{name}=(\S+)"))
            .or_else(|| self.search(&source, &format!(r#"envOr\("{name}", "([^"]+)"#)))
    }

    /// Maven 3 names its repository in the super POM, from which every project inherits. Maven 4
    /// names it in its settings.
    fn maven_central(&self) -> Option<String> {
        const CENTRAL: &str = r"(?s)<id>central</id>.*?<url>(?:\$\{[^}]*:-)?(http[^<}]+)";
        let home = self.home_of("mvn")?;
        let jars = self.list(&home.join("lib"), "maven-model-builder");
        let of_super_pom = || {
            let jar = self.read(jars.first()?)?;
            first_group(
                &unzip(&jar, "org/apache/maven/model/pom-4.0.0.xml")?,
                CENTRAL,
            )
        };
        of_super_pom().or_else(|| self.search(&home.join("conf/settings.xml"), CENTRAL))
    }

    /// Returns the real path of the first `program` on the `PATH`.
    pub fn which(&self, program: &str) -> Option<PathBuf> {
        let mut directories = self.search_path.iter().filter(|path| path.is_absolute());
        directories.find_map(|directory| self.canonicalize(&directory.join(program)))
    }

    /// Returns the first group of the first match of `pattern` in `file`.
    fn search(&self, file: &Path, pattern: &str) -> Option<String> {
        first_group(&self.read(file)?, pattern)
    }

    // Most files that the next three look for are missing, which only means that no copy is there.

    fn canonicalize(&self, path: &Path) -> Option<PathBuf> {
        match self.image {
            Some(image) => image.canonicalize(path).ok(),
            None => path.canonicalize().ok(),
        }
    }

    fn read(&self, path: &Path) -> Option<Vec<u8>> {
        match self.image {
            Some(image) => image.read(path, MAX_FILE_BYTES).ok(),
            None => read_with_limit(open_regular(path).ok()?, MAX_FILE_BYTES).ok(),
        }
    }

    /// Returns the paths of the entries in `directory` whose names start with `prefix`, sorted.
    fn list(&self, directory: &Path, prefix: &str) -> Vec<PathBuf> {
        let names = match self.image {
            Some(image) => image.list(directory, 16 * MAX_NAMES),
            None => fs::read_dir(directory).and_then(|entries| {
                let names = entries.map(|entry| Ok(entry?.file_name()));
                names.collect::<io::Result<_>>()
            }),
        };
        let mut names = names.unwrap_or_default();
        names.retain(|name| name.as_encoded_bytes().starts_with(prefix.as_bytes()));
        names.sort();
        let paths = names.iter().map(|name| directory.join(name));
        paths.take(MAX_NAMES).collect()
    }
}

/// Returns the first group of the first match of `pattern`, if it is no longer than a URL can be.
fn first_group(bytes: &[u8], pattern: &str) -> Option<String> {
    const MAX_VALUE_BYTES: usize = 2048;
    let regex = Regex::new(pattern).expect("the patterns are this module's own");
    let value = regex.captures(bytes)?.get(1)?.as_bytes();
    (value.len() <= MAX_VALUE_BYTES).then(|| String::from_utf8_lossy(value).into_owned())
}

/// Returns the start of the file `name` in a zip archive.
fn unzip(archive: &[u8], name: &str) -> Option<Vec<u8>> {
    let archive = rawzip::ZipArchive::from_slice(archive).ok()?;
    let mut entries = archive.entries();
    while let Some(entry) = entries.next_entry().ok()? {
        if entry.file_path().as_ref() != name.as_bytes() {
            continue;
        }
        let data = archive.get_entry(entry.wayfinder()).ok()?.data();
        if entry.compression_method() == rawzip::CompressionMethod::STORE {
            return Some(data.into());
        }
        let mut content = Vec::new();
        let mut reader = DeflateDecoder::new(data).take(MAX_POM_BYTES);
        return reader.read_to_end(&mut content).is_ok().then_some(content);
    }
    None
}

/// Returns the URL of one entry of `GOPROXY`, or `None` for `direct`, `off` and a directory.
pub(super) fn go_proxy_url(entry: &str) -> Option<String> {
    let entry = entry.trim();
    if entry.starts_with("file:") || entry.starts_with('/') || !entry.contains(['.', ':', '/']) {
        None
    } else if entry.contains("://") {
        Some(entry.into())
    } else {
        Some(format!("https://{entry}"))
    }
}

/// Returns the URL of the database in `GOSUMDB`, which is `off` or `NAME[+KEY] [URL]`.
pub(super) fn go_sumdb_url(setting: &str) -> Option<String> {
    let mut words = setting.split_whitespace();
    let name = words.next()?.split('+').next()?;
    go_proxy_url(words.next().unwrap_or(name))
}
