//! Removes sandboxes and journals for `rm` and `prune`, and says what is dropped and what stays.

use std::path::PathBuf;

use belljar::workspace::{Expired, Expiry, journals};
use belljar::{Dirs, Result, StoredSandbox, download_cache, printable};
use indicatif::HumanBytes;
use tracing::debug;

use crate::errors;
use crate::output::{self, pluralize};

/// Removes `sandbox`, but not its journal. With `force`, says how many held changes go with it.
pub async fn remove_sandbox(sandbox: StoredSandbox, force: bool) -> Result<()> {
    let name = sandbox.name().clone();
    let count_held = || {
        let pending = sandbox.held().ok()??.pending().ok()?;
        Some(pending.changes.len() + pending.refs.len())
    };
    let held = force.then(count_held).flatten().unwrap_or(0);
    sandbox.remove(force).await?;
    if held > 0 {
        output::message(&format!(
            "dropped {} of {name}",
            pluralize(held, "held change")
        ));
    }
    Ok(())
}

/// Removes `sandbox`, and with `drop_journal` its journal too.
pub async fn remove(sandbox: StoredSandbox, force: bool, drop_journal: bool) -> Result<()> {
    let name = sandbox.name().clone();
    // A journal that cannot be opened must not keep its sandbox from being removed.
    let journal = sandbox.journal().unwrap_or_else(|error| {
        debug!(%error, "cannot open the journal");
        None
    });
    remove_sandbox(sandbox, force).await?;
    // A run that changed nothing removes its own journal as it ends.
    let Some(journal) = journal.filter(|journal| journal.path().exists()) else {
        return Ok(());
    };
    if drop_journal {
        print_dropped(journal.remove()?.as_slice());
    } else {
        let size = HumanBytes(journal.size()?);
        output::message(&format!(
            "its journal ({size}) stays until it expires, so `belljar undo {name}` still works"
        ));
    }
    Ok(())
}

/// Drops the expired journals, or with `all` every one that is not in use.
pub fn prune_journals(dirs: &Dirs, all: bool) -> Result<()> {
    let mut dropped = journals::expire(dirs, &Expiry::default())?;
    let (list, unreadable) = journals::list(dirs)?;
    unreadable.into_iter().for_each(errors::print);
    let mut kept = Vec::new();
    for journal in list {
        if all {
            dropped.extend(journal.remove()?);
        } else if !journal.is_running()? {
            kept.push(journal.size()?);
        }
    }
    print_dropped(&dropped);
    if !kept.is_empty() {
        output::message(&format!(
            "kept {} ({}) for `belljar undo`. To drop them: belljar prune --journals",
            pluralize(kept.len(), "journal"),
            HumanBytes(kept.iter().sum())
        ));
    }
    Ok(())
}

/// Deletes the download caches of `projects`, or of every project if none is named.
pub fn prune_downloads(dirs: &Dirs, projects: &[PathBuf]) -> Result<()> {
    let removed = download_cache::remove(dirs, projects)?;
    output::message(&format!(
        "deleted the download caches of {}",
        pluralize(removed.projects, "project")
    ));
    for project in removed.in_use {
        output::message(&format!(
            "kept those of {}, where a sandbox is running",
            printable(project)
        ));
    }
    Ok(())
}

fn print_dropped(dropped: &[Expired]) {
    let describe = |expired: &Expired| {
        let part = if expired.is_whole {
            ""
        } else {
            "old checkpoints of "
        };
        format!(
            "{part}{} ({})",
            printable(&expired.sandbox),
            HumanBytes(expired.bytes)
        )
    };
    if !dropped.is_empty() {
        let lines = dropped.iter().map(describe).collect();
        output::message(&output::format_list(
            "dropped these journals, which can no longer be undone:",
            lines,
        ));
    }
}
