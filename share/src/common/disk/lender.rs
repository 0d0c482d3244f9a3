//! Lets the file server act as root does, in directories and files whose modes shut their owner out.
//!
//! The guest's kernel checks every mode, and exempts root. The server has only an owner's rights.
//! But an owner may change a mode, so a [`RootDir`](super::RootDir) that is refused borrows the
//! missing permissions for one system call. Nothing above it, the journal included, sees them.

use std::fmt::Debug;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::io::Errno;
use tracing::trace;

use super::is_errno;

/// Adds an owner's permissions to the entries of one tree, and removes them again.
pub(crate) trait Lender: Debug + Send + Sync {
    /// Gives the owner full access to `path`, and lets it search the directories above. Fails if
    /// that changes nothing. A file with several links gets a loan only if `is_for_journal` is true.
    fn lend(&self, path: &Path, is_for_journal: bool) -> io::Result<()>;

    /// Takes back the latest loan.
    fn take_back(&self);
}

/// The lender of a directory, and that directory's place in the lender's tree.
#[derive(Clone, Debug)]
pub(super) struct Borrower {
    pub(super) lender: Arc<dyn Lender>,
    pub(super) top: PathBuf,
    pub(super) is_for_journal: bool,
}

impl Borrower {
    /// Returns the borrower for the subdirectory at `path`.
    pub(super) fn beneath(&self, path: &Path) -> Self {
        Self {
            lender: Arc::clone(&self.lender),
            top: self.top.iter().chain(path).collect(),
            is_for_journal: self.is_for_journal,
        }
    }

    /// Runs `call`. If that is refused, runs it again with full access to `path`.
    pub(super) fn with_access<T>(
        &self,
        path: &Path,
        mut call: impl FnMut() -> io::Result<T>,
    ) -> io::Result<T> {
        let refused = match call() {
            Err(error) if is_errno(&error, Errno::ACCESS) => error,
            other => return other,
        };
        if let Err(error) = self
            .lender
            .lend(&self.beneath(path).top, self.is_for_journal)
        {
            trace!(%error, ?path, "cannot borrow a permission");
            return Err(refused);
        }
        let result = call();
        self.lender.take_back();
        result
    }
}
