//! What GitLab's runner says of a job.
//!
//! A pipeline can set any `CUSTOM_ENV_` variable. So those decide only what happens inside the
//! guest, and the sandbox's name, the server and the caches come from `JOB_RESPONSE_FILE`.

use std::collections::BTreeMap;
use std::env;
use std::path::Path;

use belljar_sandbox::json;
use serde::Deserialize;
use sha2::{Digest, Sha256};
use url::Url;

use crate::runner::cache::Scope;
use crate::runner::{Error, Result};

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
    /// In seconds.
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
    pub fn from_env() -> Result<Self> {
        let unset = || Error::NotCalledByGitLab("JOB_RESPONSE_FILE is not set".into());
        let path = env::var_os("JOB_RESPONSE_FILE").ok_or_else(unset)?;
        Ok(json::read(Path::new(&path))?)
    }

    /// The GitLab server, as `HOST` or `HOST:PORT`.
    pub fn server(&self) -> Option<String> {
        let url = Url::parse(&self.git_info.repo_url).ok()?;
        let port = url.port().map(|port| format!(":{port}"));
        Some(format!("{}{}", url.host_str()?, port.unwrap_or_default()))
    }

    /// One runner can serve several servers, whose jobs may have the same number.
    pub fn name(&self) -> String {
        let server = Sha256::digest(self.server().unwrap_or_default());
        format!("gitlab-{}-{server:.6x}", self.id)
    }

    /// A cache for each of its keys.
    pub fn caches(&self) -> Vec<Scope> {
        self.cache
            .iter()
            .flatten()
            .filter_map(|cache| self.scope(&cache.key))
            .collect()
    }

    /// For each of its keys, the caches to try in turn.
    pub fn caches_to_read(&self) -> impl Iterator<Item = Vec<Scope>> {
        self.cache.iter().flatten().map(|cache| {
            let last = variable("CACHE_FALLBACK_KEY");
            let keys = [&cache.key]
                .into_iter()
                .chain(cache.fallback_keys.iter().flatten())
                .chain(&last);
            keys.filter_map(|key| self.scope(key)).collect()
        })
    }

    /// As in GitLab's own caches, protected refs share none with others.
    fn scope(&self, key: &str) -> Option<Scope> {
        let (server, project) = (self.server()?, self.job_info.project_id?.to_string());
        let trust = match self.git_info.protected {
            Some(true) => "protected",
            _ => "unprotected",
        };
        Some(Scope::new(&[
            "gitlab",
            &server,
            &project,
            trust,
            &expand(key, variable),
        ]))
    }

    pub fn image(&self) -> Option<Image> {
        let name = variable("CI_JOB_IMAGE").filter(|name| !name.is_empty())?;
        Some(Image {
            name: expand(&name, variable),
            ..self.image.clone().unwrap_or_default()
        })
    }

    pub fn services(&self) -> Result<Vec<Service>> {
        let Some(text) = variable("CI_JOB_SERVICES").filter(|text| !text.is_empty()) else {
            return Ok(Vec::new());
        };
        let mut services: Vec<Service> = serde_json::from_str(&text).map_err(|error| {
            Error::NotCalledByGitLab(format!("CUSTOM_ENV_CI_JOB_SERVICES is malformed: {error}"))
        })?;
        for service in &mut services {
            service.image.name = expand(&service.image.name, variable);
            // Services get the variables of `.gitlab-ci.yml`, and none of the project's secrets.
            let public = self.variables.iter().flatten();
            for given in public.rev().filter(|given| given.public && !given.file) {
                let entry = service.variables.entry(given.key.clone());
                entry
                    .or_insert_with(|| variable(&given.key).unwrap_or_else(|| given.value.clone()));
            }
        }
        Ok(services)
    }

    /// The logins that GitLab gives the job for its own registries.
    pub fn registries(&self) -> impl Iterator<Item = &Credentials> {
        let credentials = self.credentials.iter().flatten();
        credentials.filter(|credentials| credentials.r#type == "registry")
    }
}

impl Image {
    /// The host names of a service: those that GitLab derives from its image, and its alias.
    pub fn host_names(&self) -> Vec<String> {
        let name = self.name.split('@').next().unwrap_or_default();
        let steps = name.split('/');
        let steps: Vec<_> = steps.filter_map(|step| step.split(':').next()).collect();
        let mut names = vec![steps.join("__"), steps.join("-"), self.alias.clone()];
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        names.retain(|name| !name.is_empty() && name.bytes().all(is_plain));
        names.dedup();
        names
    }
}

fn variable(name: &str) -> Option<String> {
    env::var(format!("CUSTOM_ENV_{name}")).ok()
}

/// Replaces `$NAME` and `${NAME}`.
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
    fn variables_are_expanded_with_and_without_braces() {
        let lookup = |name: &str| (name == "V").then(|| "3".to_owned());
        assert_eq!(expand("py:$V-${V}x$UNSET", lookup), "py:3-3x");
    }

    #[test]
    fn a_service_answers_to_the_names_that_gitlab_documents() {
        let names = |name: &str, alias: &str| {
            let (name, alias) = (name.into(), alias.into());
            let image = Image {
                name,
                alias,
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
