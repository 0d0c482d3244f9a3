//! Keeps journals up to date when what they describe moves: held changes to a later run, or a shared
//! directory to another path.

use std::path::{Path, PathBuf};

use super::dir::JournalDir;
use super::links::Links;
use crate::{Error, Result};

/// Tells the journals of the held directory `from` that its changes are now in `to`, so that `undo`
/// still finds them. The caller must have locked `from`.
pub(crate) fn pass_on_held_changes(journals_dir: &Path, from: &Path, to: &Path) -> Result<()> {
    let mut links = Links::read(to)?;
    for name in Links::read(from)?.all() {
        let mut journal = match JournalDir::open(&journals_dir.join(name)) {
            Ok(Some(journal)) => journal,
            Ok(None) | Err(Error::JournalDamaged { .. }) => continue,
            Err(error) => return Err(error),
        };
        if let Some(_lock) = journal.lock()? {
            links.inherited.push(name.clone());
            links.write(to)?;
            journal.manifest.held_dir = to.into();
            journal.save_manifest()?;
        }
    }
    Ok(())
}

/// Replaces the path of each shared directory in the journals of `held_dir` with what `new_path`
/// returns for it.
pub(crate) fn relocate_journals(
    journals_dir: &Path,
    held_dir: &Path,
    new_path: impl Fn(&Path) -> PathBuf,
) -> Result<()> {
    for name in Links::read(held_dir)?.all() {
        let mut journal = match JournalDir::open(&journals_dir.join(name)) {
            Ok(Some(journal)) => journal,
            Ok(None) | Err(Error::JournalDamaged { .. }) => continue,
            Err(error) => return Err(error),
        };
        if let Some(_lock) = journal.lock()? {
            for tree in &mut journal.manifest.trees {
                if tree.dir == tree.shared {
                    tree.dir = new_path(&tree.dir);
                }
                tree.shared = new_path(&tree.shared);
            }
            journal.save_manifest()?;
        }
    }
    Ok(())
}
