//! What can go wrong, with the next step for each.

use std::io;
use std::path::{Path, PathBuf};

use belljar_policy::paths::PatternError;

use crate::Conflict;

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
    #[error("nothing is held at {path:?}. `belljar diff --stat` lists what is")]
    NothingHeld { path: PathBuf },
    #[error(
        "nothing was applied: {}. Keep the host's side with `belljar discard NAME PATH`, or the \
         guest's with `belljar apply --force NAME PATH`",
        list(conflicts)
    )]
    Conflicts { conflicts: Vec<(PathBuf, Conflict)> },
    #[error("the guest has changed {path:?} since `belljar diff` showed it. Run that again first")]
    ChangedSinceShown { path: PathBuf },
    #[error("an earlier `belljar apply` was cut short. Run it again to finish it")]
    Interrupted,
    #[error("another command keeps the held changes in {dir:?} locked. Try again when it is done")]
    Busy { dir: PathBuf },
    #[error(
        "{path:?} is not the top of a git repository, so it has no branches. Leave out --branch"
    )]
    NoRepository { path: PathBuf },
    #[error("cannot make the ref {name:?}: {problem}")]
    BadRef { name: String, problem: String },
    #[error("cannot run git, which brings the guest's commits over. Install it")]
    NoGit(#[source] io::Error),
    #[error(
        "nothing was applied, as the guest's commits cannot come over: `git {command}` said \
         {message:?}. To apply only files, name them"
    )]
    Git { command: String, message: String },
}

fn list(conflicts: &[(PathBuf, Conflict)]) -> String {
    const NAMED: usize = 10;
    let named = conflicts.iter().take(NAMED);
    let mut parts: Vec<_> = named
        .map(|(path, why)| format!("{path:?} conflicts, as {why}"))
        .collect();
    if conflicts.len() > NAMED {
        parts.push(format!("so do {} more", conflicts.len() - NAMED));
    }
    parts.join("; ")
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
