//! The workspace part of the summary at the end of a run, and the prompt for held changes.
//!
//! A held change is a guest's write that reaches the workspace only if the user applies it.

use std::path::PathBuf;

use anyhow::Result;
use belljar::workspace::{ApplyOptions, Pending, Summary};
use belljar::{Dirs, Finished, Name, StoredSandbox, printable};
use tokio::task::spawn_blocking;

use super::diff::{self, FormatFlags};
use super::{apply, discard, notable, open_held};
use crate::output::{self, format_list, pluralize};
use crate::signals::Signals;
use crate::{console, errors, network, terminal};

/// Prints what the run changed, if anything, and asks what to do with any held changes.
pub async fn summarize_and_prompt(dirs: &Dirs, finished: &Finished) -> Result<()> {
    let Finished {
        name,
        workspace: summary,
        ..
    } = finished;
    for text in describe_changes(name, summary) {
        output::message(&text);
    }
    if summary.pending.is_empty() {
        return Ok(());
    }

    // An error here must not replace the command's exit code, so it is only printed.
    let resolved = prompt_for_held_changes(dirs, name)
        .await
        .unwrap_or_else(|error| {
            errors::print(error);
            false
        });
    if !resolved {
        print_next_step(name);
    }
    Ok(())
}

/// Prints the whole summary of a sandbox that has ended in the background. An error is only printed,
/// so that it does not replace the command's exit code.
pub fn summarize_stored(sandbox: &StoredSandbox) {
    let name = sandbox.name();
    network::print_summary(name, &sandbox.alarms());
    match sandbox.changes() {
        Ok(summary) => {
            for text in describe_changes(name, &summary) {
                output::message(&text);
            }
            if !summary.pending.is_empty() {
                print_next_step(name);
            }
        }
        // Another command may have removed the sandbox as soon as it ended.
        Err(_) if !sandbox.path().exists() => {}
        Err(error) => errors::print(error),
    }
}

fn print_next_step(name: &Name) {
    output::message(&format!(
        "see them with `belljar diff {name}`, then `belljar apply {name}` or `belljar discard {name}`"
    ));
}

/// Returns the messages that say what a run changed. There are none if it changed nothing.
pub fn describe_changes(name: &Name, summary: &Summary) -> Vec<String> {
    let mut messages = Vec::new();
    if !summary.damaged_repositories.is_empty() {
        let repositories = name_first_few(&summary.damaged_repositories);
        messages.push(format!(
            "the guest damaged the git repository in {repositories}"
        ));
    }
    if !summary.lost.is_empty() {
        let lost = name_first_few(&summary.lost);
        messages.push(format!("deleted, and git cannot bring back: {lost}"));
    }
    if let Some(counts) = describe_counts(summary) {
        messages.push(format!("{counts}. To take that back: belljar undo {name}"));
    }
    if !summary.would_run.is_empty() {
        let names = notable::join(&summary.would_run);
        messages.push(format!(
            "read these before your next command runs them: {names}"
        ));
    }
    messages.extend(notable::line(&summary.notable));
    if !summary.pending.is_empty() {
        messages.push(format_held(&summary.pending));
    }
    messages
}

fn describe_counts(summary: &Summary) -> Option<String> {
    if summary.changed == 0 {
        return summary
            .has_git_changes
            .then(|| "only git's own files changed".into());
    }
    let parts = [
        (summary.added, "added"),
        (summary.modified, "modified"),
        (summary.deleted, "deleted"),
    ];
    let parts = parts.iter().filter(|(count, _)| *count > 0);
    let parts: Vec<_> = parts
        .map(|(count, verb)| format!("{count} {verb}"))
        .collect();
    let at_least = if summary.incomplete { "at least " } else { "" };
    Some(format!(
        "{at_least}{} changed: {}",
        pluralize(summary.changed, "file"),
        parts.join(", ")
    ))
}

/// Names paths on one line, those nearest to the top first, and counts the rest.
fn name_first_few(paths: &[PathBuf]) -> String {
    const MAX_NAMED: usize = 8;

    let mut sorted: Vec<_> = paths.iter().collect();
    sorted.sort_by_cached_key(|path| path.iter().count());
    let named: Vec<_> = sorted.into_iter().take(MAX_NAMED).map(printable).collect();
    match paths.len() - named.len() {
        0 => named.join(", "),
        more => format!("{} and {more} more", named.join(", ")),
    }
}

/// Formats a list of the held commits and files.
fn format_held(pending: &Pending) -> String {
    let refs = pending
        .refs
        .iter()
        .map(|held_ref| format!("commits   {}", diff::describe_ref(held_ref)));
    let files = pending.changes.iter().map(|change| {
        format!(
            "{:8}  {} ({})",
            change.action,
            diff::display_path(change),
            diff::remarks(change)
        )
    });
    let lines: Vec<_> = refs.chain(files).collect();
    format_list(
        &format!("{} held:", pluralize(lines.len(), "change")),
        lines,
    )
}

/// On a terminal, lets the user show, apply or discard the held changes. Returns whether the
/// changes were applied or discarded. A signal, or the lack of a terminal, leaves them held.
async fn prompt_for_held_changes(dirs: &Dirs, name: &Name) -> Result<bool> {
    if terminal::in_background() {
        return Ok(false);
    }
    let mut signals = Signals::catch()?;
    loop {
        // Keys that were meant for the guest must not answer this.
        terminal::discard_pending_input();
        let question =
            spawn_blocking(|| console::prompt("[s]how, [a]pply, [d]iscard or [k]eep them? [k]"));
        let answer = tokio::select! {
            answer = question => answer?,
            _ = signals.next() => None,
        };
        match answer.as_deref() {
            None | Some("" | "k" | "keep") => return Ok(false),
            Some("s" | "show") => {
                diff::print(&mut open_held(dirs, name)?, &[], &FormatFlags::default())?;
            }
            Some("a" | "apply") => {
                let options = ApplyOptions::new(name);
                apply(&mut open_held(dirs, name)?, &options)?;
                return Ok(true);
            }
            Some("d" | "discard") => {
                discard(&mut open_held(dirs, name)?, &[])?;
                return Ok(true);
            }
            Some(_) => {}
        }
    }
}
