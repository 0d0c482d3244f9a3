//! Finds and expires journals, which record what guests have replaced in their shared directories.
//! They are in `journals/` in the state directory, and outlive their sandboxes.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use belljar_share::{Expired, Expiry, Journal, JournalSpec};
use tracing::{debug, warn};

use super::HELD;
use crate::dirs::Dirs;
use crate::error::{Error, Result};
use crate::state::{self, Record};

const JOURNALS: &str = "journals";
/// An empty file among the journals, whose time says when they were last expired.
const EXPIRED_FILE: &str = ".expired";
const EXPIRY_INTERVAL: Duration = Duration::from_secs(60 * 60);

/// Returns the directory of journals beside that of sandboxes, and creates it if it is missing.
fn dir_beside(sandbox_dir: &Path) -> Result<PathBuf> {
    let dir = sandbox_dir
        .parent()
        .unwrap_or(sandbox_dir)
        .with_file_name(JOURNALS);
    let created = DirBuilder::new().recursive(true).mode(0o700).create(&dir);
    created.map_err(Error::file("create", &dir))?;
    Ok(dir)
}

/// Returns where the sandbox in `sandbox_dir` keeps its journal.
pub(super) fn spec_of(sandbox_dir: &Path) -> Result<JournalSpec> {
    Ok(JournalSpec {
        journals_dir: dir_beside(sandbox_dir)?,
        sandbox: sandbox_dir
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into(),
        is_for_copy: false,
    })
}

/// Opens the journal of the sandbox in `sandbox_dir`, if it has one.
pub(crate) fn of_sandbox(sandbox_dir: &Path) -> Result<Option<Journal>> {
    Ok(Journal::of_sandbox(
        &dir_beside(sandbox_dir)?,
        &sandbox_dir.join(HELD),
    )?)
}

/// Opens every journal, that of the latest start first. Also returns the errors of those that cannot
/// be opened.
pub fn list(dirs: &Dirs) -> Result<(Vec<Journal>, Vec<belljar_share::Error>)> {
    Ok(Journal::list(&dirs.private_dir(JOURNALS)?)?)
}

/// Opens the journal of the sandbox `name`, or the one with that [id](Journal::id). If that sandbox
/// has been removed, opens that of the last one to have had the name. Returns `None` if there is no
/// such journal.
pub fn find(dirs: &Dirs, name: &str) -> Result<Option<Journal>> {
    let sandbox_dir = state::sandboxes_dir(dirs)?.join(name);
    if name.parse::<crate::Name>().is_ok() && sandbox_dir.is_dir() {
        return of_sandbox(&sandbox_dir);
    }
    let mut journals = list(dirs)?.0.into_iter();
    Ok(journals.find(|journal| journal.sandbox() == name || journal.id() == name))
}

/// Returns the name by which [`find`] opens `journal`: its sandbox's, unless a later one has that.
pub fn name_of(dirs: &Dirs, journal: &Journal) -> String {
    match find(dirs, journal.sandbox()) {
        Ok(Some(found)) if found.id() == journal.id() => journal.sandbox().into(),
        _ => journal.id(),
    }
}

/// Returns whether `dir`, a real path, is in the workspace that `journal` is about.
pub fn is_about(journal: &Journal, dir: &Path) -> bool {
    journal
        .workspace()
        .is_some_and(|workspace| dir.starts_with(workspace))
}

/// Opens the journal of the latest run that changed anything, among those in whose workspace `dir`
/// is. Fails if a later run there kept no journal, since that may be the one that is meant.
pub fn latest_in(dirs: &Dirs, dir: &Path) -> Result<Option<Journal>> {
    let journals = list(dirs)?
        .0
        .into_iter()
        .filter(|journal| is_about(journal, dir));
    let Some((journal, started)) = Journal::with_latest_changes(journals)? else {
        return Ok(None);
    };
    let parent = state::sandboxes_dir(dirs)?;
    for entry in fs::read_dir(&parent)
        .map_err(Error::file("list", &parent))?
        .flatten()
    {
        // A record that cannot be read tells nothing of its workspace.
        if let Ok(record) = Record::read(&entry.path())
            && record.is_unrecorded
            && dir.starts_with(&record.workspace)
            && SystemTime::from(record.ended.map_or(record.created, |ended| ended.at)) > started
        {
            return Err(Error::LaterRunUnrecorded {
                later: entry.file_name().to_string_lossy().into(),
                recorded: name_of(dirs, &journal),
            });
        }
    }
    Ok(Some(journal))
}

/// Drops what `expiry` says from every journal. The end of a run does that with the defaults, at
/// most once in an hour.
pub fn expire(dirs: &Dirs, expiry: &Expiry) -> Result<Vec<Expired>> {
    Ok(Journal::expire(&dirs.private_dir(JOURNALS)?, expiry)?)
}

/// Expires the journals beside the sandbox in `sandbox_dir`, unless that was done recently. A
/// failure is only logged.
pub(super) fn expire_if_due(sandbox_dir: &Path) {
    let expire = || {
        let dir = dir_beside(sandbox_dir)?;
        let marker = dir.join(EXPIRED_FILE);
        let last_time = marker.metadata().and_then(|meta| meta.modified());
        if last_time.is_ok_and(|time| time.elapsed().is_ok_and(|age| age < EXPIRY_INTERVAL)) {
            return Ok(());
        }
        let touched = File::create(&marker).and_then(|file| file.set_modified(SystemTime::now()));
        touched.map_err(Error::file("write", &marker))?;
        let expired = Journal::expire(&dir, &Expiry::default())?;
        debug!(count = expired.len(), "expired journals");
        Result::<_>::Ok(())
    };
    if let Err(error) = expire() {
        warn!(code = error.code(), "cannot expire the journals");
    }
}
