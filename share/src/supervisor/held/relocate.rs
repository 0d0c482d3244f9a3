//! Points held changes at a shared directory's new path.

use std::path::{Path, PathBuf};

use rustix::io::Errno;

use super::{Held, HeldDir, LOCK_TIMEOUT, lock};
use crate::Result;
use crate::common::disk::{RootDir, is_errno};
use crate::error::Context;
use crate::supervisor::journal::{JournalSpec, relocate_journals};

impl Held {
    /// Replaces the path of each directory that the changes in the `held_dir` of a stopped sandbox
    /// are for with what `new_path` returns for it. Returns the new paths that differ. Changes
    /// nothing unless each of those is a directory. The sandbox's journal gets the new paths too.
    #[doc(hidden)]
    pub fn relocate(
        dir: &Path,
        journal: &JournalSpec,
        new_path: impl Fn(&Path) -> PathBuf,
    ) -> Result<Vec<PathBuf>> {
        let held_dir = match HeldDir::open(dir) {
            Err(error) if is_errno(&error, Errno::NOENT) => return Ok(Vec::new()),
            other => other.context("open", dir)?,
        };
        let _lock = lock(&held_dir, LOCK_TIMEOUT)?;
        let mut views = held_dir.read_views()?;
        let mut moved = Vec::new();
        for view in &mut views {
            let path = new_path(&view.path);
            if path != view.path {
                RootDir::new(&path).context("open", &path)?;
                moved.push(path.clone());
            }
            view.path = path;
            view.git.workspace = new_path(&view.git.workspace);
            if let Some(outer) = &mut view.git.outer {
                outer.path = new_path(&outer.path);
            }
        }
        relocate_journals(&journal.journals_dir, dir, new_path)?;
        held_dir.write_views(views)?;
        Ok(moved)
    }
}
