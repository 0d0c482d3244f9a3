//! Summarises what a run did to the workspace, for the user to read when the run ends.
//!
//! The guest's writes to *shared* files went straight to the host, and the file server listed them
//! in the *change log*. The guest's *held* changes wait for `belljar apply`.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use belljar_policy::paths::Kind;
use tracing::{debug, warn};

use super::dir::CHANGE_LOG_FILE;
use super::{Action, Held, Pending};
use crate::Result;
use crate::common::change_log::{ChangeLogEntry, MAX_LOG_BYTES, scripts_digest};
use crate::common::config::Role;
use crate::common::disk::parent;
use crate::error::Context;

/// The path suffixes of files that everyday commands run, or that tell those commands what to run.
const RUN_BY_TOOLS: &[&str] = &[
    ".cargo/config",
    ".cargo/config.toml",
    ".circleci/config.yml",
    ".gitlab-ci.yml",
    ".npmrc",
    ".pnpmfile.cjs",
    ".yarnrc.yml",
    "CMakeLists.txt",
    "Dockerfile",
    "GNUmakefile",
    "Gemfile",
    "Jenkinsfile",
    "Justfile",
    "Makefile",
    "Rakefile",
    "Taskfile.yml",
    "Vagrantfile",
    "build.gradle",
    "build.gradle.kts",
    "build.rs",
    "compose.yaml",
    "configure",
    "conftest.py",
    "docker-compose.yml",
    "flake.nix",
    "gradlew",
    "justfile",
    "makefile",
    "mise.toml",
    "mvnw",
    "noxfile.py",
    "rust-toolchain.toml",
    "setup.py",
    "shell.nix",
    "tox.ini",
];

/// What a sandbox did to its workspace since it last started.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Summary {
    /// The number of shared files that the guest created, changed or removed, outside git
    /// directories.
    pub changed: usize,
    /// Whether `changed` may be too low, because the change log is full or damaged.
    pub incomplete: bool,
    /// The changed or held files that a command such as `make` or `npm test` would run.
    pub would_run: Vec<PathBuf>,
    /// The held changes.
    pub pending: Pending,
    /// The error that prevented listing the held changes, if any.
    pub unlisted: Option<Arc<crate::Error>>,
}

fn is_run_by_tools(path: &Path) -> bool {
    RUN_BY_TOOLS.iter().any(|end| path.ends_with(end))
        || path.as_os_str().as_bytes().ends_with(b".mk")
        || parent(path).ends_with(".github/workflows")
}

impl Held {
    /// Returns what the sandbox did since it last started. Reads the change log and scans the held
    /// changes. A failed scan is reported in [`Summary::unlisted`], and not as an error.
    pub fn summary(&mut self) -> Result<Summary> {
        let mut summary = Summary::default();
        // A guest can make the scan fail, by holding too much. The summary must still show what the
        // guest did to shared files.
        match self.pending() {
            Ok(pending) => summary.pending = pending,
            Err(error) => {
                warn!(
                    code = error.code(),
                    "cannot list the held changes for the summary"
                );
                summary.unlisted = Some(Arc::new(error));
            }
        }
        let Ok(tree) = self.tree(Role::Workspace) else {
            return Ok(summary);
        };

        let host = &tree.view.host;
        let dir = self.held_dir.path();
        let mut would_run = BTreeSet::new();
        let log = self
            .held_dir
            .root
            .open_regular(Path::new(CHANGE_LOG_FILE))
            .context("read", dir)?;
        let mut log = BufReader::new(log.take(MAX_LOG_BYTES));
        for line in log.by_ref().split(b'\n') {
            // A full disk can leave half a line.
            let Ok(logged) = serde_json::from_slice::<ChangeLogEntry>(&line.context("read", dir)?)
            else {
                debug!("skipping a damaged line of the change log");
                summary.incomplete = true;
                continue;
            };
            let exists = matches!(host.stat(&logged.path), Ok(Some(meta)) if !meta.is_dir());
            if exists || logged.existed {
                summary.changed += 1;
            }
            let scripts = scripts_digest(host, &logged.path);
            if (exists && is_run_by_tools(&logged.path))
                || (scripts.is_some() && scripts != logged.scripts)
            {
                would_run.insert(logged.path);
            }
        }
        summary.incomplete |= log.get_ref().limit() == 0;

        let held = &tree.store().context("read", dir)?.tree;
        for change in &summary.pending.changes {
            let path = &change.path;
            let scripts = scripts_digest(held, path);
            let exists = change.action != Action::Deleted && change.kind != Kind::Directory;
            if (exists && is_run_by_tools(path))
                || (scripts.is_some() && scripts != scripts_digest(host, path))
            {
                would_run.insert(path.clone());
            }
        }
        summary.would_run = would_run.into_iter().collect();
        Ok(summary)
    }
}
