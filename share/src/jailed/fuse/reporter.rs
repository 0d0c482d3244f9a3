//! Tells the supervisor which shared files the guest changes. A file is *shared* if the guest's
//! writes go straight to the host's file.
//!
//! The *change log* is a file, from which the supervisor makes the summary at exit. A *write
//! notice* is a message on a pipe. It keeps the supervisor, which watches for the host's edits,
//! from reporting the guest's own write back to the guest.

use std::collections::HashSet;
use std::fs::File;
use std::hash::BuildHasher;
use std::io::{self, Write};
use std::path::PathBuf;

use belljar_policy::paths::Disposition;
use tracing::{trace, warn};

use super::state::Location;
use crate::common::change_log::{ChangeLogEntry, MAX_LOG_BYTES, scripts_digest};
use crate::common::config::Role;
use crate::common::messages::write_notice;
use crate::common::view::View;

/// Writes the change log and sends write notices.
#[derive(Debug)]
pub(super) struct ChangeReporter {
    notice_pipe: File,
    log: File,
    log_bytes: u64,
    /// The hashes of the paths that are already in the log.
    logged: HashSet<u64>,
    /// The view and path of each change in the current request.
    unsent_notices: Vec<(usize, PathBuf)>,
}

impl ChangeReporter {
    pub(super) fn new(notice_pipe: File, log: File) -> Self {
        Self {
            notice_pipe,
            log,
            log_bytes: 0,
            logged: HashSet::new(),
            unsent_notices: Vec::new(),
        }
    }

    /// If `location` is shared, adds it to the change log and queues a write notice. `existed` is
    /// false if the guest is creating the path.
    pub(super) fn record(&mut self, view: &View, location: &Location, existed: bool) {
        if location.entry.disposition == Disposition::Share {
            self.unsent_notices
                .push((location.view, location.path.clone()));
            self.log(view, location, existed);
        }
    }

    /// Adds a workspace file to the change log, unless it is there already. Directories and git's
    /// own files are left out. Neither a full log nor a full disk fails the guest's write.
    pub(super) fn log(&mut self, view: &View, location: &Location, existed: bool) {
        let Location { path, entry, .. } = location;
        if entry.meta.is_dir()
            || entry.scope.in_git_dir()
            || view.config.role != Role::Workspace
            || self.log_bytes >= MAX_LOG_BYTES
        {
            return;
        }
        if !self.logged.insert(self.logged.hasher().hash_one(path)) {
            return;
        }

        let record = ChangeLogEntry {
            path: path.clone(),
            existed,
            scripts: if existed {
                scripts_digest(&view.host, path)
            } else {
                None
            },
        };
        if let Err(error) = self.append(&record) {
            warn!(%error, ?path, "cannot write to the change log");
        }
        if self.log_bytes >= MAX_LOG_BYTES {
            warn!("the change log is full, so the summary will be incomplete");
        }
    }

    /// Writes `record` to the change log as a line of JSON, and counts its size even if that fails.
    fn append(&mut self, record: &ChangeLogEntry) -> io::Result<()> {
        let mut line = serde_json::to_vec(record)?;
        line.push(b'\n');
        self.log_bytes += line.len() as u64;
        self.log.write_all(&line)
    }

    /// Sends the queued write notices. Drops a notice if the pipe is full. Call this after the
    /// changes are made, because a notice covers only changes that are older than itself.
    pub(super) fn send_write_notices(&mut self) {
        for (view, path) in self.unsent_notices.drain(..) {
            let notice = write_notice(view, &path);
            // The pipe fills up in a burst of writes, or when nothing is watched. A lost notice
            // only means that the guest is told of its own write.
            if let Err(error) = self.notice_pipe.write(notice.as_flattened()) {
                trace!(%error, ?path, "dropped a write notice");
            }
        }
    }
}
