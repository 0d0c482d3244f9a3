//! Parses files that mix policy keys with keys of their own, such as a job file.

use serde::de::DeserializeOwned;

use super::Document;
use crate::error::ErrorKind;
use crate::syntax::{Node, Source, Value, spelling_hint};
use crate::{At, Error};

/// The keys of a [`Document`] that a file with keys of its own may have.
const POLICY_KEYS: [&str; 10] = [
    "image",
    "tools",
    "volumes",
    "setup",
    "docker",
    "resources",
    "files",
    "network",
    "secrets",
    "decoys",
];

impl Document {
    /// Parses a TOML file into a policy and a `T`. The top-level keys listed in `keys` go to the
    /// `T`, and those in `POLICY_KEYS` to the policy. Fails on any other key, `ceiling` included.
    pub fn parse_with<T: DeserializeOwned>(
        file_name: &str,
        text: &str,
        keys: &[&str],
    ) -> Result<(Self, T), Error> {
        let source = Source::new(file_name, text)?;
        let mut own = Vec::new();
        let mut policy = Vec::new();
        if let Value::Table(entries) = Node::parse_toml(&source)?.value {
            for (key, value) in entries {
                match key.as_str().unwrap_or_default() {
                    name if keys.contains(&name) => own.push((key, value)),
                    name if POLICY_KEYS.contains(&name) => policy.push((key, value)),
                    name => {
                        let hint = spelling_hint(name, &[keys, &POLICY_KEYS].concat());
                        let message = format!("unknown key `{name}`: {hint}");
                        return Err(source.error(ErrorKind::UnknownKey, key.span, message));
                    }
                }
            }
        }

        let table = |entries| Node {
            span: 0..0,
            value: Value::Table(entries),
        };
        let own = table(own).read(&source)?;
        Ok((Self::from_tree(&table(policy), source)?, own))
    }

    /// Creates an error that points at a value which [`parse_with`](Self::parse_with) returned.
    pub fn error_at<T>(&self, at: &At<T>, message: impl Into<String>) -> Error {
        self.invalid(at, message)
    }
}
