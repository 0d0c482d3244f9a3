//! Describes where a secret is read from and which hosts may receive it. This crate never sees a
//! secret's value.
//!
//! The guest gets only a placeholder, which is a fake value. The proxy puts in the real value on
//! requests to the secret's hosts.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::names::is_variable_name;
use crate::syntax::{impl_keyword_enum, impl_string_serde};
use crate::{HostName, HostPattern, Hosts, Origin, PathPattern, RequestPath, ValueError};

/// A secret, which the guest sees only as a placeholder.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SecretSpec {
    /// Where the host reads the value.
    pub source: SecretSource,
    /// If the source is JSON, a pointer (RFC 6901) to the value in it.
    #[serde(default)]
    pub field: Option<String>,
    /// Whether the sandbox starts without the secret when the host does not have it.
    #[serde(default)]
    pub optional: bool,
    /// The hosts that get the real value. Never `*`.
    pub hosts: Vec<HostPattern>,
    /// Paths on those hosts where a request may carry a credential other than this secret.
    pub other_credentials: Vec<PathPattern>,
    /// How the value is used.
    pub kind: SecretKind,
    /// A file in the guest that holds the placeholder.
    pub guest_file: Option<GuestFile>,
    /// Where the secret was defined.
    pub origin: Origin,
}

impl SecretSpec {
    /// Returns the secret that `--secret NAME@HOST` defines. Fails for a name that is not a
    /// variable's, and for a host that stands for too many.
    pub fn for_host(name: &str, host: HostPattern) -> Result<Self, ValueError> {
        if !is_variable_name(name) {
            // The error does not quote the input, which may be the secret's value.
            return Err(ValueError::new(
                "...",
                "a key",
                "give its name, not its value",
            ));
        }
        if matches!(host.hosts, Hosts::Any | Hosts::Range(_)) {
            let reason = "with `*` or a range, it could be sent to anyone: name the host";
            return Err(ValueError::new(
                &host.to_string(),
                "a secret's host",
                reason,
            ));
        }
        Ok(Self {
            source: SecretSource::Variable(name.into()),
            field: None,
            optional: false,
            hosts: vec![host],
            other_credentials: Vec::new(),
            kind: SecretKind::Token,
            guest_file: None,
            origin: crate::Layer::Flags.into(),
        })
    }

    /// Returns whether the secret may be sent to `host` on `port`. A pattern without a port matches
    /// every port.
    pub fn is_for_host(&self, host: &HostName, port: u16) -> bool {
        self.hosts.iter().any(|pattern| pattern.matches(host, port))
    }

    /// Returns whether a request for `path` may carry a credential other than this secret.
    pub fn accepts_other_credentials(&self, path: &RequestPath) -> bool {
        self.other_credentials
            .iter()
            .any(|pattern| pattern.matches(path))
    }
}

/// Where the host reads a secret's value.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum SecretSource {
    /// The host's environment variable of this name.
    Variable(String),
    /// A file on the host.
    File(PathBuf),
    /// The output of a program on the host, given with its arguments. Never empty.
    Command(Vec<String>),
}

/// How a secret's value is used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum SecretKind {
    /// The value replaces its placeholder in authentication headers.
    #[default]
    Token,
    /// A Google service account or refresh token, which the host exchanges for access tokens.
    Google,
    /// AWS keys, which the host uses to re-sign requests.
    Aws,
}

impl_keyword_enum!(SecretKind, "a kind of secret", { Token => "token", Google => "google", Aws => "aws" });

/// A file in the guest that holds a secret's placeholder.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table with `path` and `template`")]
#[non_exhaustive]
pub struct GuestFile {
    /// The file's path in the guest.
    pub path: GuestPath,
    /// The file's content, in which `{}` stands for the placeholder.
    #[serde(default = "default_template")]
    pub template: String,
}

fn default_template() -> String {
    "{}".into()
}

/// A file's path in the guest: absolute, or starting with `~/`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct GuestPath(String);

impl GuestPath {
    /// Returns the path as it was written.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for GuestPath {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let invalid = |reason| Err(ValueError::new(text, "a file in the guest", reason));
        if !text.starts_with('/') && !text.starts_with("~/") {
            invalid("start it with `~/` or `/`")
        } else if text.ends_with('/')
            || text.contains(char::is_control)
            || text.split('/').any(|part| part == "..")
        {
            invalid("it must name a file, without `..` or control characters")
        } else {
            Ok(Self(text.to_owned()))
        }
    }
}

impl fmt::Display for GuestPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl_string_serde!(GuestPath, { "type": "string", "pattern": "^~?/", "examples": ["~/.netrc"] });

/// The value of `--secret`: `NAME@HOST[,HOST]`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SecretFlag {
    /// The variable, on the host and in the guest.
    pub name: String,
    /// The hosts that get the real value.
    pub hosts: Vec<HostPattern>,
}

impl FromStr for SecretFlag {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        match text.trim().split_once('@') {
            Some((name, hosts)) if is_variable_name(name) => Ok(Self {
                name: name.to_owned(),
                hosts: hosts.split(',').map(str::parse).collect::<Result<_, _>>()?,
            }),
            // The error does not quote the input, which may be the secret's value.
            _ => Err(ValueError::new(
                "...",
                "NAME@HOST[,HOST]",
                "give the name of a variable, not its value, then the hosts that may receive it",
            )),
        }
    }
}
