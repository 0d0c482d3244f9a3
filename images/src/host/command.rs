//! Runs a host program with a known environment, and kills it and its children if belljar dies.

use std::collections::VecDeque;
use std::env;
use std::ffi::{OsStr, OsString};
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::Instant;

use tracing::{Span, debug, warn};

use crate::error::{IoContext, printable, redact_urls};
use crate::{Error, Result};

/// How much of a failed program's stderr is quoted in the error.
const MAX_STDERR_LINES: usize = 16;
const MAX_STDERR_LINE_BYTES: usize = 240;

/// The only environment variables that a program inherits. Others, such as
/// `PYTHONDONTWRITEBYTECODE`, `SOURCE_DATE_EPOCH` or `CFLAGS`, would change its output.
const INHERITED_VARIABLES: [&str; 8] = [
    "HOME",
    "APT_CONFIG",
    "http_proxy",
    "https_proxy",
    "no_proxy",
    "XDG_CACHE_HOME",
    "CCACHE_DIR",
    "TERM",
];

/// Directories in `PATH` that are in or under one of these count as the system's.
const SYSTEM_DIRS: [&str; 7] = [
    "/usr/lib",
    "/usr/local/bin",
    "/usr/local/sbin",
    "/usr/sbin",
    "/usr/bin",
    "/sbin",
    "/bin",
];

/// Waits for stdin to close, and then kills its own process group. SIGINT is sent first so that
/// `fakeroot` stops its daemon, which has left the group.
const WATCHDOG_SCRIPT: &str = "trap '' INT; read -r _; kill -INT 0; sleep 1; kill -KILL 0";

/// A builder for running a program on the host.
pub(crate) struct HostCommand {
    /// The name for errors and logs, without any wrapper.
    program: String,
    command: Command,
}

impl HostCommand {
    /// Returns a command that runs `program` directly, with the environment that
    /// [`wrapped`](Self::wrapped) describes.
    pub fn new(program: &str) -> Self {
        Self::wrapped(&[], program)
    }

    /// Returns a command that runs `program` through `wrapper`, such as `["unshare", "--mount"]`.
    /// The program gets no stdin, a fixed `LANG`, [`search_path`] as its `PATH`, and only the
    /// [`INHERITED_VARIABLES`].
    pub fn wrapped(wrapper: &[&str], program: &str) -> Self {
        let words = [wrapper, &[program]].concat();
        let mut command = Command::new(words[0]);
        command
            .args(&words[1..])
            .env_clear()
            .env("LANG", "C.UTF-8")
            .stdin(Stdio::null());
        for name in INHERITED_VARIABLES {
            if let Some(value) = env::var_os(name) {
                command.env(name, value);
            }
        }
        command.env("PATH", search_path());
        Self {
            program: program.into(),
            command,
        }
    }

    pub fn arg(mut self, argument: impl AsRef<OsStr>) -> Self {
        self.command.arg(argument);
        self
    }

    pub fn args(mut self, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        self.command.args(arguments);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn current_dir(mut self, dir: &Path) -> Self {
        self.command.current_dir(dir);
        self
    }

    /// Runs the program under a [`Watchdog`], waits for it without a timeout, and returns its
    /// stdout. If the program fails, the error quotes the end of its stderr. Output that is not
    /// UTF-8 is an error too.
    pub fn run(mut self) -> Result<String> {
        let started = Instant::now();
        let program = Path::new(&self.program);
        let watchdog = Watchdog::start().context("run", Path::new("/bin/sh"))?;
        let mut child = self
            .command
            .process_group(watchdog.0.id().cast_signed())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .context("run", program)?;

        // Read both pipes at once, so that the program cannot block on a full one.
        let stdout = child.stdout.take().expect("stdout is piped");
        let stderr = child.stderr.take().expect("stderr is piped");
        let span = Span::current();
        let (output, stderr_tail) = thread::scope(|scope| {
            let stderr_reader = scope.spawn(|| span.in_scope(|| read_tail(stderr)));
            let output = io::read_to_string(stdout);
            // If the thread panicked, the panic has been printed and only the quote is lost.
            (output, stderr_reader.join().unwrap_or_default())
        });

        let status = child.wait().context("run", program)?;
        // The arguments and the output are not logged, because apt's may hold passwords.
        debug!(program = self.program, %status, elapsed = ?started.elapsed(), "ran a host program");
        if !status.success() {
            return Err(Error::Tool {
                program: self.program,
                status,
                output: stderr_tail,
            });
        }
        output.context("read the output of", program)
    }
}

/// Returns the `PATH` that host programs are looked up in.
pub(super) fn search_path() -> OsString {
    system_dirs_first(&env::var_os("PATH").unwrap_or_default())
}

/// Returns `path` with the system's directories added and moved to the front, and without relative
/// directories. The user's directories may be inside a workspace, where a guest could put a
/// program.
pub(super) fn system_dirs_first(path: &OsStr) -> OsString {
    let standard_dirs = ["/usr/sbin", "/usr/bin", "/sbin", "/bin"].map(PathBuf::from);
    let mut dirs: Vec<_> = env::split_paths(path)
        .filter(|dir| dir.is_absolute())
        .chain(standard_dirs)
        .collect();
    let is_system = |dir: &Path| SYSTEM_DIRS.iter().any(|system| dir.starts_with(system));
    dirs.sort_by_key(|dir| !is_system(dir));
    // Joining fails only for a directory with a colon, which `split_paths` never returns.
    env::join_paths(dirs).unwrap_or_default()
}

/// Reads `stderr` to its end, and returns its last lines: redacted, shortened, escaped and
/// indented.
fn read_tail(stderr: impl Read) -> String {
    let mut lines = VecDeque::new();
    for line in BufReader::new(stderr).split(b'\n') {
        let line = match line {
            Ok(line) => line,
            Err(error) => {
                debug!(%error, "cannot read a host program's stderr");
                break;
            }
        };
        let mut line = redact_urls(&String::from_utf8_lossy(&line));
        line.truncate(line.floor_char_boundary(MAX_STDERR_LINE_BYTES));

        if lines.len() == MAX_STDERR_LINES {
            lines.pop_front();
        }
        lines.push_back(format!("  {}", printable(line.trim_end())));
    }
    Vec::from(lines).join("\n")
}

/// A shell that leads a program's process group. The shell's stdin is a pipe that closes if belljar
/// dies, and the shell then kills the group. Dropping the watchdog kills only the shell.
struct Watchdog(Child);

impl Watchdog {
    /// Starts the shell in a new process group, whose id is the shell's process id.
    fn start() -> io::Result<Self> {
        let mut shell = Command::new("/bin/sh");
        shell
            .args(["-c", WATCHDOG_SCRIPT])
            .env_clear()
            .env("PATH", "/usr/bin:/bin")
            .process_group(0);
        shell
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .map(Self)
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        if let Err(error) = self.0.kill() {
            warn!(%error, "cannot kill the watchdog process");
        }
        if let Err(error) = self.0.wait() {
            warn!(%error, "cannot wait for the watchdog process");
        }
    }
}
