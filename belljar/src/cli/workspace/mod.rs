//! The commands that show, land and drop held changes.

mod diff;
mod summary;

use std::path::PathBuf;

use anyhow::{Context, Result};
use belljar::workspace::{ApplyOptions, Held};
use belljar::{Dirs, Name, StoredSandbox, printable};
use clap::{Args, Subcommand};

pub use self::summary::report;
use crate::output::say;

#[derive(Args)]
pub struct Changes {
    /// The sandbox
    name: Name,
    /// Only what is at or beneath these paths
    paths: Vec<PathBuf>,
}

impl Changes {
    /// In the workspace, paths start where the user is. Elsewhere they start from its top.
    fn open(&self, dirs: &Dirs) -> Result<(Held, Vec<PathBuf>)> {
        let held = open(dirs, &self.name)?;
        let inside = |here: &PathBuf| held.workspace().is_some_and(|top| here.starts_with(top));
        let start = std::env::current_dir()
            .ok()
            .filter(inside)
            .unwrap_or_default();
        let paths = self.paths.iter().map(|path| start.join(path)).collect();
        Ok((held, paths))
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// Show the changes that a sandbox holds
    Diff {
        #[command(flatten)]
        changes: Changes,
        #[command(flatten)]
        style: diff::Style,
    },
    /// Land a sandbox's held changes in the workspace
    Apply {
        #[command(flatten)]
        changes: Changes,
        /// Make a new git branch of the work instead, and leave the checkout alone
        #[arg(long, value_name = "B")]
        branch: Option<String>,
        /// Replace files that the host has changed meanwhile
        #[arg(short, long, conflicts_with = "branch")]
        force: bool,
    },
    /// Drop a sandbox's held changes
    Discard(Changes),
}

impl Command {
    pub async fn run(self, dirs: &Dirs) -> Result<u8> {
        match self {
            Self::Diff { changes, style } => {
                let (mut held, paths) = changes.open(dirs)?;
                diff::print(&mut held, &paths, &style)?;
            }
            Self::Apply {
                changes,
                branch,
                force,
            } => {
                let (mut held, paths) = changes.open(dirs)?;
                let mut options = ApplyOptions::new(&changes.name);
                (options.paths, options.force, options.branch) = (paths, force, branch);
                apply(&mut held, &options)?;
            }
            Self::Discard(changes) => {
                let (mut held, paths) = changes.open(dirs)?;
                discard(&mut held, &paths)?;
            }
        }
        Ok(0)
    }
}

fn open(dirs: &Dirs, name: &Name) -> Result<Held> {
    let held = StoredSandbox::open(dirs, name)?.held()?;
    held.with_context(|| format!("{name} has not started, so it holds nothing"))
}

fn apply(held: &mut Held, options: &ApplyOptions) -> Result<()> {
    let applied = held.apply(options)?;
    if applied.resumed {
        say("finished an earlier apply that was cut short");
    }
    for name in &applied.refs {
        say(&format!("wrote {}", printable(name)));
    }
    if options.branch.is_some() {
        let name = &options.name;
        say(&format!(
            "the checkout is as it was. The files stay held until `belljar discard {name}`"
        ));
    } else {
        say(&format!("applied {}", count(applied.files, "change")));
    }
    Ok(())
}

fn discard(held: &mut Held, paths: &[PathBuf]) -> Result<()> {
    say(&format!(
        "discarded {}",
        (held.discard(paths)?).map_or("the changes".into(), |number| count(number, "change"))
    ));
    Ok(())
}

fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
