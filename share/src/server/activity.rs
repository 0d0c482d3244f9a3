//! Tells the supervisor which shared files the guest changes: in a log, for the summary at exit,
//! and as echoes, so that the guest's own writes are not reported back to it.

use std::collections::HashSet;
use std::fs::File;
use std::hash::BuildHasher;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use belljar_policy::paths::Disposition;
use serde::{Deserialize, Serialize};

use super::state::Place;
use crate::config::Role;
use crate::disk::{Root, digest, raw_path};
use crate::host::echo;
use crate::view::View;

/// One line of the log: a shared file as it was before the guest first changed it.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Touched {
    #[serde(with = "raw_path")]
    pub(crate) path: PathBuf,
    pub(crate) existed: bool,
    /// For a `package.json`, the digest of its scripts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) scripts: Option<String>,
}

impl Touched {
    /// The size at which the log stops. The summary then says "at least".
    pub(crate) const MAX_LOG_BYTES: u64 = 64 << 20;
}

/// The digest of the `scripts` in a `package.json`, if `path` is one and has any.
pub(crate) fn scripts_digest(root: &Root, path: &Path) -> Option<String> {
    #[derive(Deserialize)]
    struct Package {
        scripts: Option<serde_json::Value>,
    }
    let meta = path
        .ends_with("package.json")
        .then(|| root.stat(path))?
        .ok()??;
    let Some(text) = root.text(path) else {
        return Some(format!("{}.{}", meta.ctime(), meta.ctime_nsec()));
    };
    match serde_json::from_slice::<Package>(&text) {
        Ok(package) => Some(digest(package.scripts?.to_string().as_bytes())),
        // Package managers read more than we do, so any change to such a file counts.
        Err(_) => Some(digest(&text)),
    }
}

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
        if !counts
            || view.config.role != Role::Workspace
            || self.log_bytes >= Touched::MAX_LOG_BYTES
        {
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
            let _ = self.echo_pipe.write(echo(view, &path).as_flattened());
        }
    }
}
