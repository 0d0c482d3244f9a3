//! `belljar diff`: prints a sandbox's held changes. These are the guest's writes to files and git
//! refs that reach the workspace only through `belljar apply`.

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use anyhow::Result;
use belljar::policy::paths::Kind;
use belljar::printable;
use belljar::workspace::{Change, Held, HeldRef, LineKind, Patch, Pending};
use clap::builder::styling::{AnsiColor, Style};
use clap::{Args, ColorChoice};

use super::json;
use crate::output;

#[derive(Args, Default)]
pub struct FormatFlags {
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

/// Prints the held changes at or under `paths`, or all of them if `paths` is empty, and returns the
/// exit code.
///
/// Also records the changes as shown, so that a later apply refuses any that have changed since.
pub fn print(held: &mut Held, paths: &[PathBuf], format: &FormatFlags) -> Result<u8> {
    let pending = held.show(paths)?;
    if pending.interrupted {
        output::message("an earlier apply was cut short. The next apply will finish it");
    }
    if format.json {
        return json::print(held, &pending);
    }

    if pending.is_empty() {
        output::message("nothing is held");
    } else if format.stat {
        print_stat(held, &pending)?;
    } else {
        print_patches(held, &pending, format.color)?;
    }
    Ok(0)
}

/// Returns the escaped path, with a trailing slash for a directory.
pub fn display_path(change: &Change) -> String {
    let slash = if change.kind == Kind::Directory {
        "/"
    } else {
        ""
    };
    format!("{}{slash}", printable(&change.path))
}

/// Returns why a change is held, whether git tracks the file, and any conflict.
pub fn remarks(change: &Change) -> String {
    let mut remarks = vec![change.reason.clone()];
    if change.tracked {
        remarks.push("git tracks it".into());
    }
    if let Some(conflict) = &change.conflict {
        remarks.push(format!("CONFLICT: {conflict}"));
    }
    printable(remarks.join("; "))
}

/// Returns `NAME is at COMMIT in REPOSITORY`, escaped for the terminal.
pub fn describe_ref(held_ref: &HeldRef) -> String {
    format!(
        "{} is at {:.12} in {}",
        printable(&held_ref.name),
        held_ref.id,
        printable(&held_ref.repository)
    )
}

/// Prints a header line for each held git ref, and a header and a patch for each changed file.
fn print_patches(held: &Held, pending: &Pending, color: ColorChoice) -> Result<()> {
    let colored = match color {
        ColorChoice::Auto => {
            io::stdout().is_terminal()
                && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
        }
        choice => choice == ColorChoice::Always,
    };
    let print_line = |kind, text: &str| {
        let style = match kind {
            LineKind::Header if colored => Style::new().bold(),
            LineKind::Hunk if colored => AnsiColor::Cyan.on_default(),
            LineKind::Removed if colored => AnsiColor::Red.on_default(),
            LineKind::Added if colored => AnsiColor::Green.on_default(),
            _ => Style::new(),
        };
        output::line(format_args!("{style}{text}{style:#}"))
    };
    for held_ref in &pending.refs {
        print_line(
            LineKind::Header,
            &format!("# commits: {}", describe_ref(held_ref)),
        )?;
    }
    for change in &pending.changes {
        print_line(
            LineKind::Header,
            &format!("# {}: {}", display_path(change), remarks(change)),
        )?;
        for line in held.patch(change)?.lines {
            print_line(line.kind, &line.text)?;
        }
    }
    Ok(())
}

/// Prints a table with one row for each change, without the patches.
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
            display_path(change),
            lines,
            remarks(change),
        ]);
    }
    for held_ref in &pending.refs {
        rows.push([
            "commits".into(),
            held_ref.name.clone(),
            String::new(),
            describe_ref(held_ref),
        ]);
    }
    output::table(["CHANGE", "PATH", "LINES", "WHY"], rows)
}
