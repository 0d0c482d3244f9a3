//! Temporary directories for one test, and commands that run in them.
//!
//! The workspace is the project's directory, which a guest sees. It is called `project`, and sits
//! next to `home` and `state`, so scripts reach those as `../home` and `../state`.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::{TestCommand, scaled_timeout, tools};

/// One test's private home, state directory and workspace. All tests share the cache. Dropping this
/// deletes the directories.
pub struct Scratch {
    root: TempDir,
    /// The directory that belljar is run in.
    pub workspace: PathBuf,
    /// `HOME`, which holds the user's configuration in `.config`.
    pub home: PathBuf,
    /// `XDG_STATE_HOME`.
    pub state: PathBuf,
}

impl Default for Scratch {
    fn default() -> Self {
        Self::new()
    }
}

impl Scratch {
    /// Creates the empty directories.
    pub fn new() -> Self {
        let root = TempDir::with_prefix("belljar-test-").unwrap();
        let [workspace, home, state] =
            ["project", "home", "state"].map(|name| root.path().join(name));
        for directory in [&workspace, &home, &state] {
            fs::create_dir(directory).unwrap();
        }
        Self {
            root,
            workspace,
            home,
            state,
        }
    }

    /// Returns the path of `name` next to the workspace, where a guest cannot see it.
    pub fn outside(&self, name: impl AsRef<Path>) -> PathBuf {
        self.root.path().join(name)
    }

    /// Writes a file, creates its parents, and returns its path. A relative path is in the
    /// workspace.
    pub fn write(&self, path: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.workspace.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, contents).unwrap();
        path
    }

    /// Reads a file. A relative path is in the workspace.
    #[track_caller]
    pub fn read(&self, path: impl AsRef<Path>) -> String {
        let path = self.workspace.join(path);
        fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
    }

    /// Returns a command that runs `program` on the host, in the workspace. Of the real user's
    /// environment it gets only `PATH` and the cache directory. Its home and state directories are
    /// this test's, and belljar's boot timeout is a scaled two minutes.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command
            .current_dir(&self.workspace)
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap());
        command
            .env("HOME", &self.home)
            .env("XDG_STATE_HOME", &self.state)
            .env("XDG_CACHE_HOME", tools::cache_home());
        command.env(
            "BELLJAR_BOOT_TIMEOUT",
            format!("{}s", scaled_timeout(120).as_secs()),
        );
        command
    }

    /// Runs a shell script on the host, in the workspace. Asserts success and returns its stdout.
    #[track_caller]
    pub fn host(&self, script: &str) -> String {
        TestCommand::from(self.command("sh"))
            .args(["-ec", script])
            .output()
            .success()
    }

    /// Returns the command `belljar ARGUMENTS`.
    pub fn belljar(&self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> TestCommand {
        TestCommand::from(self.command(tools::binary())).args(arguments)
    }

    /// Returns `belljar run` on the back end under test (`BELLJAR_TEST_VMM`). The caller adds
    /// options, and then a command.
    pub fn run(&self) -> TestCommand {
        self.belljar(["run", "--vmm", &tools::vmm()])
    }

    /// Runs a shell script in a new sandbox. Asserts success and returns its stdout.
    #[track_caller]
    pub fn guest(&self, script: &str) -> String {
        self.run().sh(script).output().success()
    }

    /// Returns the output of `belljar ls --json`.
    pub fn sandboxes(&self) -> Vec<serde_json::Value> {
        serde_json::from_str(&self.belljar(["ls", "--json"]).output().success()).unwrap()
    }

    /// Returns the state directory of the sandbox called `name`.
    pub fn sandbox_dir(&self, name: &str) -> PathBuf {
        self.state.join("belljar/sandboxes").join(name)
    }
}
