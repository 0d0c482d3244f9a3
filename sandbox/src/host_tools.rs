//! Runs programs such as npm and git on the host, so that no file in the workspace affects them.
//!
//! A guest can write an `.npmrc`, a `.cargo/config.toml` or a virtual environment's `pip`. So the
//! tools run in an empty directory, and get no variable that refers to the workspace.

use std::collections::BTreeMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use belljar_supervisor::{Dirs, Error, Result, Staging, files, real_path};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use tracing::debug;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_OUTPUT_BYTES: u64 = 4 << 20;

/// The result of running a tool. The error is a message for the user, and quotes no output.
pub(crate) type ToolResult<T> = Result<T, String>;

/// The directory and the variables with which programs such as npm and git are run.
pub(crate) struct HostTools {
    pub home: PathBuf,
    pub variables: BTreeMap<OsString, OsString>,
    /// The tools' empty working directory. It is in the state directory, because the tools also
    /// read the directories above it, and anyone can write to `/tmp`.
    pub directory: Staging,
    /// How long one command may take.
    pub timeout: Duration,
    /// The directory that a guest may have written.
    workspace: Option<PathBuf>,
}

/// What a tool that ran to its end printed.
pub(crate) struct Output {
    pub succeeded: bool,
    pub stdout: String,
    pub stderr: String,
}

impl HostTools {
    /// Creates a temporary working directory, which is deleted on drop. The tools get this
    /// process's variables, without those that refer to `workspace`.
    pub fn new(dirs: &Dirs, workspace: &Path) -> Result<Self> {
        let parent = dirs.private_dir("scratch")?;
        let directory = Staging::new(&parent).map_err(Error::file("write to", &parent))?;
        // The home directory cannot be a sandbox's workspace, but `policy show` may be run there.
        // No guest has written to it, so no variable is removed then.
        let workspace = (!real_path(&dirs.home).starts_with(workspace)).then_some(workspace);
        let variables = without_workspace(env::vars_os().collect(), workspace);
        Ok(Self {
            home: dirs.home.clone(),
            variables,
            directory,
            timeout: DEFAULT_TIMEOUT,
            workspace: workspace.map(Into::into),
        })
    }

    /// Returns the value of one of the tools' variables, unless it is empty.
    pub fn variable(&self, name: &str) -> Option<&OsStr> {
        self.variables
            .get(OsStr::new(name))
            .map(OsString::as_os_str)
            .filter(|value| !value.is_empty())
    }

    /// Returns the value of one of the tools' variables, unless it is empty or not UTF-8.
    pub fn text(&self, name: &str) -> Option<String> {
        Some(self.variable(name)?.to_str()?.into())
    }

    /// Returns the directories of the tools' `PATH`.
    pub fn search_path(&self) -> Vec<PathBuf> {
        let path = self.variable("PATH");
        path.into_iter().flat_map(env::split_paths).collect()
    }

    /// Returns whether `program` is on the tools' `PATH`.
    pub fn has(&self, program: &str) -> bool {
        let mut directories = self.search_path().into_iter();
        directories.any(|directory| directory.join(program).is_file())
    }

    /// Returns the user's `XDG_CONFIG_HOME`.
    pub fn config_home(&self) -> PathBuf {
        let named = self.variable("XDG_CONFIG_HOME").map(PathBuf::from);
        named.unwrap_or_else(|| self.home.join(".config"))
    }

    /// Returns the text of a tool's configuration file, which is empty if there is no file. Fails
    /// for a file that leads into the workspace, where a guest could choose its content.
    pub fn read_settings(&self, path: &Path) -> ToolResult<String> {
        let path = self.directory.path().join(path);
        // `/dev/null` is how users turn a file off.
        let Some(real) = path.canonicalize().ok().filter(|it| it.is_file()) else {
            return Ok(String::new());
        };
        if self
            .workspace
            .as_ref()
            .is_some_and(|it| real.starts_with(it))
        {
            return Err(format!(
                "{path:?} is in the workspace, which guests can write"
            ));
        }
        let bytes = files::open_regular(&real)
            .and_then(|file| files::read_with_limit(file, MAX_OUTPUT_BYTES))
            .map_err(|error| format!("cannot read {path:?}: {error}"))?;
        // This follows a byte order mark, if there is one.
        Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
    }

