//! One layer of a policy as it was written. A layer is one policy file, or all of the flags. Most
//! values are wrapped in [`At`], which records the value's position in the file.
//!
//! The doc comments on the types that derive `JsonSchema` are published in
//! `docs/policy.schema.json`, and editors show them. Regenerate that file when you change one.

#[cfg(test)]
mod document_test;
mod embedded;
mod validate;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema};
use serde::Deserialize;
use serde_json::Value;

use crate::error::ErrorKind;
use crate::paths::Disposition;
use crate::syntax::{Node, Source};
use crate::{
    At, EnvValue, Error, Forbidden, GuestFile, GuestPath, HostPattern, Layer, Mode, Mount, Origin,
    PathPattern, Port, PortMapping, Rule, SecretFlag, SecretKind, Size, Span,
};

/// A belljar policy: what one sandbox may see, change and reach.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
#[schemars(title = "belljar policy")]
#[non_exhaustive]
pub struct Document {
    /// The guest's image: `base`, a registry reference, `oci:DIR` or the path of a tar.
    pub image: Option<At<String>>,
    /// Toolchains for the guest, each with an optional version: `node`, `python@3.12`.
    pub tools: Vec<At<String>>,
    /// Shell commands that are run once, under this policy. The result is cached as a layer.
    pub setup: Vec<At<String>>,
    /// Whether the guest has a Docker engine of its own.
    pub docker: Option<At<bool>>,
    /// Whether the host signs the guest's commits and tags with your key.
    pub sign_commits: Option<At<bool>>,
    /// Host directories and files that the guest sees besides the workspace, as `SRC:DST[:ro]`.
    pub volumes: Vec<At<Mount>>,
    /// Variables for every process in the guest: text, or `{ variable = "NAME" }` for the host's value.
    pub env: BTreeMap<String, At<EnvValue>>,
    /// The guest's CPUs, memory, disk and timeout.
    pub resources: Resources,
    /// What happens to paths in the workspace, by gitignore patterns. The strictest match wins.
    pub files: Files,
    /// Outbound network rules. Deny rules override allow rules, and anything without a rule is refused.
    pub network: Network,
    /// Secrets, by the name of their variable. The guest sees only a placeholder.
    pub secrets: BTreeMap<String, At<Secret>>,
    /// Fake credentials that raise an alarm when they are sent anywhere.
    pub decoys: Decoys,
    /// Limits for every sandbox. Allowed only in the system policy.
    pub ceiling: Option<At<Ceiling>>,
    #[serde(skip)]
    pub(crate) source: Option<Arc<Source>>,
}

/// The `[resources]` table.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
#[non_exhaustive]
pub struct Resources {
    /// Virtual CPUs.
    pub cpus: Option<At<u32>>,
    /// Memory. Units are binary.
    pub memory: Option<At<Size>>,
    /// The writable disk. Units are binary.
    pub disk: Option<At<Size>>,
    /// How long the command may run.
    pub timeout: Option<At<Span>>,
}

/// The `[files]` table.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
#[non_exhaustive]
pub struct Files {
    /// Not visible, and cannot be created.
    pub hide: Vec<At<String>>,
    /// Visible; writes fail.
    pub readonly: Vec<At<String>>,
    /// Writes wait for `belljar apply`.
    pub hold: Vec<At<String>>,
    /// Writes are kept for the next run in this directory, and never reach the host.
    pub local: Vec<At<String>>,
    /// Writes reach the host at once, although belljar would by default hold them or keep them local.
    pub share: Vec<At<String>>,
    /// Visible, with a placeholder for each secret value.
    pub mask: Vec<At<String>>,
    /// Visible with the real values, although belljar would mask them.
    pub unmask: Vec<At<String>>,
    /// Whether every write waits for `belljar apply`.
    pub review: Option<At<bool>>,
}

/// The `[network]` table.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
#[non_exhaustive]
pub struct Network {
    /// What to do when no rule matches.
    pub mode: Option<At<Mode>>,
    /// Named sets of rules: `claude`, `codex`, `gemini`, `github`, `actions`, `gitlab`, `packages`, or your own.
    pub presets: Vec<At<String>>,
    /// What is allowed. A host without a port is allowed on 80 and 443.
    pub allow: Option<Vec<At<Rule>>>,
    /// What is refused, whatever allows it. A host without a port is refused on every port.
    pub deny: Vec<At<Rule>>,
    /// Hosts whose TLS is not inspected, for clients that pin certificates. They must be allowed too.
    pub tunnel: Vec<At<HostPattern>>,
    /// The guest's ports to publish on the host's loopback. If a host port is taken, a free one is used.
    pub publish: Vec<At<PortMapping>>,
    /// The ports of the host's loopback that the guest reaches on its own localhost.
    pub host_ports: Vec<At<Port>>,
}

