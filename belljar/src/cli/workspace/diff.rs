//! `belljar diff`.

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use anyhow::Result;
use belljar::policy::paths::Kind;
use belljar::printable;
use belljar::workspace::{Change, Held, HeldRef, LineKind, Patch, Pending};
use clap::builder::styling::{self, AnsiColor};
use clap::{Args, ColorChoice};
use serde::ser::{Error as _, SerializeSeq};
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use crate::output::{self, say};

#[derive(Args, Default)]
pub struct Style {
    /// List the changes, without their content
    #[arg(long, conflicts_with = "json")]
    stat: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// When to colour the patch
    #[arg(long, value_name = "WHEN", default_value = "auto")]
    color: ColorChoice,
}

pub fn print(held: &mut Held, paths: &[PathBuf], style: &Style) -> Result<()> {
    let pending = held.show(paths)?;
    if pending.interrupted {
        say("an earlier apply was cut short. The next one finishes it");
    }
    if style.json {
        print_json(held, &pending)
    } else if pending.is_empty() {
        say("nothing is held");
        Ok(())
    } else if style.stat {
        print_stat(held, &pending)
    } else {
        print_patches(held, &pending, style.color)
    }
}

/// The path, marked if it is a directory.
pub fn name(change: &Change) -> String {
    let mark = if change.kind == Kind::Directory {
        "/"
    } else {
        ""
    };
    format!("{}{mark}", printable(&change.path))
}

/// Why a change is held, and what else the user should know of it.
pub fn remarks(change: &Change) -> String {
    let mut remarks = vec![change.reason.clone()];
    remarks.extend(change.tracked.then(|| "git tracks it".into()));
    remarks.extend(change.conflict.iter().map(|why| format!("CONFLICT: {why}")));
    printable(remarks.join("; "))
}

pub fn describe_ref(moved: &HeldRef) -> String {
    format!(
        "{} is at {:.12} in {}",
        printable(&moved.name),
        moved.id,
        printable(&moved.repository)
    )
}

fn print_patches(held: &Held, pending: &Pending, color: ColorChoice) -> Result<()> {
    let colored = match color {
        ColorChoice::Auto => {
            io::stdout().is_terminal()
                && std::env::var_os("NO_COLOR").is_none_or(|set| set.is_empty())
        }
        choice => choice == ColorChoice::Always,
    };
    let line = |kind, text: &str| {
        let style = match kind {
            LineKind::Header if colored => styling::Style::new().bold(),
            LineKind::Hunk if colored => AnsiColor::Cyan.on_default(),
            LineKind::Removed if colored => AnsiColor::Red.on_default(),
            LineKind::Added if colored => AnsiColor::Green.on_default(),
            _ => styling::Style::new(),
        };
        output::line(format_args!("{style}{text}{style:#}"))
    };
    for moved in &pending.refs {
        line(
            LineKind::Header,
            &format!("# commits: {}", describe_ref(moved)),
        )?;
    }
    for change in &pending.changes {
        line(
            LineKind::Header,
            &format!("# {}: {}", name(change), remarks(change)),
        )?;
        for each in held.patch(change)?.lines {
            line(each.kind, &each.text)?;
        }
    }
    Ok(())
}

fn print_stat(held: &Held, pending: &Pending) -> Result<()> {
    let mut rows = Vec::new();
    for change in &pending.changes {
        let lines = match held.patch(change)? {
            Patch { binary: true, .. } => "binary".into(),
            patch => format!(
                "+{} -{}",
                patch.count(LineKind::Added),
                patch.count(LineKind::Removed)
            ),
        };
        rows.push([
            change.action.to_string(),
            name(change),
            lines,
            remarks(change),
        ]);
    }
    let refs = pending.refs.iter();
    rows.extend(refs.map(|moved| {
        [
            "commits".into(),
            moved.name.clone(),
            String::new(),
            describe_ref(moved),
        ]
    }));
    output::table(["CHANGE", "PATH", "LINES", "WHY"], rows)
}

/// Makes each patch only as it is printed, since together they can be far larger than the files.
struct WithPatches<'a>(&'a Held, &'a [Change]);

impl Serialize for WithPatches<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut changes = serializer.serialize_seq(Some(self.1.len()))?;
        for change in self.1 {
            let failed = |error| S::Error::custom(belljar::Error::from(error).with_causes());
            let patch = self.0.patch(change).map_err(failed)?;
            changes.serialize_element(&json!({
                "path": change.path.to_string_lossy(),
                "action": change.action,
                "kind": change.kind,
                "reason": change.reason,
                "tracked": change.tracked,
                "conflict": change.conflict.as_ref().map(ToString::to_string),
                "binary": patch.binary,
                "insertions": patch.count(LineKind::Added),
                "deletions": patch.count(LineKind::Removed),
                "patch": patch.lines.iter().flat_map(|line| [&line.text, "\n"]).collect::<String>(),
            }))?;
        }
        changes.end()
    }
}

fn print_json(held: &Held, pending: &Pending) -> Result<()> {
    #[derive(Serialize)]
    struct Diff<'a> {
        changes: WithPatches<'a>,
        refs: Vec<Value>,
        interrupted: bool,
    }
    let refs = pending.refs.iter().map(|moved| {
        json!({"repository": moved.repository.to_string_lossy(), "name": moved.name, "id": moved.id})
    });
    output::json(&Diff {
        changes: WithPatches(held, &pending.changes),
        refs: refs.collect(),
        interrupted: pending.interrupted,
    })
}
