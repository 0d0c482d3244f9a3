//! Runs the host's git in a temporary repository that this module creates, in order to import the
//! guest's commits.
//!
//! That repository has no hooks and no checkout, and git reads no config but that repository's. So
//! git runs no program that the workspace names, and treats the guest's objects as it would a
//! fetched pack.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;

use rustix::process::{Pid, Resource, Rlimit, prlimit};
use tracing::{debug, warn};

use super::index::uses_sha256;
use crate::common::disk::RootDir;
use crate::error::Context;
use crate::{Error, Result};

/// The size of a pack's signature, version and object count.
const PACK_HEADER_BYTES: usize = 12;

/// The resource limits for git. A few objects from a guest can expand to billions of files.
const LIMITS: [(Resource, u64); 3] = [
    (Resource::Data, 4 << 30),
    (Resource::Fsize, 64 << 30),
    (Resource::Cpu, 1800),
];

/// A temporary bare repository with access to the guest's objects and the host's. It is deleted on
/// drop.
pub(crate) struct ScratchRepo {
    dir: PathBuf,
}

/// Returns whether `text` is hexadecimal and has one of these lengths.
fn is_hex(text: &str, lengths: &[usize]) -> bool {
    lengths.contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Returns whether a path under `objects/` is a loose object or part of a pack. The other files
/// there, such as `info/alternates`, change git's behaviour.
fn is_object_file(relative: &str) -> bool {
    match relative.split_once('/') {
        Some(("pack", name)) => name.ends_with(".pack") || name.ends_with(".idx"),
        Some((start, rest)) => is_hex(start, &[2]) && is_hex(rest, &[38, 62]),
        None => false,
    }
}

impl ScratchRepo {
    /// Creates the repository in `dir`, after deleting whatever is there. It reads the host's
    /// objects in place, and gets hard links to the guest's objects. `git_dir` is the path of the
    /// real repository, both in `host` (whose absolute path is `host_path`) and in `held`, which
    /// contains the guest's files that are not applied yet. Without `held`, it has only the
    /// host's objects.
    pub(crate) fn new(
        dir: PathBuf,
        host: &RootDir,
        host_path: &Path,
        held: Option<&RootDir>,
        git_dir: &Path,
    ) -> Result<Self> {
        // A killed `apply` may have left its repository here.
        remove_repository(&dir);
        let scratch = Self { dir };
        let dir = &scratch.dir;
        let objects = git_dir.join("objects");
        let populate = || -> io::Result<()> {
            for part in ["refs", "objects/info"] {
                fs::create_dir_all(dir.join(part))?;
            }
            let format = if uses_sha256(host, git_dir) {
                "sha256"
            } else {
                "sha1"
            };
            let config = "[core]\nrepositoryformatversion = 1\nbare = true\nsplitIndex = false\n[extensions]\n";
            fs::write(
                dir.join("config"),
                format!("{config}objectformat = {format}\n"),
            )?;
            fs::write(dir.join("HEAD"), "ref: refs/heads/none\n")?;
            fs::write(dir.join("objects/info/alternates"), "../host\n")?;
            if let Some(shallow) = host.read_small_file(&git_dir.join("shallow")) {
                fs::write(dir.join("shallow"), shallow)?;
            }

            // Check that the host's objects are reached without a symlink, then use them as an
            // alternate.
            host.open_subdir(&objects)?;
            symlink(host_path.join(&objects), dir.join("host"))?;

            // Hard-link the guest's objects in.
            let Some(held) = held else {
                return Ok(());
            };
            let scratch_objects = RootDir::new(&dir.join("objects"))?;
            held.walk(&objects, |path, meta| {
                let relative = path.strip_prefix(&objects).unwrap_or(path);
                if meta.is_file() && relative.to_str().is_some_and(is_object_file) {
                    scratch_objects.ensure_dir(crate::common::disk::parent(relative))?;
                    held.link_to(path, &scratch_objects, relative)?;
                }
                Ok(true)
            })
        };
        populate().context("collect the guest's commits in", dir)?;
        Ok(scratch)
    }

    /// Returns the repository's directory, where the caller may also put temporary files.
    pub(crate) fn dir(&self) -> &Path {
        &self.dir
    }

    /// Builds a git command for this repository. The command ignores the user's config files and
    /// environment, except `PATH` and `TZ`, and commits as `belljar`.
    fn command(&self, args: &[&str]) -> Command {
        let mut git = Command::new("git");
        git.args(args)
            .current_dir(&self.dir)
            .env_clear()
            .stdout(Stdio::piped());
        git.envs(std::env::vars_os().filter(|(name, _)| name == "PATH" || name == "TZ"));
        git.envs([
            ("GIT_DIR", "."),
            ("GIT_CONFIG_NOSYSTEM", "1"),
            ("GIT_CONFIG_GLOBAL", "/dev/null"),
        ]);
        for role in ["AUTHOR", "COMMITTER"] {
            git.env(format!("GIT_{role}_NAME"), "belljar");
            git.env(format!("GIT_{role}_EMAIL"), "belljar@localhost");
        }
        git
    }

    /// Writes `bytes` to a file, and opens it as git's stdin. Unlike a pipe, a file cannot
    /// deadlock.
    fn stdin_file(&self, bytes: &[u8]) -> Result<File> {
        let path = self.dir.join("input");
        let file = fs::write(&path, bytes).and_then(|()| File::open(&path));
        file.context("write", &path)
    }

    /// Runs `git` under the resource limits, and returns its stdout. Waits for git to exit, and
    /// fails with the start of its stderr if git fails.
    fn run_limited(mut git: Command, input: File) -> Result<Vec<u8>> {
        let subcommand = git.get_args().next().unwrap_or_default();
        let command = subcommand.to_string_lossy().into_owned();
        let started = Instant::now();
        let git = git.stdin(input).stderr(Stdio::piped());
        let child = git.spawn().map_err(Error::NoGit)?;
        for (resource, value) in LIMITS {
            let limit = Rlimit {
                current: Some(value),
                maximum: Some(value),
            };
            // This fails only if git has exited, or if the user's own limit is lower.
            let _ = prlimit(Some(Pid::from_child(&child)), resource, limit);
        }

        let output = child.wait_with_output().map_err(Error::NoGit)?;
        debug!(%command, status = %output.status, elapsed = ?started.elapsed(), "ran git");
        if output.status.success() {
            return Ok(output.stdout);
        }
        let stderr = String::from_utf8_lossy(output.stderr.trim_ascii());
        let message = format!("{stderr} ({})", output.status);
        Err(Error::Git {
            command,
            message: message.chars().take(1000).collect(),
        })
    }

    /// Runs git with `input` on its stdin, and returns its stdout.
    pub(crate) fn run(&self, args: &[&str], input: &[u8]) -> Result<Vec<u8>> {
        Self::run_limited(self.command(args), self.stdin_file(input)?)
    }

    /// Runs git, and returns its stdout. Fails if git prints more than `limit` bytes.
    pub(crate) fn run_with_output_limit(&self, args: &[&str], limit: u64) -> Result<Vec<u8>> {
        let (output, pipe) = io::pipe().map_err(Error::NoGit)?;
        let mut git = self.command(args);
        git.stdout(pipe);
        let input = self.stdin_file(&[])?;
        std::thread::scope(|scope| {
            let running = scope.spawn(|| Self::run_limited(git, input));
            let mut text = Vec::new();
            // Closing the pipe makes git fail if it has more to print.
            let read = output.take(limit).read_to_end(&mut text);
            running
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
            read.map(|_| text).map_err(Error::NoGit)
        })
    }

    /// Runs a git command that prints one line, and returns that line.
    pub(crate) fn run_for_line(&self, args: &[&str]) -> Result<String> {
        Ok(String::from_utf8_lossy(self.run(args, &[])?.trim_ascii()).into())
    }

    /// Copies into the host's repository every object that is reachable from `tips` but not from
    /// `known`, the ids of the host's refs. Writes no ref. Git checks each object as it does in a
    /// fetch, and this fails if one is invalid or missing.
    pub(crate) fn import_to_host<'a>(
        &self,
        tips: &[&str],
        known: impl Iterator<Item = &'a String>,
    ) -> Result<()> {
        let on_host = |args: &[&str]| {
            let mut git = self.command(args);
            git.env("GIT_OBJECT_DIRECTORY", "host");
            git
        };
        let tips = tips.iter().map(|tip| format!("{tip}\n"));
        let revisions: String = tips.chain(known.map(|id| format!("^{id}\n"))).collect();

        let path = self.dir.join("new.pack");
        let mut pack = self.command(&["pack-objects", "--quiet", "--revs", "--local", "--stdout"]);
        pack.stdout(Stdio::from(File::create(&path).context("write", &path)?));
        Self::run_limited(pack, self.stdin_file(revisions.as_bytes())?)?;
        let mut header = [0; PACK_HEADER_BYTES];
        let read = File::open(&path).and_then(|mut pack| pack.read_exact(&mut header));
        read.context("read", &path)?;
        // The header ends with the object count. Skip an empty pack.
        if !header.ends_with(&[0; 4]) {
            let pack = File::open(&path).context("read", &path)?;
            Self::run_limited(on_host(&["index-pack", "--stdin", "--strict"]), pack)?;
        }

        // `index-pack` stores an object under the hash of its content. So an object with a forged
        // id is now missing, and this check fails.
        let check = on_host(&["rev-list", "--objects", "--quiet", "--stdin"]);
        Self::run_limited(check, self.stdin_file(revisions.as_bytes())?).map(drop)
    }
}

/// Removes the scratch repository at `dir`, if there is one.
fn remove_repository(dir: &Path) {
    if let Err(error) = fs::remove_dir_all(dir)
        && error.kind() != io::ErrorKind::NotFound
    {
        warn!(%error, ?dir, "cannot remove the scratch repository");
    }
}

impl Drop for ScratchRepo {
    fn drop(&mut self) {
        remove_repository(&self.dir);
    }
}

#[test]
fn git_runs_with_limited_memory() {
    let scratch = ScratchRepo {
        dir: tempfile::tempdir().unwrap().keep(),
    };
    let ask = "alias.ask=!for _ in $(seq 100); do grep -h 'data size *4294967296' /proc/$PPID/limits && break; sleep 0.1; done";
    assert_ne!(scratch.run_for_line(&["-c", ask, "ask"]).unwrap(), "");
}
