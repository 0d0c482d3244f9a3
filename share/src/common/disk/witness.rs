//! Lets the file server announce each name that it adds or removes through a
//! [`RootDir`](super::RootDir), so that the supervisor can tell those changes from the host's.

use std::fmt::Debug;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// What a change does to one name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum NameEffect {
    Added,
    Removed,
}

/// Hears of a change to a name just before it is attempted.
pub(crate) trait Witness: Debug + Send + Sync {
    fn before_change(&self, path: &Path, effect: NameEffect);
}

/// The witness of a directory, and that directory's path in its tree.
#[derive(Clone, Debug)]
pub(super) struct Witnessed {
    pub(super) witness: Arc<dyn Witness>,
    pub(super) top: PathBuf,
}

impl Witnessed {
    pub(super) fn subdir(&self, path: &Path) -> Self {
        Self {
            witness: Arc::clone(&self.witness),
            top: self.top.join(path),
        }
    }
}
