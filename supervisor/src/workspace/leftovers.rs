//! Passes the held changes that unnamed runs left to the next run in the same workspace. A held
//! change is a guest's write that reaches the host only when the user applies it.
//!
//! Without this, a `git checkout` that changed a held file would look undone in the next run. A run
//! that ends with held changes creates a marker file with its name, among the files that the state
//! directory has for the workspace. So no start has to look through all sandboxes.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use belljar_share::Transfer;
use tracing::{debug, info, warn};

use super::open_held;
use crate::error::{Diagnostic, Result};
use crate::event::{EventSink, RunEvent};
use crate::name::Name;
use crate::spec::Spec;
use crate::state::{self, Record};

/// Takes over earlier runs' held changes for one run, and marks that run's own for the next.
pub(super) struct Leftovers {
    markers_dir: PathBuf,
    own_name: Name,
    /// The earlier runs whose changes were copied, and which still have their own copy.
    taken: Vec<(Name, Transfer)>,
    events: EventSink,
}

impl Leftovers {
    pub fn new(local_dir: &Path, own_name: &Name, events: &EventSink) -> Self {
        Self {
            markers_dir: local_dir.join("holding"),
            own_name: own_name.clone(),
            taken: Vec::new(),
            events: events.clone(),
        }
    }

    /// Marks this run's held changes for the next run. If that fails, they stay with this one.
    pub fn mark_for_next_run(&self) {
        let marker = self.markers_dir.join(self.own_name.as_str());
        let created = fs::create_dir_all(&self.markers_dir).and_then(|()| File::create(marker));
        if let Err(error) = created {
            warn!(%error, "cannot mark the held changes for the next run");
        }
    }

    /// Copies earlier runs' changes into `held_dir`, newest run first. A run that changed the same
    /// file as a newer one is skipped. The originals stay until [`confirm`](Self::confirm). A
    /// failure is reported as an event.
    pub fn take_over(&mut self, spec: &Spec, held_dir: &Path) {
        for name in self.marked_runs() {
            match self.copy_changes(spec, &name, held_dir) {
                Ok(Some(transfer)) => self.taken.push((name, transfer)),
                Ok(None) => {}
                Err(error) => {
                    warn!(code = error.code(), from = %name, "cannot take over held changes");
                    self.events.send(RunEvent::HeldChangesLeft {
                        from: name,
                        error: error.report(),
                    });
                }
            }
        }
    }

    /// Returns the runs that have a marker, newest first.
    fn marked_runs(&self) -> Vec<Name> {
        // The directory is missing until a run has left changes.
        let markers = fs::read_dir(&self.markers_dir).into_iter().flatten();
        let mut runs = Vec::new();
        for marker in markers.flatten() {
            if let Ok(name) = marker.file_name().to_string_lossy().parse::<Name>()
                && let Ok(modified) = marker.metadata().and_then(|metadata| metadata.modified())
            {
                runs.push((modified, name));
            }
        }
        runs.sort();
        runs.into_iter().rev().map(|(_, name)| name).collect()
    }

    /// Copies the changes of the run `name` into `held_dir`. Returns `None` if that run has not
    /// ended in order, or its changes cannot be transferred now.
    ///
    /// Also returns `None`, and removes the marker, if the run has nothing to pass on: it is gone,
    /// has no changes, was named, or held all its writes for review.
    fn copy_changes(&self, spec: &Spec, name: &Name, held_dir: &Path) -> Result<Option<Transfer>> {
        let dir = state::sandboxes_dir(&spec.dirs)?.join(name.as_str());
        if dir.is_dir() {
            let record = Record::read(&dir)?;
            // Another sandbox may have taken the name since the marker was made.
            if record.workspace == spec.workspace && !record.kept {
                // That run is still running, or has died. Its marker stays.
                if record.ended.is_none() {
                    return Ok(None);
                }
                if let Some(mut held) = open_held(&dir)?
                    && !held.is_review()
                    && !held.pending()?.is_empty()
                {
                    return Ok(held.transfer_to(held_dir)?);
                }
            }
        }
        self.remove_marker(name);
        Ok(None)
    }

    /// Deletes the earlier runs' copies of what this run has taken, with their markers, and sends
    /// an event for each run. Call it once the start is done.
    pub fn confirm(&mut self) {
        for (from, transfer) in std::mem::take(&mut self.taken) {
            let count = transfer.count;
            let event = match transfer.confirm() {
                Ok(()) => {
                    info!(%from, count, "took over held changes");
                    self.remove_marker(&from);
                    RunEvent::HeldChangesTakenOver { from, count }
                }
                Err(error) => {
                    warn!(code = error.code(), %from, "cannot delete an earlier run's held changes");
                    let error = error.report();
                    RunEvent::HeldChangesDuplicated { from, error }
                }
            };
            self.events.send(event);
        }
    }

    fn remove_marker(&self, name: &Name) {
        // A marker that stays only makes the next run look at that sandbox again.
        if let Err(error) = fs::remove_file(self.markers_dir.join(name.as_str())) {
            debug!(%error, %name, "cannot remove a marker of held changes");
        }
    }
}
