//! A temporary directory for one benchmark's sandboxes, which keeps the user's own policy and
//! sandboxes out of the benchmark.

use std::ffi::OsStr;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use tempfile::TempDir;

use super::Programs;
use crate::paths::cache_home;
use crate::process::capture_stdout;

pub struct BenchDir<'a> {
    programs: &'a Programs,
    pub root: TempDir,
    pub workspace: PathBuf,
}

impl<'a> BenchDir<'a> {
    /// Creates the directory, with an empty workspace in it, in the user's cache directory, because
    /// `/tmp` may be in memory. Dropping the value removes the directory.
    pub fn new(programs: &'a Programs) -> Result<Self> {
        let root = TempDir::with_prefix_in("belljar-bench-", cache_home()?)?;
        let workspace = root.path().join("workspace");
        fs::create_dir(&workspace)?;
        Ok(Self {
            programs,
            root,
            workspace,
        })
    }

    /// Writes a file in the workspace, and creates its parent directories.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> Result<()> {
        let path = self.workspace.join(name);
        fs::create_dir_all(path.with_file_name(""))?;
        Ok(fs::write(path, contents)?)
    }

    /// Returns a command that runs `program` in the workspace, with private state and
    /// configuration.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.workspace);
        command.envs(["XDG_STATE_HOME", "XDG_CONFIG_HOME"].map(|name| (name, self.root.path())));
        command.env("BELLJAR_BOOT_TIMEOUT", "10m");
        if let Some(path) = &self.programs.firecracker {
            command.env("BELLJAR_FIRECRACKER", path);
        }
        command
    }

    /// Runs a shell script on the host, in the workspace, and returns its stdout.
    pub fn run_on_host(&self, script: &str) -> Result<String> {
        capture_stdout(self.command("sh").args(["-ec", script]))
    }

    /// Returns the command `belljar WORDS`. `words` is split at whitespace.
    pub fn belljar(&self, words: &str) -> Command {
        let mut belljar = self.command(&self.programs.belljar);
        belljar.args(words.split_whitespace());
        belljar
    }

    /// Returns the command `belljar run -q WORDS`, with the tuned kernel, without starting it.
    pub fn belljar_run(&self, words: &str) -> Command {
        self.belljar(&format!("run -q --kernel tuned {words}"))
    }
}
