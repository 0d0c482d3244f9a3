//! `belljar df`: what belljar stores, by project, and the command that frees each part.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::path::Path;

use anyhow::Result;
use belljar::usage::{self, FileSystem, Inventory, Kind, Part};
use belljar::{Dirs, add_jobs_to_inventory, printable};
use clap::Args;
use indicatif::HumanBytes;
use serde_json::{Value, json};

use crate::output;

/// A name that is a hash is cut to this length in the table.
const SHORT_HASH_CHARS: usize = 12;

#[derive(Args)]
pub struct Df {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Df {
    pub fn run(self, dirs: &Dirs) -> Result<u8> {
        let mut inventory = Inventory::of(dirs)?;
        add_jobs_to_inventory(&mut inventory, dirs)?;
        let mut parts = inventory.measure();
        sort(&mut parts);
        let total_bytes: u64 = parts.iter().map(|part| part.bytes).sum();
        let file_systems = usage::file_systems(dirs);

        if self.json {
            output::json(&json!({
                "bytes": total_bytes,
                "parts": Vec::from_iter(parts.iter().map(|part| part_json(part, &parts))),
                "file_systems": Vec::from_iter(file_systems.iter().map(file_system_json)),
            }))?;
            return Ok(0);
        }
        let rows = parts.iter().map(|part| row(part, &parts));
        output::table(["PROJECT", "WHAT", "SIZE", "TO FREE IT"], rows)?;
        output::line(format!("\n{} in all.", HumanBytes(total_bytes)))?;
        for file_system in file_systems {
            output::line(format!(
                "{} has {} free, and guests leave {} of that.",
                printable(file_system.mount_point),
                HumanBytes(file_system.space.free_bytes),
                HumanBytes(file_system.space.reserve_bytes),
            ))?;
        }
        Ok(0)
    }
}

/// Puts the largest project first, and the largest part of each. What has no project comes last.
fn sort(parts: &mut [Part]) {
    let mut totals = HashMap::new();
    for part in &*parts {
        *totals.entry(part.project.clone()).or_insert(0) += part.bytes;
    }
    parts.sort_by_cached_key(|part| {
        let project = part.project.clone();
        let total = Reverse(totals[&project]);
        (project.is_none(), total, project, Reverse(part.bytes))
    });
}

fn row(part: &Part, all: &[Part]) -> [String; 4] {
    let project = part.project.as_deref().unwrap_or(Path::new("-"));
    let at_least = if part.is_complete { "" } else { "over " };
    [
        project.to_string_lossy().into(),
        describe(part),
        format!("{at_least}{}", HumanBytes(part.bytes)),
        command_to_free(part, all).unwrap_or_default(),
    ]
}

fn describe(part: &Part) -> String {
    let name = part.name.as_deref().unwrap_or_default();
    let hash: String = name.chars().take(SHORT_HASH_CHARS).collect();
    match part.kind {
        Kind::Image => format!("image {name}"),
        Kind::BuildSteps => "build steps".into(),
        Kind::Cache => format!("cached {name}"),
        Kind::RunningSandbox => format!("running sandbox {name}"),
        Kind::Sandbox => format!("sandbox {name}"),
        Kind::FinishedRuns => format!("finished runs ({})", part.paths.len()),
        Kind::HeldChanges => format!("held changes of {name}"),
        Kind::Journals => format!("undo journals ({})", part.paths.len()),
        Kind::LocalFiles => format!("local files {hash}"),
        Kind::DownloadCaches => format!("download caches {hash}"),
        Kind::AgentHistory => format!("agents' history {hash}"),
        Kind::JobCopy => "a job's copy".into(),
        Kind::RunnerWorkspace => "a CI job's workspace".into(),
        Kind::RunnerCaches => "CI caches".into(),
        Kind::RunnerAuditLogs => "CI audit logs".into(),
        Kind::Other => "other".into(),
    }
}

/// Returns a shell command that frees `part`. There is none for what belljar needs or is using, or
/// for a path that is not UTF-8.
fn command_to_free(part: &Part, all: &[Part]) -> Option<String> {
    // A sandbox's name needs no quotes.
    let name = part.name.as_deref().unwrap_or_default();
    let path = part.paths.first()?;
    let is_running_there =
        |other: &Part| other.kind == Kind::RunningSandbox && other.project == part.project;
    Some(match part.kind {
        // The image's directory is named by its id, which removes all of its names.
        Kind::Image => {
            let id = path.file_name()?.to_str()?.get(..SHORT_HASH_CHARS)?;
            format!("belljar image rm {id}")
        }
        Kind::BuildSteps => "belljar image prune".into(),
        Kind::RunningSandbox => format!("belljar stop {name} && belljar rm {name}"),
        Kind::Sandbox => format!("belljar rm {name}"),
        Kind::FinishedRuns => "belljar prune".into(),
        Kind::HeldChanges => format!("belljar discard {name}"),
        Kind::Journals => "belljar prune --journals".into(),
        Kind::LocalFiles => match &part.project {
            Some(project) => format!("belljar reset-local {}", quote(project)?),
            // The directory itself records that a guest could write the project.
            None => format!("rm -rf {}/*", quote(path)?),
        },
        Kind::DownloadCaches => match &part.project {
            Some(project) => format!("belljar prune --downloads {}", quote(project)?),
            None => "belljar prune --downloads".into(),
        },
        Kind::JobCopy if all.iter().any(is_running_there) => return None,
        Kind::JobCopy => "belljar prune --jobs".into(),
        Kind::Cache | Kind::AgentHistory => format!("rm -rf {}", quote(path)?),
        // A runner that is running needs the directory.
        Kind::RunnerCaches | Kind::RunnerAuditLogs => {
            format!("find {} -type f -delete", quote(path)?)
        }
        Kind::RunnerWorkspace | Kind::Other => return None,
    })
}

fn quote(path: &Path) -> Option<String> {
    Some(shlex::try_quote(path.to_str()?).ok()?.into())
}

fn part_json(part: &Part, all: &[Part]) -> Value {
    json!({
        "kind": part.kind,
        "project": part.project.as_deref().map(Path::to_string_lossy),
        "name": part.name,
        "paths": Vec::from_iter(part.paths.iter().map(|path| path.to_string_lossy())),
        "bytes": part.bytes,
        "complete": part.is_complete,
        "command": command_to_free(part, all),
    })
}

fn file_system_json(file_system: &FileSystem) -> Value {
    json!({
        "path": file_system.mount_point.to_string_lossy(),
        "free_bytes": file_system.space.free_bytes,
        "reserve_bytes": file_system.space.reserve_bytes,
    })
}
