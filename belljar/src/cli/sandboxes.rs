//! The commands that list, start, stop and remove sandboxes.
//!
//! A *kept* sandbox is one that was named or started in the background, and stays until `belljar
//! rm`. *Held changes* are a guest's writes that wait for `belljar apply`.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use belljar::{Dirs, Name, Sandbox, Status, StoredSandbox, Summary, TempPath, printable};
use clap::Subcommand;
use jiff::tz::TimeZone;
use serde_json::{Value, json};
use tracing::debug;

use crate::console::Console;
use crate::errors::{self, FAILED};
use crate::{job, output, removal, run, workspace};

#[derive(Subcommand)]
pub enum Command {
    /// List the sandboxes
    Ls {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Show a sandbox's settings and status
    Inspect {
        /// The sandbox's name
        name: Name,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Stop running sandboxes
    Stop {
        /// The sandboxes' names
        #[arg(required = true)]
        names: Vec<Name>,
    },
    /// Run a kept sandbox's command again in the background, on the same disk
    Start {
        /// The sandbox's name
        name: Name,
    },
    /// Remove sandboxes, with their disks and logs
    Rm {
        /// Also remove a sandbox that is running or has held changes. The changes are lost
        #[arg(short, long)]
        force: bool,
        /// Also drop their journals, so that their runs can no longer be undone
        #[arg(long)]
        journal: bool,
        /// The sandboxes' names
        #[arg(required = true)]
        names: Vec<Name>,
    },
    /// Remove finished sandboxes, except named and detached ones, and leftover temporary files
    Prune {
        /// Also remove sandboxes that have held changes. The changes are lost
        #[arg(short, long)]
        force: bool,
        /// Also remove the working copies of jobs whose result is not whole. That work is lost
        #[arg(long)]
        jobs: bool,
        /// Also drop the journal of every sandbox that is not running. Its runs can no longer be undone
        #[arg(long)]
        journals: bool,
        /// Also delete the package managers' download caches: those of the project in DIR, or of all
        #[arg(long, value_name = "DIR", num_args = 0..=1)]
        downloads: Option<Vec<std::path::PathBuf>>,
    },
}

impl Command {
    /// Runs the subcommand, and returns the exit code. `stop`, `rm` and `prune` continue after a
    /// sandbox that fails, and then return [`FAILED`].
    pub async fn run(self, dirs: &Dirs) -> Result<u8> {
        let open = |name: &Name| StoredSandbox::open(dirs, name);
        match self {
            Self::Ls { json } => list(dirs, json),
            Self::Inspect { name, json } => inspect(&open(&name)?, json),
            Self::Stop { names } => {
                let stop = async |sandbox: StoredSandbox| {
                    sandbox.stop(libc::SIGTERM).await?;
                    workspace::summarize_stored(&sandbox);
                    Ok(())
                };
                Ok(for_each_sandbox(names.iter().map(open), stop).await)
            }
            Self::Start { name } => {
                let builder = Sandbox::resume(dirs, &name)?;
                run::start_detached(builder.reporter(Arc::new(Console::default()))).await
            }
            Self::Rm {
                force,
                journal,
                names,
            } => {
                let remove = async |sandbox| removal::remove(sandbox, force, journal).await;
                Ok(for_each_sandbox(names.iter().map(open), remove).await)
            }
            Self::Prune {
                force,
                jobs,
                journals,
                downloads,
            } => {
                TempPath::remove_stale(dirs);
                let code = prune(dirs, force).await;
                removal::prune_journals(dirs, journals)?;
                job::prune_copies(dirs, jobs).await?;
                if let Some(projects) = downloads {
                    removal::prune_downloads(dirs, &projects)?;
                }
                code
            }
        }
    }
}

/// Removes every sandbox that is neither kept nor running. One that has held changes is removed
/// only with `force`. Returns the exit code.
async fn prune(dirs: &Dirs, force: bool) -> Result<u8> {
    let prune_one = async |sandbox: StoredSandbox| {
        let name = sandbox.name().clone();
        match remove_if_finished(sandbox, force).await {
            Err(_) if was_removed(dirs, &name) => Ok(()),
            result => result,
        }
    };
    let sandboxes = StoredSandbox::list(dirs)?.into_iter().map(Ok);
    Ok(for_each_sandbox(sandboxes, prune_one).await)
}

/// Removes `sandbox`, unless it is kept or running.
async fn remove_if_finished(sandbox: StoredSandbox, force: bool) -> belljar::Result<()> {
    let summary = sandbox.summary()?;
    if summary.kept || summary.status == Status::Running {
        return Ok(());
    }
    removal::remove_sandbox(sandbox, force).await
}

/// Returns whether another command has removed the sandbox since it was listed.
fn was_removed(dirs: &Dirs, name: &Name) -> bool {
    let removed = matches!(
        StoredSandbox::open(dirs, name),
        Err(belljar::Error::NoSuchSandbox { .. })
    );
    if removed {
        debug!(%name, "skipping a sandbox that another command has removed");
    }
    removed
}

/// Runs `action` on every sandbox. After a failure, prints the error and continues. Returns the
/// exit code: 0, or [`FAILED`] if anything failed.
async fn for_each_sandbox(
    sandboxes: impl Iterator<Item = belljar::Result<StoredSandbox>>,
    action: impl AsyncFn(StoredSandbox) -> belljar::Result<()>,
) -> u8 {
    let mut code = 0;
    for sandbox in sandboxes {
        let result = match sandbox {
            Ok(sandbox) => action(sandbox).await,
            Err(error) => Err(error),
        };
        if let Err(error) = result {
            errors::print(error);
            code = FAILED;
        }
    }
    code
}

/// Prints the sandbox's status and what it has changed: as JSON, or as one line for each field that
/// has a value.
fn inspect(sandbox: &StoredSandbox, json: bool) -> Result<u8> {
    let mut fields: serde_json::Map<String, Value> =
        serde_json::from_value(serde_json::to_value(sandbox.summary()?)?)?;
    let changes = sandbox.changes().map_err(errors::print).ok();
    if json {
        fields.insert(
            "changes".into(),
            changes.as_ref().map(changes_to_json).into(),
        );
        output::json(&fields)?;
        return Ok(0);
    }
    for (key, value) in fields {
        let text = match value {
            Value::Null => continue,
            Value::String(text) => text,
            other => other.to_string(),
        };
        output::line(format!("{key:11}{}", printable(text)))?;
    }
    for text in changes
        .iter()
        .flat_map(|it| workspace::describe_changes(sandbox.name(), it))
    {
        output::line(format!(
            "{:11}{}",
            "changes",
            text.replace('\n', &format!("\n{:11}", ""))
        ))?;
    }
    Ok(0)
}

fn changes_to_json(changes: &belljar::workspace::Summary) -> Value {
    let paths = |paths: &[PathBuf]| {
        paths
            .iter()
            .map(|path| path.to_string_lossy())
            .collect::<Value>()
    };
    json!({
        "added": changes.added,
        "modified": changes.modified,
        "deleted": changes.deleted,
        "held": changes.pending.changes.len() + changes.pending.refs.len(),
        "lost": paths(&changes.lost),
        "damaged_repositories": paths(&changes.damaged_repositories),
        "would_run": paths(&changes.would_run),
    })
}

/// Lists the sandboxes, oldest first. One that cannot be read is reported and left out.
fn list(dirs: &Dirs, json: bool) -> Result<u8> {
    let mut summaries = Vec::new();
    for sandbox in StoredSandbox::list(dirs)? {
        match sandbox.summary() {
            Ok(summary) => summaries.push(summary),
            Err(_) if was_removed(dirs, sandbox.name()) => {}
            Err(error) => errors::print(error),
        }
    }
    summaries.sort_by_key(|summary| summary.created);
    if json {
        output::json(&summaries)?;
    } else {
        output::table(
            ["NAME", "STATUS", "CREATED", "WORKSPACE", "COMMAND"],
            summaries.into_iter().map(row),
        )?;
    }
    Ok(0)
}

/// Returns the cells of one line of `belljar ls`.
fn row(summary: Summary) -> [String; 5] {
    const MAX_COMMAND_CHARS: usize = 40;

    let status = match summary.exit_code {
        Some(code) => format!("{} ({code})", summary.status),
        None => summary.status.to_string(),
    };
    let created = summary.created.to_zoned(TimeZone::system());
    let command = summary.command.join(" ");
    [
        summary.name.to_string(),
        status,
        created.strftime("%F %R").to_string(),
        summary.workspace,
        command.chars().take(MAX_COMMAND_CHARS).collect(),
    ]
}
