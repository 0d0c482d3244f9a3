//! A runner's file: its own keys, and a policy for every job.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use belljar_policy::{At, Document, Size};
use belljar_sandbox::{Dirs, config};
use serde::Deserialize;

use super::{Result, github};
use crate::job::{check_variables, host_path};

/// The fields of [`Keys`].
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

/// What all sandboxes together may claim.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub(super) struct AdmissionKeys {
    pub memory: Option<Size>,
    pub cpus: Option<u32>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub(super) struct CacheKeys {
    pub paths: Vec<At<String>>,
    /// The most for one cache.
    pub size: Size,
    /// The most for all of them.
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
    pub(super) document: Document,
    pub(super) env: Vec<(String, String)>,
    pub(super) user: Option<String>,
    pub(super) metrics: Option<SocketAddr>,
    pub(super) admission: AdmissionKeys,
    pub(super) cache: CacheKeys,
    pub(super) github: Option<github::Settings>,
    /// The `gitlab-runner` program that guests get.
    pub(super) gitlab_helper: Option<PathBuf>,
    /// Whether to boot a sandbox for the next job. By default, only where there are no templates.
    pub(super) gitlab_spare: Option<bool>,
}

impl Config {
    /// Reads and checks a runner's file. Its paths are taken from its own directory.
    pub fn read(path: &Path) -> Result<Self> {
        Self::read_with(&Dirs::from_env()?, path)
    }

    /// As [`read`](Self::read), with belljar's own directories given.
    pub fn read_with(dirs: &Dirs, path: &Path) -> Result<Self> {
        let (document, keys): (_, Keys) =
            config::embedded::read(dirs, path, &KEYS).map_err(belljar_sandbox::Error::from)?;
        for path in &keys.cache.paths {
            if !path.value.starts_with('/') && !path.value.starts_with("~/")
                || path.value.contains(['\0', '\n'])
            {
                let message = "a cached path is the guest's, and starts with `/` or `~/`";
                return Err(document.error_at(path, message).into());
            }
        }
        let address = |text: At<String>| {
            let message = "write an address and a port, as in 127.0.0.1:9464";
            let address = text.value.parse();
            address.map_err(|_| document.error_at(&text, message))
        };
        let on_host = |named: &Path| host_path(dirs, path, named);
        let github = |keys| github::Settings::new(&document, keys, on_host);
        Ok(Self {
            env: check_variables(&document, keys.env)?,
            user: keys.user,
            metrics: keys.metrics.map(address).transpose()?,
            admission: keys.admission,
            cache: keys.cache,
            github: keys.github.map(github).transpose()?,
            gitlab_helper: keys.gitlab.helper.as_deref().map(on_host),
            gitlab_spare: keys.gitlab.spare,
            document,
        })
    }
}
