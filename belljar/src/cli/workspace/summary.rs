//! The workspace part of the summary at the end of a run, and the prompt for held changes.
//!
//! A held change is a guest's write that reaches the workspace only if the user applies it.

use anyhow::Result;
use belljar::workspace::{ApplyOptions, Pending};
use belljar::{Dirs, Finished, Name, printable};
use tokio::task::spawn_blocking;

use super::diff::{self, FormatFlags};
use super::{apply, discard, open_held, pluralize};
use crate::signals::Signals;
use crate::{console, errors, output, terminal};

/// The most lines in one list. `belljar diff` shows every change.
const MAX_LISTED: usize = 20;

/// Prints what the run changed, if anything, and asks what to do with any held changes.
pub async fn summarize_and_prompt(dirs: &Dirs, finished: &Finished) -> Result<()> {
    let summary = &finished.workspace;
    let name = &finished.name;
    if summary.changed > 0 {
        let at_least = if summary.incomplete { "at least " } else { "" };
        output::message(&format!(
            "{at_least}{} changed in the workspace",
            pluralize(summary.changed, "file")
        ));
    }
    if !summary.would_run.is_empty() {
        let names = summary.would_run.iter().map(printable).collect();
        output::message(&format_list(
            "read these before your next command runs them:",
            names,
        ));
    }
    if summary.pending.is_empty() {
        return Ok(());
    }
    output::message(&format_held(&summary.pending));

    // An error here must not replace the command's exit code, so it is only printed.
    let resolved = prompt_for_held_changes(dirs, name)
        .await
        .unwrap_or_else(|error| {
            errors::print(error);
            false
        });
    if !resolved {
        output::message(&format!(
            "see them with `belljar diff {name}`, then `belljar apply {name}` or \
             `belljar discard {name}`"
        ));
    }
    Ok(())
}

/// Formats `lines` indented under `heading`. A long list is cut short, with a count of the rest.
fn format_list(heading: &str, mut lines: Vec<String>) -> String {
    if lines.len() > MAX_LISTED {
        let more = lines.split_off(MAX_LISTED - 1).len();
        lines.push(format!("and {more} more"));
    }
    format!("{heading}\n  {}", lines.join("\n  "))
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
