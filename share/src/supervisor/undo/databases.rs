//! Keeps `undo` from changing the files of an SQLite database under a program that is using it.

use belljar_policy::paths::database_of;

use super::plan::Step;
use crate::common::disk::TreePath;
use crate::common::sqlite::{is_in_use, open_database};
use crate::error::Context;
use crate::supervisor::journal::Reader;
use crate::{Error, Result};

/// Fails if one of the `changed` paths is a database that is in use, or a side file of one.
pub(super) fn check_no_database_in_use(
    reader: &Reader<'_>,
    changed: &[(&TreePath, &Step<'_>)],
) -> Result<()> {
    for (at, step) in changed {
        let existing = step.now.fingerprint.is_file().then_some(&*at.path);
        for path in existing.into_iter().chain(database_of(&at.path)) {
            if let Ok(root) = reader.root(at.tree)
                && let Some(file) = open_database(root, path)
            {
                let path = reader.describe(&TreePath::new(at.tree, path));
                if is_in_use(&file).context("test the locks on", &path)? {
                    return Err(Error::DatabaseInUse { path });
                }
            }
        }
    }
    Ok(())
}
