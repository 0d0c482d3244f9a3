//! What a run did to the workspace, for the user to read when it ends.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use belljar_policy::paths::Kind;

use super::dir::LOG;
use super::{Action, Held, Pending};
use crate::Result;
use crate::common::change_log::{MAX_LOG_BYTES, Touched, scripts_digest};
use crate::common::config::Role;
use crate::common::disk::parent;
use crate::error::Context;

/// The ends of the paths that everyday commands run, or that tell them what to run.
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

/// What the last start of a sandbox did to its workspace.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Summary {
    /// How many shared files it created, changed or removed, outside git directories.
    pub changed: usize,
    /// Whether it touched too many to count them all.
    pub incomplete: bool,
    /// The changed or held files that a command such as `make` or `npm test` would run.
    pub would_run: Vec<PathBuf>,
    /// What is held.
    pub pending: Pending,
    /// Why what is held could not be listed, if so.
    pub unlisted: Option<Arc<crate::Error>>,
}

fn is_run_by_tools(path: &Path) -> bool {
    RUN_BY_TOOLS.iter().any(|end| path.ends_with(end))
        || path.as_os_str().as_bytes().ends_with(b".mk")
        || parent(path).ends_with(".github/workflows")
}

impl Held {
    /// Sums up the sandbox's last start.
    pub fn summary(&mut self) -> Result<Summary> {
        let mut summary = Summary::default();
        // A guest can make this fail, which must not hide what it did to shared files.
        match self.pending() {
            Ok(pending) => summary.pending = pending,
            Err(error) => summary.unlisted = Some(Arc::new(error)),
        }
        let Ok(tree) = self.tree(Role::Workspace) else {
            return Ok(summary);
        };
        let (host, dir) = (&tree.view.host, self.folder.path());
        let mut would_run = BTreeSet::new();
        let log = self
            .folder
            .root
            .open_regular(Path::new(LOG))
            .context("read", dir)?;
        let mut log = BufReader::new(log.take(MAX_LOG_BYTES));
        for line in log.by_ref().split(b'\n') {
            // A full disk can leave half a line.
            let Ok(touched) = serde_json::from_slice::<Touched>(&line.context("read", dir)?) else {
                summary.incomplete = true;
                continue;
            };
            let exists = matches!(host.stat(&touched.path), Ok(Some(meta)) if !meta.is_dir());
            summary.changed += usize::from(exists || touched.existed);
            let scripts = scripts_digest(host, &touched.path);
            if exists && is_run_by_tools(&touched.path)
                || scripts.is_some() && scripts != touched.scripts
            {
                would_run.insert(touched.path);
            }
        }
        summary.incomplete |= log.get_ref().limit() == 0;

        let held = &tree.store().context("read", dir)?.tree;
        for change in &summary.pending.changes {
            let (path, scripts) = (&change.path, scripts_digest(held, &change.path));
            let exists = change.action != Action::Deleted && change.kind != Kind::Directory;
            if exists && is_run_by_tools(path)
                || scripts.is_some() && scripts != scripts_digest(host, path)
            {
                would_run.insert(path.clone());
            }
        }
        summary.would_run = would_run.into_iter().collect();
        Ok(summary)
    }
}
