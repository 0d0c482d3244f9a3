//! Files that hold a policy beside keys of their own, as a job's file does.

use serde::de::DeserializeOwned;

use super::Document;
use crate::error::ErrorKind;
use crate::syntax::{Node, Source, Value, expected_one_of};
use crate::{At, Error};

/// The keys of a [`Document`] that such a file may have.
const POLICY_KEYS: [&str; 8] = [
    "image",
    "setup",
    "docker",
    "resources",
    "files",
    "network",
    "secrets",
    "decoys",
];

impl Document {
    /// Reads a file whose top-level `keys` make a `T`, and whose other keys make a policy.
    pub fn parse_with<T: DeserializeOwned>(
        file_name: &str,
        text: &str,
        keys: &[&str],
    ) -> Result<(Self, T), Error> {
        let source = Source::new(file_name, text)?;
        let (mut own, mut policy) = (Vec::new(), Vec::new());
        if let Value::Table(entries) = Node::parse_toml(&source)?.value {
            for (key, value) in entries {
                match key.as_str().unwrap_or_default() {
                    name if keys.contains(&name) => own.push((key, value)),
                    name if POLICY_KEYS.contains(&name) => policy.push((key, value)),
                    name => {
                        let hint = expected_one_of(name, &[keys, &POLICY_KEYS].concat());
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

    /// An error that points at a value which [`parse_with`](Self::parse_with) gave.
    pub fn mistake<T>(&self, at: &At<T>, message: impl Into<String>) -> Error {
        self.invalid(at, message)
    }
}
