//! `belljar history`: lists runs and their checkpoints.

use std::time::SystemTime;

use anyhow::Result;
use belljar::workspace::{Checkpoint, CheckpointKind, Counts, Journal, Run, journals};
use belljar::{Dirs, printable};
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde_json::{Value, json};

use crate::errors;
use crate::output::{self, format_list};

/// The most of the user's versions that are listed, unless the output is JSON.
const MAX_LISTED_VERSIONS: usize = 50;

/// One run, with its journal and the name for that in a command.
struct Row<'a> {
    name: String,
    journal: &'a Journal,
    run: Run,
}

/// Prints the checkpoints of the sandbox `name`, or else the runs in the current directory.
pub fn print(dirs: &Dirs, name: Option<&str>, json: bool) -> Result<()> {
    let journals = match name {
        Some(name) => vec![super::open(dirs, name)?],
        None => {
            let dir = super::current_dir()?;
            let (mut all, unreadable) = journals::list(dirs)?;
            unreadable.into_iter().for_each(errors::print);
            all.retain(|journal| journals::is_about(journal, &dir));
            all
        }
    };
    let mut rows = Vec::new();
    for journal in &journals {
        let (runs, damaged) = journal.history()?;
        if !damaged.is_empty() {
            let logs = damaged.iter().map(printable).collect();
            output::message(&format_list(
                "these parts of the journal are damaged:",
                logs,
            ));
        }
        let name = journals::name_of(dirs, journal);
        rows.extend(runs.into_iter().map(|run| Row {
            name: name.clone(),
            journal,
            run,
        }));
    }
    rows.sort_by_key(|row| row.run.started);

    if json {
        output::json(&rows.iter().map(to_json).collect::<Vec<_>>())
    } else if name.is_some() {
        print_checkpoints(&rows)
    } else {
        print_runs(&rows)
    }
}

fn timestamp(time: SystemTime) -> Timestamp {
    time.try_into().unwrap_or_default()
}

fn local_time(time: SystemTime) -> String {
    timestamp(time)
        .to_zoned(TimeZone::system())
        .strftime("%F %T")
        .to_string()
}

fn count_cells(counts: Counts) -> [String; 4] {
    [counts.added, counts.modified, counts.deleted, counts.held].map(|count| count.to_string())
}

fn print_runs(rows: &[Row<'_>]) -> Result<()> {
    let cells = |Row { name, run, .. }: &Row<'_>| {
        let [added, modified, deleted, held] = count_cells(run.changes);
        let checkpoints = run.checkpoints.len().to_string();
        [
            name.clone(),
            local_time(run.started),
            added,
            modified,
            deleted,
            held,
            checkpoints,
        ]
    };
    output::table(
        [
            "NAME",
            "STARTED",
            "ADDED",
            "MODIFIED",
            "DELETED",
            "HELD",
            "CHECKPOINTS",
        ],
        rows.iter().map(cells),
    )
}

fn describe(checkpoint: &Checkpoint) -> &str {
    match checkpoint.kind {
        CheckpointKind::Start => "start",
        CheckpointKind::Manual => checkpoint.label.as_deref().unwrap_or("on request"),
        CheckpointKind::BeforeDeletion => "before deleting",
        CheckpointKind::BeforeUndo => "before undo",
        CheckpointKind::BeforeApply => "before apply",
        CheckpointKind::BeforeDiscard => "before discard",
        _ => "automatic",
    }
}

fn print_checkpoints(rows: &[Row<'_>]) -> Result<()> {
    let cells = |checkpoint: &Checkpoint| {
        let [added, modified, deleted, held] = count_cells(checkpoint.changes);
        let what = describe(checkpoint).into();
        [
            checkpoint.id.to_string(),
            local_time(checkpoint.time),
            what,
            added,
            modified,
            deleted,
            held,
        ]
    };
    output::table(
        [
            "CHECKPOINT",
            "TIME",
            "WHAT",
            "THEN ADDED",
            "MODIFIED",
            "DELETED",
            "HELD",
        ],
        rows.iter().flat_map(|row| &row.run.checkpoints).map(cells),
    )?;

    let versions: Vec<_> = rows.iter().flat_map(|row| &row.run.versions).collect();
    let (earlier, listed) = versions.split_at(versions.len().saturating_sub(MAX_LISTED_VERSIONS));
    if !listed.is_empty() {
        output::line("")?;
        let cells = listed
            .iter()
            .map(|it| [it.id.clone(), local_time(it.modified), printable(&it.path)]);
        output::table(["YOUR VERSION", "SAVED", "PATH"], cells)?;
    }
    if !earlier.is_empty() {
        output::message(&format!(
            "--json also lists the {} earlier ones",
            earlier.len()
        ));
    }
    Ok(())
}

fn to_json(Row { name, journal, run }: &Row<'_>) -> Value {
    let checkpoints = run.checkpoints.iter().map(|checkpoint| {
        json!({
            "id": checkpoint.id,
            "time": timestamp(checkpoint.time),
            "kind": checkpoint.kind,
            "label": checkpoint.label,
            "changes": checkpoint.changes,
        })
    });
    let versions = run.versions.iter().map(|version| {
        json!({
            "id": version.id,
            "path": version.path.to_string_lossy(),
            "modified": timestamp(version.modified),
        })
    });
    json!({
        "name": name,
        "workspace": journal.workspace().map(|path| path.to_string_lossy()),
        "started": timestamp(run.started),
        "changes": run.changes,
        "checkpoints": checkpoints.collect::<Vec<_>>(),
        "versions": versions.collect::<Vec<_>>(),
    })
}
