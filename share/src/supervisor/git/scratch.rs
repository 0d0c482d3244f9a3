//! Runs the host's git in a repository of our own making.
//!
//! It reads no config but ours, and has no hooks and no checkout. So it runs nothing that the
//! workspace names, and the guest's objects are to it what a fetched pack would be.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::process::{Pid, Resource, Rlimit, prlimit};

use super::index::uses_sha256;
use crate::common::disk::Root;
use crate::error::Context;
use crate::{Error, Result};

/// A pack's signature, version and number of objects.
const PACK_HEADER_BYTES: usize = 12;

/// A few of a guest's objects can stand for billions of files.
const LIMITS: [(Resource, u64); 3] = [
    (Resource::Data, 4 << 30),
    (Resource::Fsize, 64 << 30),
    (Resource::Cpu, 1800),
];

/// Sees the guest's objects and the host's. It is deleted when dropped.
pub(crate) struct Scratch {
    dir: PathBuf,
}

fn is_hex(text: &str, lengths: &[usize]) -> bool {
    lengths.contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Whether a file in `objects` is a loose object or part of a pack. All else there only steers git.
fn holds_objects(inner: &str) -> bool {
    match inner.split_once('/') {
        Some(("pack", name)) => name.ends_with(".pack") || name.ends_with(".idx"),
        Some((start, rest)) => is_hex(start, &[2]) && is_hex(rest, &[38, 62]),
        None => false,
    }
}

impl Scratch {
    /// `git_dir` is the repository's place beneath both `host`, which is at `host_path`, and `held`.
    pub(crate) fn new(
        dir: PathBuf,
        (host, host_path): (&Root, &Path),
        held: &Root,
        git_dir: &Path,
    ) -> Result<Self> {
        let _ = fs::remove_dir_all(&dir);
        let scratch = Self { dir };
        let (dir, objects) = (&scratch.dir, git_dir.join("objects"));
        let fill = || -> io::Result<()> {
            for part in ["refs", "objects/info"] {
                fs::create_dir_all(dir.join(part))?;
            }
            let format = if uses_sha256(host, git_dir) {
                "sha256"
            } else {
                "sha1"
            };
            let config = "[core]\nrepositoryformatversion = 1\nbare = true\n[extensions]\n";
            fs::write(
                dir.join("config"),
                format!("{config}objectformat = {format}\n"),
            )?;
            fs::write(dir.join("HEAD"), "ref: refs/heads/none\n")?;
            fs::write(dir.join("objects/info/alternates"), "../host\n")?;
            if let Some(shallow) = host.text(&git_dir.join("shallow")) {
                fs::write(dir.join("shallow"), shallow)?;
            }
            host.enter(&objects)?;
            symlink(host_path.join(&objects), dir.join("host"))?;
            let own = Root::new(&dir.join("objects"))?;
            held.walk(&objects, |path, meta| {
                let inner = path.strip_prefix(&objects).unwrap_or(path);
                if meta.is_file() && inner.to_str().is_some_and(holds_objects) {
                    own.ensure_dir(crate::common::disk::parent(inner))?;
                    held.link_to(path, &own, inner)?;
                }
                Ok(true)
            })
        };
        fill().context("gather the guest's commits in", dir)?;
        Ok(scratch)
    }

    /// A directory for the caller's own files.
    pub(crate) fn dir(&self) -> &Path {
        &self.dir
    }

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

    /// Input goes through a file, so that neither side can block the other.
    fn input(&self, bytes: &[u8]) -> Result<File> {
        let path = self.dir.join("input");
        let file = fs::write(&path, bytes).and_then(|()| File::open(&path));
        file.context("write", &path)
    }

    fn finish(mut git: Command, input: File) -> Result<Vec<u8>> {
        let git = git.stdin(input).stderr(Stdio::piped());
        let child = git.spawn().map_err(Error::NoGit)?;
        for (resource, most) in LIMITS {
            let (current, maximum) = (Some(most), Some(most));
            // This fails only if git has ended, or if the user's own limit is lower.
            let _ = prlimit(
                Some(Pid::from_child(&child)),
                resource,
                Rlimit { current, maximum },
            );
        }
        let output = child.wait_with_output().map_err(Error::NoGit)?;
        if output.status.success() {
            return Ok(output.stdout);
        }
        Err(Error::Git {
            command: git
                .get_args()
                .next()
                .unwrap_or_default()
                .to_string_lossy()
                .into(),
            message: format!(
                "{} ({})",
                String::from_utf8_lossy(output.stderr.trim_ascii()),
                output.status
            )
            .chars()
            .take(1000)
            .collect(),
        })
    }

    pub(crate) fn run(&self, args: &[&str], input: &[u8]) -> Result<Vec<u8>> {
        Self::finish(self.command(args), self.input(input)?)
    }

    /// Runs a command that prints one line.
    pub(crate) fn line(&self, args: &[&str]) -> Result<String> {
        Ok(String::from_utf8_lossy(self.run(args, &[])?.trim_ascii()).into())
    }

    /// Copies to the host all that `tips` need beyond the host's own `known` ones. Git checks
    /// each object as it would a stranger's.
    pub(crate) fn deliver<'a>(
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
        Self::finish(pack, self.input(revisions.as_bytes())?)?;
        let mut header = [0; PACK_HEADER_BYTES];
        let read = File::open(&path).and_then(|mut pack| pack.read_exact(&mut header));
        read.context("read", &path)?;
        if !header.ends_with(&[0; 4]) {
            let pack = File::open(&path).context("read", &path)?;
            Self::finish(on_host(&["index-pack", "--stdin", "--strict"]), pack)?;
        }
        // An object whose content is not what its name says has arrived under another name.
        let check = on_host(&["rev-list", "--objects", "--quiet", "--stdin"]);
        Self::finish(check, self.input(revisions.as_bytes())?).map(drop)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.dir);
    }
}

#[test]
fn git_runs_with_limited_memory() {
    let scratch = Scratch {
        dir: tempfile::tempdir().unwrap().keep(),
    };
    let ask = "alias.ask=!for _ in $(seq 100); do grep -h 'data size *4294967296' /proc/$PPID/limits && break; sleep 0.1; done";
    assert_ne!(scratch.line(&["-c", ask, "ask"]).unwrap(), "");
}
