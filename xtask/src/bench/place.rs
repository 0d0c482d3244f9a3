//! Where a row runs its sandboxes, so that the user's own policy and sandboxes stay out of it.

use std::ffi::OsStr;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use tempfile::TempDir;

use super::Kit;
use crate::paths::cache_home;
use crate::process::capture_stdout;

pub struct Place<'a> {
    kit: &'a Kit,
    pub root: TempDir,
    pub workspace: PathBuf,
}

impl<'a> Place<'a> {
    /// It lies beside the cache, since `/tmp` may be in memory.
    pub fn new(kit: &'a Kit) -> Result<Self> {
        let root = TempDir::with_prefix_in("belljar-bench-", cache_home()?)?;
        let workspace = root.path().join("workspace");
        fs::create_dir(&workspace)?;
        Ok(Self {
            kit,
            root,
            workspace,
        })
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> Result<()> {
        let path = self.workspace.join(name);
        fs::create_dir_all(path.with_file_name(""))?;
        Ok(fs::write(path, contents)?)
    }

    /// `program`, in the workspace.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.workspace);
        command.envs(["XDG_STATE_HOME", "XDG_CONFIG_HOME"].map(|name| (name, self.root.path())));
        command.env("BELLJAR_BOOT_TIMEOUT", "10m");
        command.envs(
            self.kit
                .firecracker
                .iter()
                .map(|path| ("BELLJAR_FIRECRACKER", path)),
        );
        command
    }

    /// Runs a shell script on the host, in the workspace.
    pub fn host(&self, script: &str) -> Result<String> {
        capture_stdout(self.command("sh").args(["-ec", script]))
    }

    /// `belljar`, with these words.
    pub fn belljar(&self, words: &str) -> Command {
        let mut belljar = self.command(&self.kit.belljar);
        belljar.args(words.split_whitespace());
        belljar
    }

    /// `belljar run` on the tuned kernel, with these further words.
    pub fn run(&self, words: &str) -> Command {
        self.belljar(&format!("run -q --kernel tuned {words}"))
    }
}
