//! Prints what an `undo` did, or would do.

use std::collections::HashSet;

use anyhow::Result;
use belljar::printable;
use belljar::workspace::{Action, UndoOptions, Undone};

use crate::output::{self, format_list, pluralize};

/// `name` is how to name the journal in a command.
pub fn print(name: &str, options: &UndoOptions, undone: &Undone) -> Result<()> {
    if options.dry_run {
        for (action, path) in &undone.changes {
            let verb = match action {
                Action::Added => "restore",
                Action::Deleted => "remove",
                _ => "revert",
            };
            output::line(format!("{verb:7}  {}", printable(path)))?;
        }
    }
    print_problems(name, options, undone);

    let Some(to) = undone.to.filter(|_| !undone.is_empty()) else {
        if undone.is_complete() && undone.conflicts.is_empty() {
            output::message(&format!(
                "nothing to undo in {name}. `belljar history` lists earlier runs, and \
                 `belljar history {name}` its checkpoints"
            ));
        } else {
            output::message("no file was changed");
        }
        return Ok(());
    };
    let done = match &undone.version {
        Some(path) => format!("your version, in {}", printable(path)),
        None => format!("checkpoint {to} of {name}: {}", describe_counts(undone)),
    };
    output::message(&match undone.checkpoint {
        Some(own) => {
            format!("returned to {done}. To take that back: belljar undo {name} --to {own}")
        }
        None => format!("would return to {done}"),
    });
    Ok(())
}

fn describe_counts(undone: &Undone) -> String {
    let count = |wanted| {
        undone
            .changes
            .iter()
            .filter(|(action, _)| *action == wanted)
            .count()
    };
    let parts = [
        (count(Action::Added), "file", "restored"),
        (count(Action::Modified), "file", "reverted"),
        (count(Action::Deleted), "file", "removed"),
        (undone.git_files, "file", "of git's"),
        (undone.held_files, "held change", ""),
        (undone.local_files, "local file", ""),
    ];
    let parts = parts.into_iter().filter(|(count, ..)| *count > 0);
    let parts = parts.map(|(count, noun, rest)| format!("{} {rest}", pluralize(count, noun)));
    parts
        .map(|part| part.trim_end().to_owned())
        .collect::<Vec<_>>()
        .join(", ")
}

fn print_problems(name: &str, options: &UndoOptions, undone: &Undone) {
    let print = |heading: &str, lines: Vec<String>| {
        if !lines.is_empty() {
            output::message(&format_list(heading, lines));
        }
    };
    let heading = match options {
        UndoOptions { force: true, .. } => {
            "you had changed these since, and the journal keeps your versions:"
        }
        UndoOptions {
            keep_mine: true, ..
        } => "you have changed these since, so they stay:",
        _ => "you have changed these since, so the undo needs --force or --keep-mine:",
    };
    let unrestorable: HashSet<_> = undone.unrestorable.iter().map(|(path, _)| path).collect();
    let conflicts = undone
        .conflicts
        .iter()
        .filter(|path| !unrestorable.contains(path));
    print(heading, conflicts.map(printable).collect());
    print(
        "you have worked in these repositories since, so their branches and index stay as they are:",
        undone.kept_repositories.iter().map(printable).collect(),
    );
    print(
        &format!(
            "these get your own last version from during the run, which may have the guest's edits \
             in it. For the start's: belljar undo {name} --to {}",
            undone.to.unwrap_or(0)
        ),
        undone.with_host_versions.iter().map(printable).collect(),
    );
    print(
        "these parts of the journal are damaged, so some of the guest's changes may stay:",
        undone.damaged_logs.iter().map(printable).collect(),
    );
    let unrestorable = undone.unrestorable.iter();
    print(
        "these cannot be restored:",
        unrestorable
            .map(|(path, why)| format!("{} ({why})", printable(path)))
            .collect(),
    );
}
