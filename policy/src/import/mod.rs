//! Imports the policy files of other sandbox tools, and reports how each key was handled.
//!
//! An import never allows more than its source did. So a grant that belljar has no equivalent for
//! is dropped with a warning, and a restriction that it has no equivalent for is an error.
//!
//! `claude`, `srt`, `codex` and `mxc` each import one format. They all walk the file with `reader`,
//! and convert path rules with `access` and `host_path`.

mod access;
mod claude;
mod codex;
mod credentials;
mod host_path;
mod mxc;
mod reader;
mod report;
mod srt;

use std::fmt;
use std::path::{Path, PathBuf};

pub use host_path::exact_pattern;
pub use report::{Finding, Outcome};
use serde::Serialize;

use crate::error::ErrorKind;
use crate::syntax::{Node, Source};
use crate::{Document, Error};
use reader::{Field, Reader};

/// The tool that a policy file was written for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Format {
    /// belljar's own format.
    Belljar,
    /// Claude Code's `settings.json`.
    ClaudeCode,
    /// sandbox-runtime's `.srt-settings.json`.
    SandboxRuntime,
    /// Codex's `config.toml`.
    Codex,
    /// An MXC request or `SandboxPolicy`.
    Mxc,
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Belljar => "belljar",
            Self::ClaudeCode => "Claude Code",
            Self::SandboxRuntime => "sandbox-runtime",
            Self::Codex => "Codex",
            Self::Mxc => "MXC",
        })
    }
}

/// The host's directories. Other tools' rules use host paths, which the importer converts to paths
/// relative to the workspace.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    /// The workspace, as an absolute path without symlinks.
    pub workspace: &'a Path,
    /// The user's home directory, as an absolute path without symlinks.
    pub home: &'a Path,
    /// The directory that contains the file. Its last component is as the user wrote it, even if it
    /// is a symlink, so that a repository cannot disguise its `.claude` as another directory.
    pub directory: &'a Path,
    /// Resolves the symlinks in the part of an absolute path that exists.
    pub resolve_links: &'a dyn Fn(&Path) -> PathBuf,
}

/// A policy file of any format, converted to belljar's own [`Document`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Import {
    /// The detected format.
    pub format: Format,
    /// The converted rules, each with its line in the original file.
    pub document: Document,
    /// How each key was handled, in the file's order. Empty for belljar's own format.
    pub report: Vec<Finding>,
}

/// Parses a policy file, detects its format from the content, and converts it to a validated
/// [`Document`]. `file_name` is used in error messages. Fails if the file is invalid, is JSON of no
/// known format, or has a restriction that belljar cannot enforce.
pub fn read(file_name: &str, text: &str, context: Context<'_>) -> Result<Import, Error> {
    let source = Source::new(file_name, text)?;
    // No TOML file starts with `{` or with the `/` of a JSON comment.
    let is_json = source.text.trim_start().starts_with(['{', '/']);
    let root = if is_json {
        Node::parse_json(&source)
    } else {
        Node::parse_toml(&source)
    }?;
    let format = if is_json {
        detect_json_format(&root, &source)?
    } else {
        detect_toml_format(&root)
    };

    let import = match format {
        Format::Belljar => {
            let document = Document::from_tree(&root, source)?;
            return Ok(Import {
                format,
                document,
                report: Vec::new(),
            });
        }
        Format::ClaudeCode => claude::import,
        Format::SandboxRuntime => srt::import,
        Format::Codex => codex::import,
        Format::Mxc => mxc::import,
    };

    let mut reader = Reader::new(&source, context, format);
    import(&mut reader, &Field::root(&root))?;
    let (mut document, report) = reader.finish();
    document.source = Some(source.into());
    document.validate()?;
    Ok(Import {
        format,
        document,
        report,
    })
}

/// Returns whether the file has any of `keys`, which are dotted paths such as `network.egress`.
fn has_any_key(root: &Node, keys: &[&str]) -> bool {
    keys.iter()
        .any(|key| key.split('.').try_fold(root, Node::get).is_some())
}

/// Returns Codex's format if the file has one of Codex's keys and none of belljar's, and otherwise
/// belljar's format.
fn detect_toml_format(root: &Node) -> Format {
    const BELLJAR_KEYS: &[&str] = &[
        "image",
        "setup",
        "docker",
        "sign_commits",
        "resources",
        "files",
        "network",
        "secrets",
        "decoys",
        "ceiling",
    ];
    if has_any_key(root, codex::IDENTIFYING_KEYS) && !has_any_key(root, BELLJAR_KEYS) {
        Format::Codex
    } else {
        Format::Belljar
    }
}

/// Returns the first format whose identifying keys appear in the file. Fails if none matches.
fn detect_json_format(root: &Node, source: &Source) -> Result<Format, Error> {
    let formats = [
        (claude::IDENTIFYING_KEYS, Format::ClaudeCode),
        (srt::IDENTIFYING_KEYS, Format::SandboxRuntime),
        (mxc::IDENTIFYING_KEYS, Format::Mxc),
    ];
    let found = formats
        .into_iter()
        .find(|(keys, _)| has_any_key(root, keys));
    found.map(|(_, format)| format).ok_or_else(|| {
        source.error(ErrorKind::UnknownFormat,
            root.span.start..root.span.start,
            "this JSON is not a known policy format: expected Claude Code's `sandbox` or `permissions`, \
             sandbox-runtime's `network.allowedDomains`, or MXC's `process`. belljar's own format is TOML",
        )
    })
}

#[cfg(test)]
mod import_test;
