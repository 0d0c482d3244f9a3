//! The commands that list, start, stop and remove sandboxes.

use std::sync::Arc;

use anyhow::Result;
use belljar::{Dirs, Name, Sandbox, Status, StoredSandbox, Summary, printable};
use clap::Subcommand;
use jiff::tz::TimeZone;
use serde_json::Value;

use crate::console::Console;
use crate::errors;
use crate::errors::FAILED;
use crate::{output, run};

#[derive(Subcommand)]
pub enum Command {
    /// List the sandboxes
    Ls {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Show what a sandbox is, and how it stands
    Inspect {
        name: Name,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Stop running sandboxes
    Stop {
        #[arg(required = true)]
        names: Vec<Name>,
    },
    /// Run a kept sandbox's command again in the background, on the same disk
    Start { name: Name },
    /// Remove sandboxes, with their disks and logs
    Rm {
        /// Also one that runs, or that holds changes, which are then lost
        #[arg(short, long)]
        force: bool,
        #[arg(required = true)]
        names: Vec<Name>,
    },
    /// Remove what finished runs left. Named and detached sandboxes stay
    Prune {
        /// Also what holds changes, which are then lost
        #[arg(short, long)]
        force: bool,
    },
}

impl Command {
    pub async fn run(self, dirs: &Dirs) -> Result<u8> {
        let open = |name: &Name| StoredSandbox::open(dirs, name);
        match self {
            Self::Ls { json } => list(dirs, json),
            Self::Inspect { name, json } => inspect(&open(&name)?.summary()?, json).map(|()| 0),
            Self::Stop { names } => {
                each(names.iter().map(open), async |sandbox| {
                    sandbox.stop(libc::SIGTERM).await
                })
                .await
            }
            Self::Start { name } => {
                let builder = Sandbox::resume(&open(&name)?)?.dirs(dirs.clone());
                run::detach(builder.reporter(Arc::new(Console::default()))).await
            }
            Self::Rm { force, names } => {
                each(names.iter().map(open), async |sandbox| {
                    sandbox.remove(force).await
                })
                .await
            }
            Self::Prune { force } => {
                let all = StoredSandbox::list(dirs)?.into_iter().map(Ok);
                each(all, async |sandbox| {
                    let name = sandbox.name().clone();
                    let prune = async {
                        let Summary { kept, status, .. } = sandbox.summary()?;
                        match kept || status == Status::Running {
                            true => Ok(()),
                            false => sandbox.remove(force).await,
                        }
                    };
                    prune.await.or_else(|error| {
                        if has_gone(dirs, &name) {
                            Ok(())
                        } else {
                            Err(error)
                        }
                    })
                })
                .await
            }
        }
    }
}

/// Whether another command has removed it since it was listed.
fn has_gone(dirs: &Dirs, name: &Name) -> bool {
    matches!(
        StoredSandbox::open(dirs, name),
        Err(belljar::Error::NoSuchSandbox { .. })
    )
}

/// Acts on every sandbox, also after one has failed.
async fn each(
    sandboxes: impl Iterator<Item = belljar::Result<StoredSandbox>>,
    act: impl AsyncFn(StoredSandbox) -> belljar::Result<()>,
) -> Result<u8> {
    let mut code = 0;
    for sandbox in sandboxes {
        if let Err(error) = async { act(sandbox?).await }.await {
            errors::print(error);
            code = FAILED;
        }
    }
    Ok(code)
}

fn inspect(summary: &Summary, json: bool) -> Result<()> {
    if json {
        return output::json(summary);
    }
    let fields: serde_json::Map<String, Value> =
        serde_json::from_value(serde_json::to_value(summary)?)?;
    fields
        .iter()
        .filter(|(_, value)| !value.is_null())
        .try_for_each(|(key, value)| {
            output::line(format!(
                "{key:11}{}",
                printable(
                    value
                        .as_str()
                        .map_or_else(|| value.to_string(), String::from)
                )
            ))
        })
}

fn list(dirs: &Dirs, json: bool) -> Result<u8> {
    let mut summaries = Vec::new();
    for sandbox in StoredSandbox::list(dirs)? {
        match sandbox.summary() {
            Ok(summary) => summaries.push(summary),
            Err(_) if has_gone(dirs, sandbox.name()) => {}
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

fn row(summary: Summary) -> [String; 5] {
    const COMMAND_COLUMNS: usize = 40;
    let code = summary
        .exit_code
        .map(|code| format!(" ({code})"))
        .unwrap_or_default();
    [
        summary.name.to_string(),
        format!("{}{code}", summary.status),
        summary
            .created
            .to_zoned(TimeZone::system())
            .strftime("%F %R")
            .to_string(),
        summary.workspace,
        summary
            .command
            .join(" ")
            .chars()
            .take(COMMAND_COLUMNS)
            .collect(),
    ]
}
