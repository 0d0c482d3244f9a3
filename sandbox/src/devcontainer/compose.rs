//! Reads the one service of a Compose project that is the dev container.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Map, Value};

use super::Error;
use super::mounts::Mount;

/// The keys of a service that change what runs in it, and that belljar does not act on.
const UNSUPPORTED_KEYS: [&str; 7] = [
    "configs",
    "devices",
    "env_file",
    "extends",
    "extra_hosts",
    "gpus",
    "secrets",
];

/// A service, merged from each file that defines it. Its values still have their variables.
#[derive(Debug, Default)]
pub(super) struct Service {
    pub is_defined: bool,
    pub image: Option<String>,
    pub has_build: bool,
    pub context: Option<String>,
    pub dockerfile: Option<String>,
    pub target: Option<String>,
    pub arguments: BTreeMap<String, String>,
    pub environment: BTreeMap<String, String>,
    pub user: Option<String>,
    pub ports: Vec<String>,
    /// Each in the form `SOURCE:TARGET[:OPTIONS]`.
    pub volumes: Vec<String>,
    pub unsupported_keys: Vec<&'static str>,
    pub other_services: Vec<String>,
}

impl Service {
    /// Adds what the Compose file `text`, which was read from `path`, says of the service `name`.
    pub fn merge(&mut self, name: &str, path: &Path, text: &str) -> Result<(), Error> {
        let file: Value = serde_saphyr::from_str(text).map_err(|error| Error::Invalid {
            path: path.into(),
            line: error
                .location()
                .and_then(|location| location.line().try_into().ok())
                .unwrap_or(1),
            reason: format!("this is not valid YAML: {}", error.without_snippet()),
        })?;
        let services = file["services"].as_object().into_iter().flat_map(Map::keys);
        self.other_services
            .extend(services.filter(|other| *other != name).cloned());
        self.other_services.sort();
        self.other_services.dedup();

        let Some(service) = file["services"].get(name) else {
            return Ok(());
        };
        self.is_defined = true;
        let build = &service["build"];
        self.has_build |= !build.is_null();
        for (field, value) in [
            (&mut self.image, &service["image"]),
            (&mut self.user, &service["user"]),
            (&mut self.dockerfile, &build["dockerfile"]),
            (&mut self.target, &build["target"]),
            (&mut self.context, build.get("context").unwrap_or(build)),
        ] {
            *field = scalar(value).or(field.take());
        }
        self.arguments.extend(pairs(&build["args"]));
        self.environment.extend(pairs(&service["environment"]));
        self.ports.extend(list(&service["ports"]).filter_map(port));
        self.volumes
            .extend(list(&service["volumes"]).filter_map(volume));
        let is_used = |key: &&str| service.get(*key).is_some();
        self.unsupported_keys
            .extend(UNSUPPORTED_KEYS.into_iter().filter(is_used));
        Ok(())
    }
}

fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.replace('\0', "")),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// Reads a map, or a list of `NAME=VALUE`. A name without a value stands for the host's variable.
fn pairs(value: &Value) -> Vec<(String, String)> {
    let pair = |name: &str, value: Option<String>| {
        let value = value.unwrap_or_else(|| format!("${{{name}}}"));
        (name.to_owned(), value)
    };
    if let Some(map) = value.as_object() {
        return Vec::from_iter(map.iter().map(|(name, value)| pair(name, scalar(value))));
    }
    let entries = list(value).filter_map(scalar);
    entries
        .map(|entry| match entry.split_once('=') {
            Some((name, value)) => pair(name, Some(value.into())),
            None => pair(&entry, None),
        })
        .collect()
}

/// Returns a port in the short form.
fn port(value: &Value) -> Option<String> {
    scalar(value).or_else(|| {
        let published = scalar(&value["published"]).unwrap_or_default();
        let protocol = scalar(&value["protocol"]).unwrap_or_else(|| "tcp".into());
        Some(format!(
            "{published}:{}/{protocol}",
            scalar(&value["target"])?
        ))
    })
}

/// Returns a volume in the short form.
fn volume(value: &Value) -> Option<String> {
    scalar(value).or_else(|| {
        let mut mount = Mount::default();
        for (key, value) in value.as_object()? {
            mount.set(key, &scalar(value).unwrap_or_default());
        }
        let access = if mount.readonly { "ro" } else { "rw" };
        let source = mount.source.display();
        Some(format!("{source}:{}:{access}", mount.target.display()))
    })
}
