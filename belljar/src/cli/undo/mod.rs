//! The commands that act on a sandbox's journal: `undo`, `history` and `checkpoint`.

mod history;
mod report;

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use belljar::workspace::{Journal, UndoOptions, journals};
use belljar::{Dirs, Name, StoredSandbox, download_cache, printable};
use clap::{Args, Subcommand};
use tracing::debug;

use crate::command_error::CommandError;
use crate::console::CountBar;
use crate::errors::FAILED;
use crate::{output, workspace};

#[derive(Subcommand)]
pub enum Command {
    /// Take back what a run did to your files
    Undo(Undo),
    /// List the runs in this directory, or one sandbox's checkpoints
    History {
        /// The sandbox's name [default: every run in this directory]
        name: Option<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Mark a moment that `belljar undo --to` can return to
    Checkpoint {
        /// The sandbox's name
        name: String,
        /// A name for the checkpoint
        label: Option<String>,
    },
}

#[derive(Args)]
pub struct Undo {
    /// The sandbox's name [default: the latest run in this directory that changed something]
    name: Option<String>,
    /// Restore only these paths and what is under them [default: everything]
    paths: Vec<PathBuf>,
    /// Return to this checkpoint: a number or a label from `belljar history NAME` [default: the run's start]
    #[arg(long, value_name = "CHECKPOINT")]
    to: Option<String>,
    /// List what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Also overwrite files that you have changed since. That can be undone too
    #[arg(short, long)]
    force: bool,
    /// Leave the files that you have changed since, and restore the rest
    #[arg(long, conflicts_with = "force")]
    keep_mine: bool,
}

impl Command {
    /// Runs the subcommand, and returns the exit code.
    pub async fn run(self, dirs: &Dirs) -> Result<u8> {
        match self {
            Self::Undo(undo) => undo.run(dirs).await,
            Self::History { name, json } => history::print(dirs, name.as_deref(), json).map(|()| 0),
            Self::Checkpoint { name, label } => {
                let number = open(dirs, &name)?.checkpoint(label.as_deref())?;
                output::message(&format!(
                    "made checkpoint {number}. To return to it: belljar undo {name} --to {number}"
                ));
                Ok(0)
            }
        }
    }
}

impl Undo {
    /// Returns [`FAILED`] if the journal could not give everything back.
    async fn run(self, dirs: &Dirs) -> Result<u8> {
        let mut journal = match &self.name {
            Some(name) => open(dirs, name)?,
            None => open_latest(dirs)?,
        };
        let mut options = UndoOptions::default();
        options.paths = workspace::resolve_paths(journal.workspace(), &self.paths);
        options.to = self.to;
        options.dry_run = self.dry_run;
        options.force = self.force;
        options.keep_mine = self.keep_mine;

        let mut bar = CountBar::new("restoring");
        let undone = journal.undo(&options, &mut |done, total| bar.set(done, total));
        drop(bar);
        if !options.dry_run && journal.is_running().unwrap_or(false) {
            refresh_guest(dirs, &journal).await;
        }
        let undone = undone?;
        report::print(&journals::name_of(dirs, &journal), &options, &undone)?;
        if !options.dry_run && options.paths.is_empty() {
            drop_download_caches(dirs, &journal)?;
        }
        Ok(if undone.is_complete() { 0 } else { FAILED })
    }
}

/// Deletes the project's download caches. They have no journal, and a later build would run what
/// the guest left in them.
fn drop_download_caches(dirs: &Dirs, journal: &Journal) -> Result<()> {
    let Some(workspace) = journal.workspace() else {
        return Ok(());
    };
    let removed = download_cache::remove(dirs, &[workspace.into()])?;
    if removed.projects > 0 {
        output::message("deleted the project's download caches, which the run could write");
    }
    if !removed.in_use.is_empty() {
        output::message(
            "the project's download caches stay while a sandbox runs. To delete them afterwards: \
             belljar prune --downloads .",
        );
    }
    Ok(())
}

/// Makes a running guest see the restored files at once, rather than when its cache expires.
async fn refresh_guest(dirs: &Dirs, journal: &Journal) {
    let refresh = async {
        StoredSandbox::open(dirs, &journal.sandbox().parse()?)?
            .refresh_shares()
            .await
    };
    if let Err(error) = refresh.await {
        debug!(%error, "cannot tell the guest about the restored files");
    }
}

/// Opens the journal of the sandbox `name`, which may have been removed.
fn open(dirs: &Dirs, name: &str) -> Result<Journal> {
    if let Some(journal) = journals::find(dirs, name)? {
        return Ok(journal);
    }
    let sandbox = name
        .parse::<Name>()
        .and_then(|name| StoredSandbox::open(dirs, &name));
    let shown = printable(name);
    let message = match sandbox {
        Ok(_) => format!(
            "{shown} has no journal: it changed no file, it ran with --no-undo, or its journal was \
             dropped. `belljar history` lists the runs here that have one"
        ),
        Err(_) if std::fs::symlink_metadata(name).is_ok() => format!(
            "there is no sandbox {shown}. To restore that path, name its run first: belljar undo \
             NAME {shown}. `belljar history` lists the runs here"
        ),
        Err(error) => return Err(error.into()),
    };
    bail!(CommandError::new("journal_not_found", message))
}

/// Opens the journal of the latest run in the current directory that changed anything.
fn open_latest(dirs: &Dirs) -> Result<Journal> {
    let dir = current_dir()?;
    // An earlier run must not be undone in place of one whose journal cannot be read.
    if let Some(error) = journals::list(dirs)?.1.into_iter().next() {
        let message = "cannot tell which run was the latest, so name one from `belljar history`";
        return Err(anyhow::Error::new(error).context(message));
    }
    journals::latest_in(dirs, &dir)?.with_context(|| {
        let message = format!("no run in {} has changed anything. If it had another path then, run `belljar relocate NAME .` first", printable(&dir));
        CommandError::new("journal_not_found", message)
    })
}

/// Returns the current directory. If a guest has deleted that, returns the path that it had.
fn current_dir() -> Result<PathBuf> {
    let from_shell = || Some(belljar::real_path(std::env::var_os("PWD")?.as_ref()));
    std::env::current_dir()
        .ok()
        .or_else(from_shell)
        .with_context(|| {
            CommandError::new(
                "no_current_directory",
                "the current directory is gone. Name the sandbox",
            )
        })
}