    /// Returns a command for `words`, with the tools' directory and variables.
    pub fn command(&self, words: &[&str]) -> Command {
        let mut command = Command::new(words[0]);
        command
            .args(&words[1..])
            .current_dir(self.directory.path())
            .env_clear()
            .envs(&self.variables);
        // These ask for English, uncoloured and unwrapped output, and turn update checks off.
        command.envs([
            ("LC_ALL", "C.UTF-8"),
            ("COLUMNS", "2000"),
            ("NO_COLOR", "1"),
            ("GOTOOLCHAIN", "local"),
            ("NPM_CONFIG_UPDATE_NOTIFIER", "false"),
            ("PIP_DISABLE_PIP_VERSION_CHECK", "1"),
            ("RUSTUP_AUTO_INSTALL", "0"),
        ]);
        command
    }

    /// Runs a command and returns its standard output. Fails unless the command succeeds.
    pub fn stdout(&self, words: &[&str]) -> ToolResult<String> {
        let output = self.run(self.command(words))?;
        // The error leaves out stderr, which can quote a line with a token in it.
        if output.succeeded {
            Ok(output.stdout)
        } else {
            Err(format!("`{}` fails on the host", words.join(" ")))
        }
    }

    /// Runs `command` to its end, with no input, and returns up to 4 MiB of each output. Fails if
    /// the command cannot be started or times out, but not because of its exit code.
    pub fn run(&self, mut command: Command) -> ToolResult<Output> {
        let started = Instant::now();
        let result = self.run_with_timeout(&mut command);
        let elapsed = started.elapsed();
        let program = command.get_program().display();
        match &result {
            Ok(output) => {
                debug!(%program, ?elapsed, succeeded = output.succeeded, "ran a program on the host")
            }
            Err(error) => debug!(%program, ?elapsed, %error, "cannot run a program on the host"),
        }
        result.map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => format!("the host has no `{program}` to ask"),
            _ => format!("cannot run `{program}` on the host: {error}"),
        })
    }

    /// Runs `command` with its output in temporary files, and kills it at the timeout.
    fn run_with_timeout(&self, command: &mut Command) -> io::Result<Output> {
        let mut stdout = tempfile::tempfile_in(self.directory.path())?;
        let mut stderr = tempfile::tempfile_in(self.directory.path())?;
        let mut child = command
            .stdin(Stdio::null())
            .stdout(stdout.try_clone()?)
            .stderr(stderr.try_clone()?)
            .spawn()?;

        // A pidfd becomes readable when its process exits.
        let ready = pidfd_open(Pid::from_child(&child), PidfdFlags::empty()).and_then(|process| {
            let timeout = Timespec::try_from(self.timeout).ok();
            rustix::io::retry_on_intr(|| {
                poll(
                    &mut [PollFd::new(&process, PollFlags::IN)],
                    timeout.as_ref(),
                )
            })
        });
        if ready != Ok(1) {
            child.kill()?;
            child.wait()?;
            return Err(ready.map_or_else(Into::into, |_| io::ErrorKind::TimedOut.into()));
        }

        let read_back = |file: &mut std::fs::File| {
            file.rewind()?;
            io::read_to_string(file.take(MAX_OUTPUT_BYTES))
        };
        Ok(Output {
            succeeded: child.wait()?.success(),
            stdout: read_back(&mut stdout)?,
            stderr: read_back(&mut stderr)?,
        })
    }
}

/// Removes the entries of `PATH` that are relative or in `workspace`, and each other variable that
/// names a path in `workspace`. Under `npm run`, also removes every `npm_config_*`. Without a
/// `workspace`, removes nothing.
fn without_workspace(
    mut variables: BTreeMap<OsString, OsString>,
    workspace: Option<&Path>,
) -> BTreeMap<OsString, OsString> {
    let Some(workspace) = workspace else {
        return variables;
    };
    let is_in_workspace = |path: &Path| {
        path.is_absolute()
            && path
                .ancestors()
                .any(|ancestor| real_path(ancestor).starts_with(workspace))
    };
    if let Some(search) = variables.get_mut(OsStr::new("PATH")) {
        let outside =
            env::split_paths(search).filter(|path| path.is_absolute() && !is_in_workspace(path));
        // This cannot fail, because no entry of a split path contains the separator.
        *search = env::join_paths(outside).unwrap_or_default();
    }

    // `npm run` exports the project's own settings as `npm_config_*`.
    let under_npm = variables.contains_key(OsStr::new("npm_execpath"));
    variables.retain(|name, value| {
        let value = value.to_string_lossy();
        let mut words = value.split([':', ' ', '=']).chain(value.split(':'));
        !(words.any(|word| is_in_workspace(Path::new(word)))
            || under_npm && name.as_encoded_bytes().starts_with(b"npm_config_"))
    });
    variables
}
