//! The crate's error type, and helpers that make untrusted text safe to put in an error.

use std::io;
use std::path::{Path, PathBuf};

use crate::packages;

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an image, a kernel or a disk could not be prepared. Text from an image or a registry is
/// escaped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's message documents it")]
pub enum Error {
    #[error("cannot {action} {}", path.display())]
    File {
        action: &'static str,
        path: PathBuf,
        source: io::Error,
    },

    #[error("cannot prepare the image {reference:?}")]
    Image {
        reference: String,
        source: Box<Error>,
    },

    #[error("cannot prepare the {which} kernel")]
    Kernel {
        which: &'static str,
        source: Box<Error>,
    },

    #[error(
        "{text:?} is not an image name ({reason}). \
         Use NAME[:TAG] in lower case, oci:DIR, or the path of a tar such as ./root.tar"
    )]
    BadReference { text: String, reason: String },

    #[error("no image {0:?} is stored")]
    NotStored(String),

    #[error("{what} is damaged: {reason}. Export or download the image again")]
    Damaged { what: String, reason: String },

    #[error(
        "{what} should have the digest {expected}, but has {actual}. \
         It is damaged or was tampered with: export or download the image again"
    )]
    DigestMismatch {
        what: String,
        expected: String,
        actual: String,
    },

    #[error("it exceeds the limit of {limit} {unit}. Use a smaller image")]
    OverLimit { limit: u64, unit: &'static str },

    #[error("{0}")]
    Unsupported(String),

    #[error("{0:?} cannot name a stored image. Use NAME[:TAG]")]
    InvalidTag(String),

    #[error("it is built for {offered}. Use an image for {needed}")]
    WrongPlatform { offered: String, needed: String },

    #[error("{problem}. Choose one as oci:PATH:NAME, from {names:?}")]
    ImageNotSelected { problem: String, names: Vec<String> },

    #[error("{0} bytes is not a valid disk size. It must be from 16M to 8T")]
    InvalidDiskSize(u64),

    #[error("{0}")]
    KernelUnavailable(String),

    #[error("{registry}: {problem}")]
    Registry { registry: String, problem: String },

    #[error("the transfer from {server} failed. Check the name, the network and HTTPS_PROXY")]
    Network { server: String, source: io::Error },

    #[error(
        "this host lacks {}. To install what is missing: {}",
        .0.join(", "),
        packages::install_command(.0)
    )]
    MissingPackages(Vec<&'static str>),

    #[error("{program} failed ({status}){}{output}", if output.is_empty() { "" } else { ":\n" })]
    Tool {
        program: String,
        status: std::process::ExitStatus,
        output: String,
    },

    #[error(
        "{} cannot be booted: {reason}",
        path.display()
    )]
    BadKernel { path: PathBuf, reason: String },
}

impl Error {
    /// Returns a stable code that names the problem. [`Image`](Self::Image) and
    /// [`Kernel`](Self::Kernel) only add context, so they return the code of their source.
    pub fn code(&self) -> &'static str {
        match self {
            Self::Image { source, .. } | Self::Kernel { source, .. } => source.code(),
            Self::File { .. } => "image_io_failed",
            Self::BadReference { .. } => "image_reference_invalid",
            Self::NotStored(_) => "image_not_found",
            Self::Damaged { .. } => "image_damaged",
            Self::DigestMismatch { .. } => "image_digest_mismatch",
            Self::OverLimit { .. } => "image_limit_exceeded",
            Self::Unsupported(_) => "image_unsupported",
            Self::InvalidTag(_) => "image_tag_invalid",
            Self::WrongPlatform { .. } => "image_wrong_platform",
            Self::ImageNotSelected { .. } => "image_not_selected",
            Self::InvalidDiskSize(_) => "disk_size_invalid",
            Self::KernelUnavailable(_) => "kernel_unavailable",
            Self::Registry { .. } => "registry_request_failed",
            Self::Network { .. } => "registry_unreachable",
            Self::MissingPackages(_) => "host_packages_missing",
            Self::Tool { .. } => "host_command_failed",
            Self::BadKernel { .. } => "kernel_file_invalid",
        }
    }

    /// Returns the Debian packages that the host lacks, if that is the cause of this error.
    pub fn missing_packages(&self) -> Option<&[&str]> {
        match self {
            Self::MissingPackages(packages) => Some(packages),
            Self::Image { source, .. } | Self::Kernel { source, .. } => source.missing_packages(),
            _ => None,
        }
    }

    /// Returns [`Error::Damaged`], with control characters in `reason` escaped.
    pub(crate) fn damaged(what: impl ToString, reason: impl ToString) -> Self {
        Self::Damaged {
            what: what.to_string(),
            reason: printable(&reason.to_string()),
        }
    }

    /// Converts the error from a failed read of `what`.
    ///
    /// This crate's readers wrap an `Error` in an `io::Error`, and that is unwrapped here. Any
    /// other error means that `what` is damaged.
    pub(crate) fn from_read(what: impl ToString, error: io::Error) -> Self {
        error
            .downcast()
            .unwrap_or_else(|error| Self::damaged(what, error))
    }
}

/// Escapes the characters in untrusted text that a terminal would interpret.
pub(crate) fn printable(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            '"' | '\'' | '\\' => escaped.push(c),
            _ => escaped.extend(c.escape_debug()),
        }
    }
    escaped
}

/// Removes the user info and the query from each URL in `text`, such as an HTTP client's error.
///
/// Apt sources and redirects can carry credentials there, and errors end up in logs.
pub(crate) fn redact_urls(text: &str) -> String {
    let words: Vec<String> = text.split(' ').map(redact_url).collect();
    words.join(" ")
}

/// Removes the user info and the query from `word`, if it is a URL. A word with `?key=value` counts
/// as a URL even without a scheme, because a redirect's target may be relative.
fn redact_url(word: &str) -> String {
    let word = match word.split_once('?') {
        Some((before, query)) if before.contains("://") || query.contains('=') => before,
        _ => word,
    };
    let Some((scheme, rest)) = word.split_once("://") else {
        return word.into();
    };
    let authority = rest.split('/').next().unwrap_or(rest);
    let host_start = authority.rfind('@').map_or(0, |at| at + 1);
    format!("{scheme}://{}", &rest[host_start..])
}

/// Adds the action and the path to an I/O error.
pub(crate) trait IoContext<T> {
    /// Converts an error to [`Error::File`], which reads "cannot `action` `path`".
    fn context(self, action: &'static str, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> IoContext<T> for Result<T, E> {
    fn context(self, action: &'static str, path: &Path) -> Result<T> {
        self.map_err(|source| Error::File {
            action,
            path: path.to_owned(),
            source: source.into(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_are_redacted() {
        for (text, expected) in [
            (
                "get https://me:p@ss@a.test/b@c failed",
                "get https://a.test/b@c failed",
            ),
            (
                "https only: http://a.test/blob?token",
                "https only: http://a.test/blob",
            ),
            ("bad uri: /blob?signature=x", "bad uri: /blob"),
            ("  did you mean me@a.test?", "  did you mean me@a.test?"),
        ] {
            assert_eq!(redact_urls(text), expected);
        }
    }

    #[test]
    fn context_keeps_the_source_code() {
        let error = Error::Image {
            reference: "app".into(),
            source: Error::NotStored("app".into()).into(),
        };
        assert_eq!(error.code(), "image_not_found");
    }
}
