//! Reads the version of a file that a repository's `HEAD` has.
//!
//! The host's git does that in a temporary git directory, with links to the real objects and refs
//! and a config of its own. So git runs no program that the repository names.

use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use belljar_policy::paths::Disposition;
use rustix::process::{Pid, Resource, Rlimit, prlimit};
use tracing::debug;

use super::index::uses_sha256;
use crate::common::disk::{RootDir, parent};
use crate::common::git::pointer_target;
use crate::common::view::View;

/// A guest can make git wait for ever, with a FIFO in place of an object.
const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_GIT_MEMORY: u64 = 1 << 30;

/// A git directory that the guest can read.
struct Repository {
    /// The shared directory that it is in, and that directory's absolute path.
    root: RootDir,
    root_path: PathBuf,
    /// The directory that has `HEAD`, relative to `root`.
    head_dir: PathBuf,
}

/// Returns the committed content of the file at `path` in `view`, if it is at most `limit` bytes.
/// Only a repository that the guest can read counts.
pub(crate) fn committed_content(view: &View, path: &Path, limit: u64) -> Option<Vec<u8>> {
    let has_git = |dir: &&Path| matches!(view.host.stat(&dir.join(".git")), Ok(Some(_)));
    let checkout = parent(path).ancestors().find(has_git)?;
    let repository = Repository::of(view, checkout)?;
    let read = repository.read_blob(path.strip_prefix(checkout).ok()?, limit);
    read.inspect_err(|error| debug!(%error, ?path, "cannot read a file's committed version"))
        .ok()?
}

impl Repository {
    /// Returns the repository of the directory `checkout` in `view`.
    fn of(view: &View, checkout: &Path) -> Option<Self> {
        let dot_git = checkout.join(".git");
        let objects = view.rules.decide(&dot_git.join("objects"), true);
        if objects.disposition == Disposition::Hide {
            return None;
        }
        let absolute = match view.host.read_small_file(&dot_git) {
            Some(pointer) => {
                let target = checkout.join(pointer_target(&pointer)?);
                fs::canonicalize(view.config.path.join(target)).ok()?
            }
            None => view.config.path.join(dot_git),
        };
        let outer = view.config.git.outer.as_ref();
        let outer = outer.filter(|_| view.config.role == crate::common::config::Role::Workspace);
        let mut roots = outer
            .map(|it| &it.path)
            .into_iter()
            .chain([&view.config.path]);
        roots.find_map(|root_path| {
            Some(Self {
                head_dir: absolute.strip_prefix(root_path).ok()?.into(),
                root: RootDir::new(root_path).ok()?,
                root_path: root_path.clone(),
            })
        })
    }

    /// Makes `scratch` a git directory with this repository's `HEAD`, refs and objects. Fails if
    /// those lead out of the shared directory.
    fn mirror(&self, scratch: &Path) -> io::Result<()> {
        let Self { root, head_dir, .. } = self;
        let is_linked = parent(head_dir).ends_with("worktrees");
        let common = if is_linked {
            parent(parent(head_dir))
        } else {
            head_dir
        };
        let info = common.join("objects/info");
        let is_plain = |meta: fs::Metadata| meta.is_dir();
        if !root.stat(&info)?.is_none_or(is_plain) || root.stat(&info.join("alternates"))?.is_some()
        {
            return Err(io::Error::other("the repository borrows objects"));
        }

        let mut config = String::from("[core]\nrepositoryformatversion = 1\nbare = true\n");
        if uses_sha256(root, common) {
            config += "[extensions]\nobjectformat = sha256\n";
        }
        for name in ["objects", "refs", "packed-refs", "reftable"] {
            let path = common.join(name);
            if root.stat(&path)?.is_some_and(|meta| !meta.is_symlink()) {
                symlink(self.root_path.join(path), scratch.join(name))?;
                if name == "reftable" {
                    config += "[extensions]\nrefstorage = reftable\n";
                }
            }
        }
        fs::write(scratch.join("config"), config)?;
        fs::write(
            scratch.join("HEAD"),
            root.read(&head_dir.join("HEAD"), 4096)?,
        )
    }

    /// Returns the content of `path` in the commit that `HEAD` names, or `None` if git finds none
    /// within `limit` bytes.
    fn read_blob(&self, path: &Path, limit: u64) -> io::Result<Option<Vec<u8>>> {
        let scratch = tempfile::tempdir()?;
        self.mirror(scratch.path())?;
        let mut output = File::create_new(scratch.path().join("blob"))?;
        let mut name = std::ffi::OsString::from("HEAD:");
        name.push(path);
        let mut git = Command::new("git")
            .args(["--no-replace-objects", "cat-file", "blob"])
            .arg(name)
            .current_dir(scratch.path())
            .env_clear()
            .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
            .env("GIT_DIR", ".")
            .env("GIT_CONFIG_NOSYSTEM", "1")
            .env("GIT_CONFIG_GLOBAL", "/dev/null")
            .stdin(Stdio::null())
            .stdout(output.try_clone()?)
            .stderr(Stdio::null())
            .spawn()?;
        for (resource, value) in [
            (Resource::Core, 0),
            (Resource::Data, MAX_GIT_MEMORY),
            (Resource::Fsize, limit),
        ] {
            let limit = Rlimit {
                current: Some(value),
                maximum: Some(value),
            };
            // This fails only if git has exited, or if the user's own limit is lower.
            let _ = prlimit(Some(Pid::from_child(&git)), resource, limit);
        }

        let started = Instant::now();
        while git.try_wait()?.is_none() {
            if started.elapsed() > TIMEOUT {
                git.kill()?;
            }
            sleep(Duration::from_micros(200).max(started.elapsed() / 8));
        }
        if !git.wait()?.success() {
            return Ok(None);
        }
        let mut content = Vec::new();
        output.rewind()?;
        output.take(limit).read_to_end(&mut content)?;
        Ok(Some(content))
    }
}
