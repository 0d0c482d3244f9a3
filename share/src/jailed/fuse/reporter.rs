//! Tells the supervisor which shared files the guest changes. A file is *shared* if the guest's
//! writes go straight to the host's file.
//!
//! A *write notice* is a message on a pipe. It keeps the supervisor, which watches for the host's
//! edits, from reporting the guest's own write back to the guest.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use belljar_policy::paths::Disposition;
use tracing::trace;

use super::state::Location;
use crate::common::disk::{NameEffect, Witness};
use crate::common::messages::{name_key, path_key, write_notice};

/// Sends write notices.
#[derive(Debug)]
pub(super) struct ChangeReporter {
    notice_pipe: Arc<File>,
    /// The view and path of each change in the current request.
    unsent_notices: Vec<(usize, PathBuf)>,
}

impl ChangeReporter {
    pub(super) fn new(notice_pipe: File) -> Self {
        Self {
            notice_pipe: notice_pipe.into(),
            unsent_notices: Vec::new(),
        }
    }

    /// Returns the witness that sends the notices for the names in the host's directory of `view`.
    pub(super) fn witness(&self, view: usize) -> Arc<dyn Witness> {
        let notice_pipe = Arc::clone(&self.notice_pipe);
        Arc::new(NameReporter { notice_pipe, view })
    }

    /// Queues a write notice if `location` is shared.
    pub(super) fn record(&mut self, location: &Location) {
        if location.entry.disposition == Disposition::Share {
            self.unsent_notices
                .push((location.view, location.path.clone()));
        }
    }

    /// Sends the queued write notices. Drops a notice if the pipe is full. Call this after the
    /// changes are made, because a notice covers only changes that are older than itself.
    pub(super) fn send_write_notices(&mut self) {
        for (view, path) in self.unsent_notices.drain(..) {
            send(&self.notice_pipe, path_key(view, &path));
        }
    }
}

#[derive(Debug)]
struct NameReporter {
    notice_pipe: Arc<File>,
    view: usize,
}

impl Witness for NameReporter {
    fn before_change(&self, path: &Path, effect: NameEffect) {
        send(&self.notice_pipe, name_key(self.view, path, effect));
    }
}

fn send(mut notice_pipe: &File, key: u64) {
    // The pipe fills up in a burst of writes, or when nothing is watched. A lost notice only means
    // that the guest is told of its own write.
    if let Err(error) = notice_pipe.write(write_notice(key).as_flattened()) {
        trace!(%error, "dropped a write notice");
    }
}
