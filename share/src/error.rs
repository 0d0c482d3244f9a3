//! What can go wrong, with the next step for each.

use std::io;
use std::path::{Path, PathBuf};

use belljar_policy::paths::PatternError;

/// The result of this crate's operations.
pub type Result<T> = std::result::Result<T, Error>;

/// A failure to share a directory, or to handle its held changes.
///
/// Paths are quoted and escaped in the messages, since a guest may have chosen them.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message says what its variant means")]
pub enum Error {
    #[error("cannot {action} {path:?}")]
    Io {
        action: &'static str,
        path: PathBuf,
        source: io::Error,
    },
    #[error(transparent)]
    Pattern(#[from] PatternError),
    #[error("cannot share {path:?}: {problem}")]
    Unshareable { path: PathBuf, problem: String },
    #[error(
        "the pattern {pattern:?} hides {path:?}, which git tracks, so the guest would commit its \
         deletion. Untrack it with `git rm --cached`, or make it `readonly` instead"
    )]
    HidesTrackedFile { pattern: String, path: PathBuf },
    #[error("the file server was handed a configuration that it cannot use")]
    Handoff(#[source] io::Error),
    #[error("the held changes in {dir:?} have format {found}, from a newer belljar. Upgrade it")]
    NewerFormat { dir: PathBuf, found: u32 },
}

/// Says what was being done when an I/O error came.
pub(crate) trait Context<T> {
    fn context(self, action: &'static str, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for std::result::Result<T, E> {
    fn context(self, action: &'static str, path: &Path) -> Result<T> {
        self.map_err(|source| Error::Io {
            action,
            path: path.into(),
            source: source.into(),
        })
    }
}
