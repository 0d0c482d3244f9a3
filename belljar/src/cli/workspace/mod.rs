//! The commands for held changes: `diff`, `apply` and `discard`.
//!
//! A held change is a guest's write that belljar stores outside the workspace, until the user
//! applies or discards it.

mod changes;
mod diff;
mod json;
mod reset_local;
mod summary;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use belljar::workspace::{ApplyOptions, Held};
use belljar::{Dirs, Name, StoredSandbox, printable};
use clap::{Args, Subcommand};
use tracing::debug;

pub use self::summary::{describe_changes, summarize_and_prompt, summarize_stored};
use crate::command_error::CommandError;
use crate::output::{self, pluralize};

#[derive(Args)]
pub struct Selection {
    /// The sandbox's name
    name: Name,
    /// Select only the changes at or under these paths [default: all changes]
    paths: Vec<PathBuf>,
}

impl Selection {
    /// Opens the sandbox's held changes, and resolves the selected paths.
    fn open(&self, dirs: &Dirs) -> Result<(Held, Vec<PathBuf>)> {
        let held = open_held(dirs, &self.name)?;
        let paths = resolve_paths(held.workspace(), &self.paths);
        Ok((held, paths))
    }
}

/// Makes relative `paths` start at the current directory, if that is inside the workspace. Otherwise
/// they stay relative, and start at the workspace's root.
pub fn resolve_paths(workspace: Option<&Path>, paths: &[PathBuf]) -> Vec<PathBuf> {
    let base = match std::env::current_dir() {
        Ok(dir) if workspace.is_some_and(|root| dir.starts_with(root)) => dir,
        Ok(_) => PathBuf::new(),
        Err(error) => {
            debug!(%error, "no current directory; paths start at the workspace");
            PathBuf::new()
        }
    };
    paths.iter().map(|path| base.join(path)).collect()
}

#[derive(Subcommand)]
pub enum Command {
    /// Show a sandbox's held changes
    Diff {
        #[command(flatten)]
        selection: Selection,
        #[command(flatten)]
        format: diff::FormatFlags,
        /// Also show the changes that have already reached your files
        #[arg(long)]
        all: bool,
    },
    /// Apply a sandbox's held changes to the workspace
    Apply {
        #[command(flatten)]
        selection: Selection,
        /// Commit the changes to a new git branch instead, and leave the working tree unchanged
        #[arg(long, value_name = "BRANCH")]
        branch: Option<String>,
        /// Overwrite files that have also changed on the host
        #[arg(short, long, conflicts_with = "branch")]
        force: bool,
    },
    /// Discard a sandbox's held changes
    Discard(Selection),
    /// Delete a directory's local files, such as the packages that guests installed
    ResetLocal(reset_local::ResetLocal),
}

impl Command {
    /// Runs the subcommand, and returns the exit code.
    pub async fn run(self, dirs: &Dirs) -> Result<u8> {
        match self {
            Self::Diff {
                selection,
                format,
                all: true,
            } => {
                return diff::print_all(dirs, &selection.name, &selection.paths, &format);
            }
            Self::Diff {
                selection,
                format,
                all: false,
            } => {
                let (mut held, paths) = selection.open(dirs)?;
                return diff::print(&mut held, &paths, &format);
            }
            Self::Apply {
                selection,
                branch,
                force,
            } => {
                let (mut held, paths) = selection.open(dirs)?;
                let mut options = ApplyOptions::new(&selection.name);
                options.paths = paths;
                options.force = force;
                options.branch = branch;
                apply(&mut held, &options)?;
            }
            Self::Discard(selection) => {
                let (mut held, paths) = selection.open(dirs)?;
                discard(&mut held, &paths)?;
            }
            Self::ResetLocal(command) => command.run(dirs)?,
        }
        Ok(0)
    }
}

/// Opens a sandbox's held changes. Fails if the sandbox never started.
fn open_held(dirs: &Dirs, name: &Name) -> Result<Held> {
    let held = StoredSandbox::open(dirs, name)?.held()?;
    held.with_context(|| {
        let message = format!("{name} has not started, so it holds nothing");
        CommandError::new("sandbox_not_started", message)
    })
}

/// Applies the held changes, and prints what was done.
fn apply(held: &mut Held, options: &ApplyOptions) -> Result<()> {
    let applied = held.apply(options)?;
    if applied.resumed {
        output::message("finished an earlier apply that was cut short");
    }
    for name in &applied.refs {
        output::message(&format!("wrote {}", printable(name)));
    }
    if options.branch.is_some() {
        let name = &options.name;
        output::message(&format!(
            "the working tree is unchanged. The files stay held until `belljar discard {name}`"
        ));
    } else {
        output::message(&format!("applied {}", pluralize(applied.files, "change")));
    }
    Ok(())
}

/// Discards the held changes at or under `paths`, and prints how many there were.
fn discard(held: &mut Held, paths: &[PathBuf]) -> Result<()> {
    match held.discard(paths)? {
        Some(count) => output::message(&format!("discarded {}", pluralize(count, "change"))),
        None => output::message("discarded the changes"),
    }
    Ok(())
}
