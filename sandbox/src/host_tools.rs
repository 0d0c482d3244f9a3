//! Runs a package manager on the host so that nothing in the workspace has a say.
//!
//! A guest can write an `.npmrc`, a `.cargo/config.toml` or a virtual environment's `pip`. So the
//! tools run in an empty directory, and no variable that leads into the workspace is passed on.

use std::collections::BTreeMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use belljar_supervisor::{Dirs, Error, Result, Staging, real_path};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

const DEADLINE: Duration = Duration::from_secs(60);
const MAX_OUTPUT_BYTES: u64 = 4 << 20;

/// What a program on the host printed, or why it could not be asked.
pub(crate) type Answer<T> = Result<T, String>;

/// The directory and the variables with which programs such as npm and git are run.
pub(crate) struct HostTools {
    pub home: PathBuf,
    pub variables: BTreeMap<OsString, OsString>,
    /// In the state directory, since these tools also read the directories above, and anyone can
    /// write to those above a temporary one.
    pub directory: Staging,
    /// How long one command may take.
    pub deadline: Duration,
}

pub(crate) struct Output {
    pub succeeded: bool,
    pub stdout: String,
    pub stderr: String,
}

impl HostTools {
    pub fn new(dirs: &Dirs, workspace: &Path) -> Result<Self> {
        let parent = dirs.private("scratch")?;
        let directory = Staging::new(&parent).map_err(Error::file("write to", &parent))?;
        // The home directory cannot be a sandbox's workspace, but `policy show` may be run there.
        let workspace = (!real_path(&dirs.home).starts_with(workspace)).then_some(workspace);
        let variables = without_workspace(env::vars_os().collect(), workspace);
        Ok(Self {
            home: dirs.home.clone(),
            variables,
            directory,
            deadline: DEADLINE,
        })
    }

    pub fn variable(&self, name: &str) -> Option<&OsStr> {
        self.variables
            .get(OsStr::new(name))
            .map(OsString::as_os_str)
            .filter(|value| !value.is_empty())
    }

    pub fn command(&self, words: &[&str]) -> Command {
        let mut command = Command::new(words[0]);
        command
            .args(&words[1..])
            .current_dir(self.directory.path())
            .env_clear()
            .envs(&self.variables);
        // Plain messages, on one line, and no looking for updates.
        command.envs([
            ("LC_ALL", "C.UTF-8"),
            ("COLUMNS", "2000"),
            ("NO_COLOR", "1"),
            ("NPM_CONFIG_UPDATE_NOTIFIER", "false"),
            ("PIP_DISABLE_PIP_VERSION_CHECK", "1"),
            ("RUSTUP_AUTO_INSTALL", "0"),
        ]);
        command
    }

    /// The standard output of a command that has to succeed.
    pub fn ask(&self, words: &[&str]) -> Answer<String> {
        let output = self.run(self.command(words))?;
        // Its messages are not passed on: they can quote a line with a token in it.
        if output.succeeded {
            Ok(output.stdout)
        } else {
            Err(format!("`{}` fails on the host", words.join(" ")))
        }
    }

    pub fn run(&self, mut command: Command) -> Answer<Output> {
        self.wait_for(&mut command).map_err(|error| {
            let program = command.get_program().display();
            match error.kind() {
                io::ErrorKind::NotFound => format!("the host has no `{program}` to ask"),
                _ => format!("cannot run `{program}` on the host: {error}"),
            }
        })
    }

    fn wait_for(&self, command: &mut Command) -> io::Result<Output> {
        let [mut stdout, mut stderr] = [
            tempfile::tempfile_in(self.directory.path())?,
            tempfile::tempfile_in(self.directory.path())?,
        ];
        let mut child = command
            .stdin(Stdio::null())
            .stdout(stdout.try_clone()?)
            .stderr(stderr.try_clone()?)
            .spawn()?;
        let ended = pidfd_open(Pid::from_child(&child), PidfdFlags::empty()).and_then(|process| {
            let deadline = Timespec::try_from(self.deadline).ok();
            rustix::io::retry_on_intr(|| {
                poll(
                    &mut [PollFd::new(&process, PollFlags::IN)],
                    deadline.as_ref(),
                )
            })
        });
        if ended != Ok(1) {
            child.kill()?;
            child.wait()?;
            return Err(ended.map_or_else(Into::into, |_| io::ErrorKind::TimedOut.into()));
        }
        let text = |file: &mut std::fs::File| {
            file.rewind()?;
            io::read_to_string(file.take(MAX_OUTPUT_BYTES))
        };
        Ok(Output {
            succeeded: child.wait()?.success(),
            stdout: text(&mut stdout)?,
            stderr: text(&mut stderr)?,
        })
    }
}

fn without_workspace(
    mut variables: BTreeMap<OsString, OsString>,
    workspace: Option<&Path>,
) -> BTreeMap<OsString, OsString> {
    let Some(workspace) = workspace else {
        return variables;
    };
    let leads_in = |path: &Path| {
        path.is_absolute()
            && path
                .ancestors()
                .any(|step| real_path(step).starts_with(workspace))
    };
    if let Some(search) = variables.get_mut(OsStr::new("PATH")) {
        let outside = env::split_paths(search).filter(|path| path.is_absolute() && !leads_in(path));
        *search = env::join_paths(outside).unwrap_or_default();
    }
    // `npm run` exports the project's own settings under these names.
    let under_npm = variables.contains_key(OsStr::new("npm_execpath"));
    variables.retain(|name, value| {
        let value = value.to_string_lossy();
        let mut words = value.split([':', ' ', '=']).chain(value.split(':'));
        !(words.any(|word| leads_in(Path::new(word)))
            || under_npm && name.as_encoded_bytes().starts_with(b"npm_config_"))
    });
    variables
}
