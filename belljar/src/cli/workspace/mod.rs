//! The commands for held changes: `diff`, `apply` and `discard`.
//!
//! A held change is a guest's write that belljar stores outside the workspace, until the user
//! applies or discards it.

mod changes;
mod diff;
mod json;
mod notable;
mod progress;
mod reset_local;
mod summary;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use belljar::workspace::{ApplyOptions, Branch, BranchState, Held};
use belljar::{Dirs, Name, Sandbox, StoredSandbox, printable};
use clap::{Args, Subcommand};
use tracing::debug;

pub use self::summary::{describe_changes, summarize_and_prompt, summarize_stored};
use crate::command_error::CommandError;
use crate::output::{self, pluralize};

/// How many of the files that `discard` puts back at their old paths it names.
const MAX_NAMED_FILES: usize = 20;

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
    paths.iter().map(|it| resolve_path(workspace, it)).collect()
}

/// Like [`resolve_paths`], for one path.
pub fn resolve_path(workspace: Option<&Path>, path: &Path) -> PathBuf {
    let base = match std::env::current_dir() {
        Ok(dir) if workspace.is_some_and(|root| dir.starts_with(root)) => dir,
        Ok(_) => PathBuf::new(),
        Err(error) => {
            debug!(%error, "no current directory; paths start at the workspace");
            PathBuf::new()
        }
    };
    base.join(path)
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
        /// Also fast-forward the checked-out branch to the guest's commits, after --review
        #[arg(long, conflicts_with_all = ["branch", "paths"])]
        ff: bool,
    },
    /// Discard a sandbox's held changes
    Discard(Selection),
    /// Tell a stopped sandbox that its workspace has moved
    Relocate {
        /// The sandbox's name
        name: Name,
        /// The directory's new path
        dir: PathBuf,
        /// The old path, if a volume or a parent directory has moved [default: the workspace]
        #[arg(long, value_name = "OLD")]
        from: Option<PathBuf>,
    },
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
                ff,
            } => {
                let (mut held, paths) = selection.open(dirs)?;
                let mut options = ApplyOptions::new(&selection.name);
                options.paths = paths;
                options.force = force;
                options.branch = branch;
                options.fast_forward = ff;
                apply(&mut held, &options)?;
            }
            Self::Discard(selection) => {
                let (mut held, paths) = selection.open(dirs)?;
                discard(&mut held, &paths)?;
            }
            Self::Relocate { name, dir, from } => {
                Sandbox::relocate(dirs, &name, from.as_deref(), &dir)?;
                output::message(&format!("{name} now uses {}", printable(&dir)));
            }
            Self::ResetLocal(command) => command.run(dirs)?,
        }
        Ok(0)
    }
}

/// Opens a sandbox's held changes. Fails if the sandbox never started.
fn open_held(dirs: &Dirs, name: &Name) -> Result<Held> {
    let held = StoredSandbox::open(dirs, name)?.held()?;
    let mut held = held.with_context(|| {
        let message = format!("{name} has not started, so it holds nothing");
        CommandError::new("sandbox_not_started", message)
    })?;
    progress::show_progress(&mut held);
    Ok(held)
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
    match &applied.branch {
        Some(branch) => output::message(&describe_branch(branch, &options.name)),
        None if options.fast_forward => {
            output::message("the branch has all of the guest's commits")
        }
        None => {}
    }
    Ok(())
}

/// Says how the checkout's branch relates to the commits of the sandbox `name`, and what to do next.
fn describe_branch(branch: &Branch, name: &str) -> String {
    let target = &branch.target;
    let state = branch.state;
    let branch = printable(&branch.name);
    match state {
        BranchState::FastForwarded => format!("fast-forwarded {branch} to {target:.12}"),
        BranchState::Behind => format!(
            "the guest's commits are not on {branch} yet. To put them there: belljar apply --ff {name}"
        ),
        _ => format!(
            "{branch} and the guest's commits have diverged. Commit the files as they are, or keep \
             the guest's history with `git stash -u` and `git merge {target:.12}`"
        ),
    }
}

/// Discards the held changes at or under `paths`, and prints how many there were and which moved
/// files are back.
fn discard(held: &mut Held, paths: &[PathBuf]) -> Result<()> {
    let discarded = held.discard(paths)?;
    let (in_place, renamed): (Vec<_>, Vec<_>) = discarded
        .restored
        .iter()
        .partition(|file| file.path == file.from);
    for file in in_place.iter().take(MAX_NAMED_FILES) {
        output::message(&format!("gave back {}", printable(&file.path)));
    }
    if in_place.len() > MAX_NAMED_FILES {
        let more = pluralize(in_place.len() - MAX_NAMED_FILES, "more file");
        output::message(&format!("gave back {more}"));
    }
    for file in renamed {
        let [from, path] = [&file.from, &file.path].map(printable);
        output::message(&format!(
            "gave back {from} as {path}, because its name is taken"
        ));
    }
    match discarded.count {
        Some(count) => output::message(&format!("discarded {}", pluralize(count, "change"))),
        None => output::message("discarded the changes"),
    }
    Ok(())
}
