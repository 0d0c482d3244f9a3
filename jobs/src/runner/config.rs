//! A runner's file: its own keys, and a policy for every job.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use belljar_sandbox::policy::{At, Document, Size};
use belljar_sandbox::{Dirs, config};
use serde::Deserialize;

use super::{Result, github};
use crate::file_values::{parse_env, resolve_path};

/// The names of the fields of [`Keys`]. Every other top-level key belongs to the policy.
const KEYS: [&str; 7] = [
    "env",
    "user",
    "metrics",
    "admission",
    "cache",
    "github",
    "gitlab",
];

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Keys {
    env: BTreeMap<String, At<String>>,
    user: Option<String>,
    metrics: Option<At<String>>,
    admission: AdmissionKeys,
    cache: CacheKeys,
    github: Option<At<github::Keys>>,
    gitlab: GitLabKeys,
}

/// The `[admission]` table: what all sandboxes together may claim.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub(super) struct AdmissionKeys {
    pub memory: Option<Size>,
    pub cpus: Option<u32>,
}

/// The `[cache]` table.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub(super) struct CacheKeys {
    /// The paths in the guest that are cached for a GitHub job.
    pub paths: Vec<At<String>>,
    /// The size limit of one cache.
    pub size: Size,
    /// The size limit of all caches together.
    pub total: Size,
}

impl Default for CacheKeys {
    fn default() -> Self {
        Self {
            paths: Vec::new(),
            size: Size::from_bytes(2 << 30),
            total: Size::from_bytes(20 << 30),
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
struct GitLabKeys {
    helper: Option<PathBuf>,
    spare: Option<bool>,
}

/// A runner's configuration. The default serves GitLab, with the default image.
#[derive(Clone, Debug, Default)]
pub struct Config {
    /// The file's policy tables.
    pub(super) document: Document,
    pub(super) env: Vec<(String, String)>,
    pub(super) user: Option<String>,
    pub(super) metrics: Option<SocketAddr>,
    pub(super) admission: AdmissionKeys,
    pub(super) cache: CacheKeys,
    pub(super) github: Option<github::Settings>,
    /// The `gitlab-runner` program that guests get.
    pub(super) gitlab_helper: Option<PathBuf>,
    /// Whether to boot a sandbox in advance for the next job. By default that is done only if
    /// guests cannot start from a template, which is a snapshot of a booted guest.
    pub(super) gitlab_spare: Option<bool>,
}

impl Config {
    /// Reads and checks a runner's file. Relative paths in it start at the file's directory.
    pub fn read(path: &Path) -> Result<Self> {
        Self::read_with(&Dirs::from_env()?, path)
    }

    /// Like [`read`](Self::read), but does not take belljar's directories from the environment.
    pub fn read_with(dirs: &Dirs, path: &Path) -> Result<Self> {
        let (document, keys): (_, Keys) =
            config::embedded::read(dirs, path, &KEYS).map_err(belljar_sandbox::Error::from)?;
        for path in &keys.cache.paths {
            let is_absolute = path.value.starts_with('/') || path.value.starts_with("~/");
            if !is_absolute || path.value.contains(['\0', '\n']) {
                let message = "a cached path is a path in the guest, and starts with `/` or `~/`";
                return Err(document.error_at(path, message).into());
            }
        }

        let parse_address = |text: At<String>| {
            let message = "write an address and a port, as in 127.0.0.1:9464";
            let address = text.value.parse();
            address.map_err(|_| document.error_at(&text, message))
        };
        let absolute = |relative: &Path| resolve_path(dirs, path, relative);
        let parse_github = |keys| github::Settings::new(&document, keys, absolute);
        Ok(Self {
            env: parse_env(&document, keys.env)?,
            user: keys.user,
            metrics: keys.metrics.map(parse_address).transpose()?,
            admission: keys.admission,
            cache: keys.cache,
            github: keys.github.map(parse_github).transpose()?,
            gitlab_helper: keys.gitlab.helper.as_deref().map(absolute),
            gitlab_spare: keys.gitlab.spare,
            document,
        })
    }
}
