//! What is set up inside the guest.
//!
//! A placeholder is the fake value that the guest has in place of a secret.

use std::path::PathBuf;

use belljar_protocol::{Alias, GuestFile, Purpose};
use serde::{Deserialize, Serialize};

use super::signing::Signing;
use crate::text::{OsText, os_path};

/// The guest's user, environment, files and main command.
#[derive(Debug, Serialize, Deserialize)]
pub struct GuestSpec {
    /// Whether the guest runs the user's commands or a build step.
    pub purpose: Purpose,
    /// `USER[:GROUP]`. The default is the image's user, or else root.
    pub user: Option<String>,
    /// The absolute path in which processes start.
    #[serde(with = "os_path")]
    pub workdir: PathBuf,
    /// The path by which the user reached their directory, after its parents, if it has symlinks.
    pub aliases: Vec<Alias>,
    /// What the host does when the guest's git wants a signature.
    pub signing: Signing,
    /// What follows the image's `Entrypoint`. If it is empty, the image's `Cmd` does.
    pub command: Vec<OsText>,
    /// Variables that override the image's. Later entries win, and placeholders win over all.
    pub env: Vec<(OsText, OsText)>,
    /// Files for the user's home, each of which is written only if nothing is at its path.
    pub default_files: Vec<GuestFile>,
    /// Files to write in the guest.
    pub files: Vec<GuestFile>,
    /// Files to write after those, with values that are known only during the start.
    pub templates: Vec<FileTemplate>,
}

/// A guest file whose text may hold the [markers](LateValue::marker) of late values.
#[derive(Debug, Serialize, Deserialize)]
pub struct FileTemplate {
    /// Absolute, or `~/…` for a file of the guest's user.
    pub path: String,
    /// The file's text.
    pub text: String,
    /// The values whose markers are replaced.
    pub values: Vec<LateValue>,
}

/// A value that is not known until the supervisor starts the sandbox. No such value needs escaping
/// in JSON, TOML or Markdown.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LateValue {
    /// The sandbox's name.
    SandboxName,
    /// The placeholder of the secret with this name.
    Placeholder(String),
    /// The end of a secret's placeholder.
    PlaceholderSuffix {
        /// The secret's name.
        secret: String,
        /// How many characters to take.
        length: usize,
    },
}

impl LateValue {
    /// Returns the text that stands for this value in a [`FileTemplate`].
    pub fn marker(&self) -> String {
        match self {
            Self::SandboxName => "{{belljar name}}".into(),
            Self::Placeholder(secret) => format!("{{{{belljar placeholder {secret}}}}}"),
            Self::PlaceholderSuffix { secret, length } => {
                format!("{{{{belljar placeholder {secret} {length}}}}}")
            }
        }
    }
}

impl FileTemplate {
    /// Returns the file with its markers replaced. `placeholders` holds each secret's name and
    /// placeholder. The marker of a secret that is not among them is replaced with nothing.
    pub(crate) fn render(&self, sandbox: &str, placeholders: &[(String, String)]) -> GuestFile {
        let placeholder_of = |secret: &str| {
            let found = placeholders.iter().find(|(name, _)| name == secret);
            found.map_or("", |(_, placeholder)| placeholder.as_str())
        };
        let mut text = self.text.clone();
        for value in &self.values {
            let replacement = match value {
                LateValue::SandboxName => sandbox,
                LateValue::Placeholder(secret) => placeholder_of(secret),
                LateValue::PlaceholderSuffix { secret, length } => {
                    let placeholder = placeholder_of(secret);
                    let start = placeholder.len().saturating_sub(*length);
                    placeholder.get(start..).unwrap_or_default()
                }
            };
            text = text.replace(&value.marker(), replacement);
        }
        GuestFile {
            path: self.path.clone(),
            contents: text.into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn markers_are_replaced() {
        let values = vec![
            LateValue::SandboxName,
            LateValue::Placeholder("KEY".into()),
            LateValue::PlaceholderSuffix {
                secret: "KEY".into(),
                length: 3,
            },
        ];
        let markers: Vec<String> = values.iter().map(LateValue::marker).collect();
        let template = FileTemplate {
            path: "~/file".into(),
            text: markers.join(" ") + " {name}",
            values,
        };
        let file = template.render("box", &[("KEY".into(), "sk-abcdef".into())]);
        assert_eq!(file.contents, b"box sk-abcdef def {name}");
    }
}
