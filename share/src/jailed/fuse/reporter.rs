//! Tells the supervisor which shared files the guest changes: in a log, for the summary at exit,
//! and as echoes, so that the guest's own writes are not reported back to it.

use std::collections::HashSet;
use std::fs::File;
use std::hash::BuildHasher;
use std::io::Write;
use std::path::PathBuf;

use belljar_policy::paths::Disposition;

use super::state::Place;
use crate::common::change_log::{MAX_LOG_BYTES, Touched, scripts_digest};
use crate::common::config::Role;
use crate::common::messages::write_notice;
use crate::common::view::View;

#[derive(Debug)]
pub(super) struct Activity {
    echo_pipe: File,
    log: File,
    log_bytes: u64,
    logged: HashSet<u64>,
    unechoed: Vec<(usize, PathBuf)>,
}

impl Activity {
    pub(super) fn new(echo_pipe: File, log: File) -> Self {
        Self {
            echo_pipe,
            log,
            log_bytes: 0,
            logged: HashSet::new(),
            unechoed: Vec::new(),
        }
    }

    pub(super) fn record(&mut self, view: &View, place: &Place, existed: bool) {
        if place.entry.disposition == Disposition::Share {
            self.unechoed.push((place.view, place.path.clone()));
            self.log(view, place, existed);
        }
    }

    /// Neither a full log nor a full disk may fail the guest's write.
    pub(super) fn log(&mut self, view: &View, place: &Place, existed: bool) {
        let (path, entry) = (&place.path, &place.entry);
        let counts = !entry.meta.is_dir() && !entry.scope.in_git_dir();
        if !counts || view.config.role != Role::Workspace || self.log_bytes >= MAX_LOG_BYTES {
            return;
        }
        if self.logged.insert(self.logged.hasher().hash_one(path)) {
            let scripts = existed.then(|| scripts_digest(&view.host, path)).flatten();
            let path = path.clone();
            let touched = Touched {
                path,
                existed,
                scripts,
            };
            let mut line = serde_json::to_vec(&touched).unwrap_or_default();
            line.push(b'\n');
            self.log_bytes += line.len() as u64;
            let _ = self.log.write_all(&line);
        }
    }

    /// To be called once the recorded changes are made.
    pub(super) fn send_echoes(&mut self) {
        for (view, path) in self.unechoed.drain(..) {
            let _ = self
                .echo_pipe
                .write(write_notice(view, &path).as_flattened());
        }
    }
}
