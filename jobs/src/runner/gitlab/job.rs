//! The description of a job, which GitLab's runner passes in a file and in environment variables.
//!
//! A pipeline can set any `CUSTOM_ENV_` variable. So those variables decide only what happens
//! inside the guest. The sandbox's name, the server and the project come from `JOB_RESPONSE_FILE`.

use std::collections::BTreeMap;
use std::env;
use std::path::Path;

use belljar_sandbox::json;
use serde::Deserialize;
use sha2::{Digest, Sha256};
use url::Url;

use crate::runner::cache::Scope;
use crate::runner::{Error, Result};

/// The parts of `JOB_RESPONSE_FILE` that belljar uses. It holds secrets, and must not be logged.
#[derive(Debug, Deserialize)]
pub(super) struct Job {
    id: u64,
    #[serde(default)]
    job_info: JobInfo,
    #[serde(default)]
    git_info: GitInfo,
    #[serde(default)]
    pub runner_info: RunnerInfo,
    image: Option<Image>,
    variables: Option<Vec<Variable>>,
    cache: Option<Vec<Cache>>,
    credentials: Option<Vec<Credentials>>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct JobInfo {
    project_id: Option<u64>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct GitInfo {
    repo_url: String,
    protected: Option<bool>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct RunnerInfo {
    /// The job's time limit in seconds, or 0 if it has none.
    pub timeout: u64,
}

/// The job's image, or a service's.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Image {
    pub name: String,
    pub alias: String,
    pub entrypoint: Option<Vec<String>>,
    pub command: Option<Vec<String>>,
}

#[derive(Debug, Deserialize)]
pub(super) struct Service {
    #[serde(flatten)]
    pub image: Image,
    #[serde(default)]
    pub variables: BTreeMap<String, String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Variable {
    key: String,
    value: String,
    public: bool,
    file: bool,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Cache {
    key: String,
    fallback_keys: Option<Vec<String>>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Credentials {
    r#type: String,
    pub url: String,
    pub username: String,
    pub password: String,
}

impl Job {
    /// Reads the file that `JOB_RESPONSE_FILE` names.
    pub fn from_env() -> Result<Self> {
        let unset = || Error::NotCalledByGitLab("JOB_RESPONSE_FILE is not set".into());
        let path = env::var_os("JOB_RESPONSE_FILE").ok_or_else(unset)?;
        Ok(json::read(Path::new(&path))?)
    }

    /// Returns the GitLab server, as `HOST` or `HOST:PORT`.
    pub fn server(&self) -> Option<String> {
        let url = Url::parse(&self.git_info.repo_url).ok()?;
        let port = url.port().map(|port| format!(":{port}"));
        Some(format!("{}{}", url.host_str()?, port.unwrap_or_default()))
    }

    /// Returns the name for the job's sandbox.
    ///
    /// It includes a hash of the server, because jobs from two servers can have the same ID.
    pub fn sandbox_name(&self) -> String {
        let server = Sha256::digest(self.server().unwrap_or_default());
        format!("gitlab-{}-{server:.6x}", self.id)
    }

    /// Returns the scope, which identifies a stored cache, of each `cache:` entry.
    pub fn cache_scopes(&self) -> Vec<Scope> {
        self.cache
            .iter()
            .flatten()
            .filter_map(|cache| self.scope(&cache.key))
            .collect()
    }

    /// Returns, for each `cache:` entry, the scopes of its key and of its fallback keys, in order.
    pub fn cache_scopes_with_fallbacks(&self) -> Vec<Vec<Scope>> {
        let global_fallback = pipeline_variable("CACHE_FALLBACK_KEY");
        let mut entries = Vec::new();
        for cache in self.cache.iter().flatten() {
            let mut keys = vec![&cache.key];
            keys.extend(cache.fallback_keys.iter().flatten());
            keys.extend(&global_fallback);
            entries.push(keys.into_iter().filter_map(|key| self.scope(key)).collect());
        }
        entries
    }

    /// Returns the scope of a cache key. As in GitLab's own caches, protected refs have separate
    /// ones. Returns `None` if the job names no server or no project.
    fn scope(&self, key: &str) -> Option<Scope> {
        let server = self.server()?;
        let project = self.job_info.project_id?.to_string();
        let trust = match self.git_info.protected {
            Some(true) => "protected",
            _ => "unprotected",
        };
        Some(Scope::new(&[
            "gitlab",
            &server,
            &project,
            trust,
            &expand(key, pipeline_variable),
        ]))
    }

    /// Returns the job's `image:`, with the variables in its name expanded.
    pub fn image(&self) -> Option<Image> {
        let name = pipeline_variable("CI_JOB_IMAGE").filter(|name| !name.is_empty())?;
        Some(Image {
            name: expand(&name, pipeline_variable),
            ..self.image.clone().unwrap_or_default()
        })
    }

    /// Returns the job's `services:`, each with the variables that its container gets.
    pub fn services(&self) -> Result<Vec<Service>> {
        let Some(text) = pipeline_variable("CI_JOB_SERVICES").filter(|text| !text.is_empty())
        else {
            return Ok(Vec::new());
        };
        let mut services: Vec<Service> = serde_json::from_str(&text).map_err(|error| {
            Error::NotCalledByGitLab(format!("CUSTOM_ENV_CI_JOB_SERVICES is malformed: {error}"))
        })?;
        for service in &mut services {
            service.image.name = expand(&service.image.name, pipeline_variable);
            // Services get the variables of `.gitlab-ci.yml`, and none of the project's secrets.
            // If a key appears twice, the last value wins.
            for variable in self.variables.iter().flatten().rev() {
                if variable.public && !variable.file {
                    let value =
                        pipeline_variable(&variable.key).unwrap_or_else(|| variable.value.clone());
                    service
                        .variables
                        .entry(variable.key.clone())
                        .or_insert(value);
                }
            }
        }
        Ok(services)
    }

    /// Returns the logins that GitLab gives the job for its own registries.
    pub fn registry_logins(&self) -> impl Iterator<Item = &Credentials> {
        let credentials = self.credentials.iter().flatten();
        credentials.filter(|credentials| credentials.r#type == "registry")
    }
}

impl Image {
    /// Returns the host names of a service: those that GitLab derives from its image, and its
    /// alias.
    pub fn host_names(&self) -> Vec<String> {
        let name = self.name.split('@').next().unwrap_or_default();
        let segments = name.split('/');
        let segments: Vec<_> = segments
            .filter_map(|segment| segment.split(':').next())
            .collect();
        let mut names = vec![segments.join("__"), segments.join("-"), self.alias.clone()];
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        names.retain(|name| !name.is_empty() && name.bytes().all(is_allowed));
        names.dedup();
        names
    }
}

/// Returns a CI/CD variable, which GitLab's runner passes with a prefix. It is untrusted.
fn pipeline_variable(name: &str) -> Option<String> {
    env::var(format!("CUSTOM_ENV_{name}")).ok()
}

/// Replaces `$NAME` and `${NAME}` with the result of `lookup`, or with nothing if it is `None`.
fn expand(text: &str, lookup: impl Fn(&str) -> Option<String>) -> String {
    let mut pieces = text.split('$');
    let mut expanded = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let braced = piece
            .strip_prefix('{')
            .and_then(|rest| rest.split_once('}'));
        let (name, rest) = braced.unwrap_or_else(|| {
            let end = piece.find(|c: char| !c.is_ascii_alphanumeric() && c != '_');
            piece.split_at(end.unwrap_or(piece.len()))
        });
        expanded += &lookup(name).unwrap_or_default();
        expanded += rest;
    }
    expanded
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn variable_expansion() {
        let lookup = |name: &str| (name == "V").then(|| "3".to_owned());
        assert_eq!(expand("py:$V-${V}x$UNSET", lookup), "py:3-3x");
    }

    /// A service has the host names that GitLab's documentation lists.
    #[test]
    fn service_host_names() {
        let names = |name: &str, alias: &str| {
            let image = Image {
                name: name.into(),
                alias: alias.into(),
                ..Image::default()
            };
            image.host_names()
        };
        assert_eq!(names("postgres:16", "db"), ["postgres", "db"]);
        assert_eq!(
            names("r.test:5000/me/app@sha256:00", "a b"),
            ["r.test__me__app", "r.test-me-app"]
        );
    }
}
