//! `belljar diff`: prints a sandbox's held changes. These are the guest's writes to files and git
//! refs that reach the workspace only through `belljar apply`.

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use anyhow::Result;
use belljar::policy::paths::Kind;
use belljar::workspace::{
    Change, Error, Held, HeldRef, Journal, LandedChange, LandedChanges, LineKind, Patch, Pending,
    journals,
};
use belljar::{Dirs, Name, StoredSandbox, printable};
use clap::builder::styling::{AnsiColor, Style};
use clap::{Args, ColorChoice};

use super::changes::Changes;
use super::json;
use crate::output;

/// Returns the text that stands where a held change has the reason why it is held.
fn landed_remarks(change: &LandedChange) -> &'static str {
    if change.is_masked {
        "already in your files; masked, so its content is left out"
    } else {
        "already in your files"
    }
}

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
    print_changes(Some(held), &pending, None, format)
}

/// Like [`print`], and first prints the changes that have reached the host's files. The sandbox may
/// have been removed.
pub fn print_all(dirs: &Dirs, name: &Name, paths: &[PathBuf], format: &FormatFlags) -> Result<u8> {
    let journal = journals::find(dirs, name.as_str())?;
    let mut held = match StoredSandbox::open(dirs, name) {
        Err(belljar::Error::NoSuchSandbox { .. }) if journal.is_some() => None,
        sandbox => sandbox?.held()?,
    };
    let workspace = journal.as_ref().and_then(Journal::workspace);
    let paths = super::resolve_paths(workspace.or(held.as_ref().and_then(Held::workspace)), paths);
    let landed = journal
        .as_ref()
        .map(|journal| journal.landed(&paths))
        .transpose()?;

    // The journal has checked the paths, and not all of them need have held changes.
    let mut pending = Pending::default();
    if let Some(held) = &mut held {
        let mut held_paths = Vec::new();
        for path in &paths {
            match held.show(std::slice::from_ref(path)) {
                Err(Error::NothingHeld { .. }) if landed.is_some() => {}
                shown => held_paths.push(shown.map(|_| path.clone())?),
            }
        }
        if paths.is_empty() || !held_paths.is_empty() {
            pending = held.show(&held_paths)?;
        }
    }
    print_changes(held.as_ref(), &pending, landed.as_ref(), format)
}

fn print_changes(
    held: Option<&Held>,
    pending: &Pending,
    landed: Option<&LandedChanges<'_>>,
    format: &FormatFlags,
) -> Result<u8> {
    if pending.interrupted {
        output::message("an earlier apply was cut short. The next apply will finish it");
    }
    let changes = Changes {
        held,
        pending,
        landed,
    };
    if format.json {
        return json::print(&changes);
    }

    if pending.is_empty() && landed.is_none_or(|landed| landed.changes.is_empty()) {
        output::message(if landed.is_some() {
            "no file has changed"
        } else {
            "nothing is held"
        });
    } else if format.stat {
        print_stat(&changes)?;
    } else {
        print_patches(&changes, format.color)?;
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
fn print_patches(changes: &Changes<'_>, color: ColorChoice) -> Result<()> {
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
    for (change, patch) in changes.landed() {
        print_line(
            LineKind::Header,
            &format!("# {}: {}", printable(&change.path), landed_remarks(change)),
        )?;
        for line in patch.lines {
            print_line(line.kind, &line.text)?;
        }
    }
    for held_ref in &changes.pending.refs {
        print_line(
            LineKind::Header,
            &format!("# commits: {}", describe_ref(held_ref)),
        )?;
    }
    for held in changes.held() {
        let (change, patch) = held?;
        print_line(
            LineKind::Header,
            &format!("# {}: {}", display_path(change), remarks(change)),
        )?;
        for line in patch.lines {
            print_line(line.kind, &line.text)?;
        }
    }
    Ok(())
}

/// Prints a table with one row for each change, without the patches.
fn print_stat(changes: &Changes<'_>) -> Result<()> {
    let lines = |patch| match patch {
        Patch { binary: true, .. } => "binary".into(),
        patch => format!(
            "+{} -{}",
            patch.count(LineKind::Added),
            patch.count(LineKind::Removed)
        ),
    };
    let mut rows = Vec::new();
    for (change, patch) in changes.landed() {
        rows.push([
            change.action.to_string(),
            printable(&change.path),
            lines(patch),
            landed_remarks(change).into(),
        ]);
    }
    for held in changes.held() {
        let (change, patch) = held?;
        rows.push([
            change.action.to_string(),
            display_path(change),
            lines(patch),
            remarks(change),
        ]);
    }
    for held_ref in &changes.pending.refs {
        rows.push([
            "commits".into(),
            held_ref.name.clone(),
            String::new(),
            describe_ref(held_ref),
        ]);
    }
    output::table(["CHANGE", "PATH", "LINES", "WHY"], rows)
}
