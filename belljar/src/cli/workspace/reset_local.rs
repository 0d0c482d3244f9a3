//! `belljar reset-local`: deletes a directory's `local` files. These are the guest's writes that
//! later runs see, but that never reach the host's files, such as installed packages.

use std::path::{Path, PathBuf};

use anyhow::Result;
use belljar::workspace::{LocalFiles, Reset};
use belljar::{Dirs, printable};
use clap::Args;

use crate::output;

#[derive(Args)]
pub struct ResetLocal {
    /// The workspace or volume, which need not exist any more [default: the current workspace]
    dir: Option<PathBuf>,
    /// Delete the local files of every directory
    #[arg(long, conflicts_with = "dir")]
    all: bool,
}

impl ResetLocal {
    /// Deletes the selected files, and prints a line for each directory that had some.
    pub fn run(self, dirs: &Dirs) -> Result<()> {
        let mut selected = Vec::new();
        if self.all {
            for files in LocalFiles::list(&dirs.local_root()?)? {
                let project = files.project().unwrap_or_else(|| files.path().into());
                selected.push((files, project));
            }
        } else {
            let here = || belljar::config::find_workspace(dirs, Path::new("."));
            selected.push(dirs.local_files_of(&self.dir.clone().unwrap_or_else(here))?);
        }

        let mut found_any = false;
        for (files, project) in &selected {
            let project = printable(project);
            output::message(&match files.reset()? {
                Reset::Nothing => continue,
                Reset::Deleted => format!("deleted the local files of {project}"),
                Reset::InUse => format!(
                    "new runs in {project} start without the local files, but a running sandbox \
                     still has them. Run this again when it has stopped, to free their space"
                ),
            });
            found_any = true;
        }
        if !found_any {
            output::message(&match &selected[..] {
                [(_, project)] if !self.all => format!("{} has no local files", printable(project)),
                _ => "there are no local files".into(),
            });
        }
        Ok(())
    }
}
