//! The crate's one error type.

use std::io;
use std::path::{Path, PathBuf};

use crate::packages;

/// A result whose error is this crate's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an image, a kernel or a disk could not be had. Text from an image or a registry is escaped.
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

    #[error("no image {0:?} is stored. To see those that are: belljar image ls")]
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
        "{} cannot be booted: {reason}. Use --kernel stock, or a kernel built with CONFIG_PVH=y",
        path.display()
    )]
    BadKernel { path: PathBuf, reason: String },
}

impl Error {
    /// The Debian packages that the failed step needs on the host, if their absence is the cause.
    pub fn missing_packages(&self) -> Option<&[&str]> {
        match self {
            Self::MissingPackages(packages) => Some(packages),
            Self::Image { source, .. } | Self::Kernel { source, .. } => source.missing_packages(),
            _ => None,
        }
    }

    pub(crate) fn damaged(what: impl ToString, reason: impl ToString) -> Self {
        Self::Damaged {
            what: what.to_string(),
            reason: printable(&reason.to_string()),
        }
    }

    /// For a failed read of `what`. Readers of ours pass an `Error` up inside the `io::Error`.
    pub(crate) fn reading(what: impl ToString, error: io::Error) -> Self {
        error
            .downcast()
            .unwrap_or_else(|error| Self::damaged(what, error))
    }
}

/// Someone else's text, with whatever a terminal would act on spelled out.
pub(crate) fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            '"' | '\'' | '\\' => shown.push(c),
            _ => shown.extend(c.escape_debug()),
        }
    }
    shown
}

/// Adds the action and the path to an I/O error.
pub(crate) trait At<T> {
    fn at(self, action: &'static str, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> At<T> for Result<T, E> {
    fn at(self, action: &'static str, path: &Path) -> Result<T> {
        self.map_err(|source| Error::File {
            action,
            path: path.to_owned(),
            source: source.into(),
        })
    }
}
