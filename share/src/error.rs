//! The crate's error type.

use std::io;
use std::path::{Path, PathBuf};

use belljar_policy::paths::PatternError;

use crate::Conflict;

/// The result of this crate's operations.
pub type Result<T> = std::result::Result<T, Error>;

/// A failure to share a directory, or to handle its held changes: the guest's writes that wait for
/// `belljar apply`.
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
    #[error("the file server received an invalid configuration")]
    Handoff(#[source] io::Error),
    #[error("the held changes in {dir:?} have format {found}, from a newer belljar. Upgrade it")]
    NewerFormat { dir: PathBuf, found: u32 },
    #[error("{path:?}, which the sandbox shared, has been moved or deleted")]
    DirectoryMissing { path: PathBuf },
    #[error("cannot fast-forward the branch, because {problem}")]
    NoFastForward { problem: String },
    #[error("the changes were applied, but the branch has not moved")]
    BranchNotMoved(#[source] Box<Self>),
    #[error("nothing is held at {path:?}")]
    NothingHeld { path: PathBuf },
    #[error("nothing was applied: {}", describe_conflicts(conflicts))]
    Conflicts { conflicts: Vec<(PathBuf, Conflict)> },
    #[error("{path:?} has changed since it was last shown")]
    ChangedSinceShown { path: PathBuf },
    #[error("nothing was applied, because {path:?} is held too, and was not shown")]
    NotShown { path: PathBuf },
    #[error("nothing was changed, because a program has the SQLite database {path:?} open")]
    DatabaseInUse { path: PathBuf },
    #[error(
        "nothing was applied, because the SQLite database {path:?} and {journal:?} would be of \
         different versions"
    )]
    DatabaseMismatch { path: PathBuf, journal: PathBuf },
    #[error("an earlier apply was cut short")]
    Interrupted,
    #[error("another command has locked the held changes in {dir:?}. Try again when it is done")]
    Busy { dir: PathBuf },
    #[error("{path:?} is not the root of a git repository, so it has no branches")]
    NoRepository { path: PathBuf },
    #[error("cannot create the ref {name:?}: {problem}")]
    BadRef { name: String, problem: String },
    #[error("cannot run git, which is needed to import the guest's commits. Install it")]
    NoGit(#[source] io::Error),
    #[error(
        "nothing was applied, because the guest's commits cannot be imported: `git {command}` said \
         {message:?}. To apply only files, name them"
    )]
    Git { command: String, message: String },
    #[error("the journal's file {path:?} is damaged")]
    JournalDamaged { path: PathBuf, source: io::Error },
    #[error("the journal in {dir:?} has format {found}, from a newer belljar. Upgrade it")]
    NewerJournal { dir: PathBuf, found: u32 },
    #[error("{}", describe_missing_checkpoint(name, *is_thinned))]
    NoSuchCheckpoint { name: String, is_thinned: bool },
    #[error(
        "{label:?} cannot be a label. Use up to 100 printable characters, other than a number or \
         `start`"
    )]
    BadLabel { label: String },
    #[error("no change is recorded at {path:?}")]
    NothingRecorded { path: PathBuf },
    #[error("cannot restore files in {path:?}, which is gone")]
    RecordedDirGone { path: PathBuf },
    #[error(
        "nothing was undone, because the host has since changed {}",
        describe_paths(paths)
    )]
    UndoConflicts { paths: Vec<PathBuf> },
    #[error("the undo stopped partway, and has lost nothing")]
    UndoInterrupted(#[source] Box<Error>),
}

impl Error {
    /// Returns a stable code that names the problem, for programs to match on.
    pub fn code(&self) -> &'static str {
        match self {
            Self::Io { source, .. } if source.kind() == io::ErrorKind::FileTooLarge => {
                "held_limit_exceeded"
            }
            Self::Io { .. } => "share_io_failed",
            Self::Pattern(error) => error.code(),
            Self::Unshareable { .. } => "path_not_shareable",
            Self::HidesTrackedFile { .. } => "hide_rule_matches_tracked_file",
            Self::Handoff(_) => "file_server_config_invalid",
            Self::NewerFormat { .. } => "held_format_too_new",
            Self::DirectoryMissing { .. } => "shared_directory_missing",
            Self::NoFastForward { .. } => "fast_forward_refused",
            Self::BranchNotMoved(_) => "branch_not_moved",
            Self::NothingHeld { .. } => "nothing_held",
            Self::Conflicts { .. } => "apply_conflict",
            Self::ChangedSinceShown { .. } => "changed_since_diff",
            Self::NotShown { .. } => "change_not_shown",
            Self::DatabaseInUse { .. } => "database_in_use",
            Self::DatabaseMismatch { .. } => "database_mismatch",
            Self::Interrupted => "apply_interrupted",
            Self::Busy { .. } => "held_changes_locked",
            Self::NoRepository { .. } => "workspace_not_a_repository",
            Self::BadRef { .. } => "git_ref_name_unusable",
            Self::NoGit(_) => "git_not_runnable",
            Self::Git { .. } => "commit_import_failed",
            Self::JournalDamaged { .. } => "journal_damaged",
            Self::NewerJournal { .. } => "journal_format_too_new",
            Self::NoSuchCheckpoint { .. } => "checkpoint_not_found",
            Self::BadLabel { .. } => "checkpoint_label_invalid",
            Self::NothingRecorded { .. } => "nothing_recorded",
            Self::RecordedDirGone { .. } => "recorded_directory_gone",
            Self::UndoConflicts { .. } => "undo_conflict",
            Self::UndoInterrupted(_) => "undo_interrupted",
        }
    }
}

/// The most paths that a message names.
const MAX_NAMED: usize = 10;

fn describe_missing_checkpoint(name: &str, is_thinned: bool) -> String {
    if is_thinned {
        format!("the automatic checkpoint {name:?} was dropped to save space")
    } else {
        format!("there is no checkpoint {name:?}")
    }
}

/// Names the first few paths, and counts the rest.
fn describe_paths(paths: &[PathBuf]) -> String {
    let named: Vec<_> = paths
        .iter()
        .take(MAX_NAMED)
        .map(|path| format!("{path:?}"))
        .collect();
    match paths.len() - named.len() {
        0 => named.join(", "),
        more => format!("{} and {more} more", named.join(", ")),
    }
}

/// Describes the first few conflicts, and counts the rest.
fn describe_conflicts(conflicts: &[(PathBuf, Conflict)]) -> String {
    let named = conflicts.iter().take(MAX_NAMED);
    let mut parts: Vec<_> = named
        .map(|(path, why)| format!("{path:?} conflicts, as {why}"))
        .collect();
    if conflicts.len() > MAX_NAMED {
        parts.push(format!("so do {} more", conflicts.len() - MAX_NAMED));
    }
    parts.join("; ")
}

/// Converts an I/O error to [`Error::Io`], whose message reads "cannot ACTION PATH".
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