/// A `[secrets.NAME]` table. The value is the host's variable `NAME`, unless a key says otherwise.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
#[non_exhaustive]
pub struct Secret {
    /// Read the value from this variable of the host.
    pub variable: Option<String>,
    /// Read the value from this file on the host.
    pub file: Option<PathBuf>,
    /// Read the value from the output of this program and its arguments, run on the host.
    pub command: Option<Vec<String>>,
    /// If the source is JSON, a pointer to the value in it, such as `/tokens/access`.
    pub field: Option<String>,
    /// Start without the secret when the host does not have it.
    pub optional: bool,
    /// The hosts that get the real value. This allows them, unless another rule narrows them.
    pub hosts: Vec<HostPattern>,
    /// Paths on those hosts that may carry a credential which is not this one.
    pub other_credentials: Vec<PathPattern>,
    /// How the value is used.
    pub kind: SecretKind,
    /// A file in the guest that holds the placeholder.
    pub guest_file: Option<GuestFile>,
}

/// The `[decoys]` table.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
#[non_exhaustive]
pub struct Decoys {
    /// The guest paths at which the fake credentials are written.
    pub files: Vec<At<GuestPath>>,
}

/// The `[ceiling]` table.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
#[non_exhaustive]
pub struct Ceiling {
    /// The features that no sandbox on this host may use.
    pub forbid: Vec<At<Forbidden>>,
    /// The upper limit on what any layer may allow. Unlike `network.allow`, it allows nothing by itself.
    pub allow: Option<At<Vec<At<Rule>>>>,
}

impl Files {
    /// Returns each list of patterns with its disposition: what happens to the paths that match.
    pub fn lists(&self) -> [(Disposition, &[At<String>]); 7] {
        [
            (Disposition::Hide, &self.hide),
            (Disposition::Readonly, &self.readonly),
            (Disposition::Hold, &self.hold),
            (Disposition::Local, &self.local),
            (Disposition::Share, &self.share),
            (Disposition::Mask, &self.mask),
            (Disposition::Unmask, &self.unmask),
        ]
    }

    /// Adds a gitignore pattern to the list for `disposition`.
    pub fn add(&mut self, disposition: Disposition, pattern: impl Into<At<String>>) {
        let list = match disposition {
            Disposition::Hide => &mut self.hide,
            Disposition::Readonly => &mut self.readonly,
            Disposition::Hold => &mut self.hold,
            Disposition::Local => &mut self.local,
            Disposition::Share => &mut self.share,
            Disposition::Mask => &mut self.mask,
            Disposition::Unmask => &mut self.unmask,
        };
        list.push(pattern.into());
    }
}

impl Document {
    /// Parses and validates a policy in belljar's own TOML format. `file_name` is used in error
    /// messages, and in the origin of each rule.
    pub fn parse(file_name: &str, text: &str) -> Result<Self, Error> {
        let source = Source::new(file_name, text)?;
        Self::from_tree(&Node::parse_toml(&source)?, source)
    }

    /// Deserializes and validates a document from its syntax tree.
    pub(crate) fn from_tree(root: &Node, source: Source) -> Result<Self, Error> {
        let mut document: Self = root.read(&source)?;
        document.source = Some(Arc::new(source));
        document.validate()?;
        Ok(document)
    }

    /// Returns the JSON Schema of a policy file, which editors use for completion and validation.
    pub fn json_schema() -> String {
        // Editors' TOML plug-ins support no draft later than 7.
        let generator = SchemaSettings::draft07()
            .with_transform(RecursiveTransform(remove_null))
            .into_generator();
        format!(
            "{:#}\n",
            generator.into_root_schema_for::<Self>().as_value()
        )
    }

    /// Adds an allow rule, as `--allow` does.
    pub fn allow(&mut self, rule: impl Into<At<Rule>>) {
        self.network.allow.get_or_insert_default().push(rule.into());
    }

    /// Adds a secret, as `--secret` does. Repeated flags for one name add to its hosts.
    pub fn bind_secret(&mut self, flag: SecretFlag) {
        let secret = self
            .secrets
            .entry(flag.name)
            .or_insert_with(|| Secret::default().into());
        secret.value.hosts.extend(flag.hosts);
    }

    /// Returns the layer, file and line of the value `at`, when this document is used as `layer`.
    pub(crate) fn origin<T>(&self, layer: Layer, at: &At<T>) -> Origin {
        let source = self.source.as_deref();
        Origin {
            layer,
            file: source.map(|source| source.name.clone()),
            line: source
                .zip(at.span.as_ref())
                .map(|(source, span)| source.line(span.start)),
        }
    }

    /// Creates an error that points at `at`, if that value was read from a file.
    pub(crate) fn error<T>(
        &self,
        kind: ErrorKind,
        at: &At<T>,
        message: impl Into<String>,
    ) -> Error {
        match (&self.source, &at.span) {
            (Some(source), Some(span)) => source.error(kind, span.clone(), message),
            _ => Error::new(kind, message),
        }
    }

    /// Creates an error that says that the value `at` is invalid.
    pub(crate) fn invalid<T>(&self, at: &At<T>, message: impl Into<String>) -> Error {
        self.error(ErrorKind::InvalidSetting, at, message)
    }
}

/// Removes `null` from one schema's default, types and alternatives. TOML has no null, so an editor
/// should not suggest it.
fn remove_null(schema: &mut Schema) {
    if schema.get("default").is_some_and(Value::is_null) {
        schema.remove("default");
    }
    if let Some(Value::Array(types)) = schema.get_mut("type") {
        types.retain(|name| name != "null");
    }
    if let Some(Value::Array(alternatives)) = schema.get_mut("anyOf") {
        alternatives.retain(|alternative| alternative["type"] != "null");
    }
}
