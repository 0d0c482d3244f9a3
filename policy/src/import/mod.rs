//! Reads the policy files of other sandboxes, and says what became of each key.
//!
//! An import never allows more than its source did. So a grant that has no equal here is dropped
//! with a warning, and a restriction that has none is an error.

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

/// Whose policy file something is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Format {
    /// belljar's own.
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

/// Where things are on the host. Other tools name the host's paths, and belljar the workspace's.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    /// The workspace, as an absolute path without symlinks.
    pub workspace: &'a Path,
    /// The user's home directory, likewise.
    pub home: &'a Path,
    /// The directory that holds the file. Its last name is as the user wrote it, even if that is a
    /// symlink: a repository must not be able to make its `.claude` pass for something else.
    pub directory: &'a Path,
    /// Gives an absolute path with its symlinks resolved, as far as it exists.
    pub resolve_links: &'a dyn Fn(&Path) -> PathBuf,
}

/// A policy file of any format, as a layer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Import {
    /// What the file turned out to be.
    pub format: Format,
    /// Its rules. Each still knows its line in the file.
    pub document: Document,
    /// What became of each key, in the file's order. Empty for belljar's own format.
    pub report: Vec<Finding>,
}

/// Reads a policy file, recognising its format from the content. `file_name` is for messages.
pub fn read(file_name: &str, text: &str, context: Context<'_>) -> Result<Import, Error> {
    let source = Source::new(file_name, text)?;
    // No TOML file starts with either.
    let is_json = source.text.trim_start().starts_with(['{', '/']);
    let root = if is_json {
        Node::parse_json(&source)
    } else {
        Node::parse_toml(&source)
    }?;
    let format = if is_json {
        json_format(&root, &source)?
    } else {
        toml_format(&root)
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
    document.check()?;
    Ok(Import {
        format,
        document,
        report,
    })
}

/// Whether the file has any of these keys, each a path with dots.
fn has_any(root: &Node, keys: &[&str]) -> bool {
    keys.iter()
        .any(|key| key.split('.').try_fold(root, Node::get).is_some())
}

fn toml_format(root: &Node) -> Format {
    const OURS: &[&str] = &[
        "image",
        "setup",
        "resources",
        "files",
        "network",
        "secrets",
        "decoys",
        "ceiling",
    ];
    if has_any(root, codex::MARKS) && !has_any(root, OURS) {
        Format::Codex
    } else {
        Format::Belljar
    }
}

fn json_format(root: &Node, source: &Source) -> Result<Format, Error> {
    let formats = [
        (claude::MARKS, Format::ClaudeCode),
        (srt::MARKS, Format::SandboxRuntime),
        (mxc::MARKS, Format::Mxc),
    ];
    let found = formats.into_iter().find(|(marks, _)| has_any(root, marks));
    found.map(|(_, format)| format).ok_or_else(|| {
        source.error(ErrorKind::UnknownFormat,
            root.span.start..root.span.start,
            "this JSON is no policy that belljar reads: expected Claude Code's `sandbox` or `permissions`, \
             sandbox-runtime's `network.allowedDomains`, or MXC's `process`. belljar's own format is TOML",
        )
    })
}

#[cfg(test)]
mod import_test;
