//! The workspace's part of the summary at exit, and its question.

use std::io;

use anyhow::Result;
use belljar::workspace::{ApplyOptions, Pending};
use belljar::{Dirs, Finished, Name, printable};
use rustix::termios::{QueueSelector, tcflush};
use tokio::task::spawn_blocking;

use super::diff::{self, Style};
use super::{apply, count, discard, open};
use crate::console::ask;
use crate::errors;
use crate::output::say;
use crate::signals::Signals;
use crate::terminal;

/// How many files a list names. `belljar diff` has them all.
const MAX_LISTED: usize = 20;

/// Says nothing if the run changed nothing.
pub async fn report(dirs: &Dirs, finished: &Finished) -> Result<()> {
    let (summary, name) = (&finished.workspace, &finished.name);
    if summary.changed > 0 {
        let bound = if summary.incomplete { "at least " } else { "" };
        say(&format!(
            "{bound}{} changed in the workspace",
            count(summary.changed, "file")
        ));
    }
    if !summary.would_run.is_empty() {
        let names = summary.would_run.iter().map(printable).collect();
        say(&list(
            "read these before your next command runs them:",
            names,
        ));
    }
    if summary.pending.is_empty() {
        return Ok(());
    }
    say(&list_held(&summary.pending));
    // The command's exit code stands, whatever becomes of its changes.
    let settled = offer(dirs, name).await.unwrap_or_else(|error| {
        errors::print(error);
        false
    });
    if !settled {
        say(&format!(
            "see them with `belljar diff {name}`, then `belljar apply {name}` or `belljar discard {name}`"
        ));
    }
    Ok(())
}

fn list(heading: &str, mut lines: Vec<String>) -> String {
    if lines.len() > MAX_LISTED {
        let more = lines.split_off(MAX_LISTED - 1).len();
        lines.push(format!("and {more} more"));
    }
    format!("{heading}\n  {}", lines.join("\n  "))
}

fn list_held(pending: &Pending) -> String {
    let refs = pending
        .refs
        .iter()
        .map(|moved| format!("commits   {}", diff::describe_ref(moved)));
    let files = pending.changes.iter().map(|change| {
        format!(
            "{:8}  {} ({})",
            change.action,
            diff::name(change),
            diff::remarks(change)
        )
    });
    let lines: Vec<_> = refs.chain(files).collect();
    list(&format!("{} held:", count(lines.len(), "change")), lines)
}

/// On a terminal, lets the user deal with the held changes now. Says whether they did.
async fn offer(dirs: &Dirs, name: &Name) -> Result<bool> {
    if terminal::in_background() {
        return Ok(false);
    }
    let mut signals = Signals::catch()?;
    loop {
        // Keys that were meant for the guest must not answer this.
        let _ = tcflush(io::stdin(), QueueSelector::IFlush);
        let question = spawn_blocking(|| ask("[s]how, [a]pply, [d]iscard or [k]eep them? [k]"));
        let answer = tokio::select! {
            answer = question => answer?,
            _ = signals.next() => None,
        };
        match answer.as_deref() {
            None | Some("" | "k" | "keep") => return Ok(false),
            Some("s" | "show") => diff::print(&mut open(dirs, name)?, &[], &Style::default())?,
            Some("a" | "apply") => {
                let options = ApplyOptions::new(name);
                return apply(&mut open(dirs, name)?, &options).map(|()| true);
            }
            Some("d" | "discard") => return discard(&mut open(dirs, name)?, &[]).map(|()| true),
            Some(_) => {}
        }
    }
}
