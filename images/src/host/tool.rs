//! Runs a host program with a known environment, and ends it and its children when we die.

use std::collections::VecDeque;
use std::env;
use std::ffi::{OsStr, OsString};
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread;

use crate::error::{At, printable};
use crate::{Error, Result};

/// How much of a failed program's output its error quotes.
const QUOTED_LINES: usize = 16;
const QUOTED_LINE_BYTES: usize = 240;

/// All that a program inherits. The rest, such as `PYTHONDONTWRITEBYTECODE`, `SOURCE_DATE_EPOCH` or
/// `CFLAGS`, would change what it makes.
const INHERITED: [&str; 8] = [
    "HOME",
    "APT_CONFIG",
    "http_proxy",
    "https_proxy",
    "no_proxy",
    "XDG_CACHE_HOME",
    "CCACHE_DIR",
    "TERM",
];

/// Leads the program's process group, and ends it when its input closes. An interrupt comes first
/// so that `fakeroot` stops its daemon, which has left the group.
const WATCHDOG: &str = "trap '' INT; read -r _; kill -INT 0; sleep 1; kill -KILL 0";

pub(crate) struct Tool {
    name: String,
    command: Command,
}

impl Tool {
    pub fn new(program: &str) -> Self {
        Self::wrapped(&[], program)
    }

    /// Runs `program` as the last argument of `wrapper`.
    pub fn wrapped(wrapper: &[&str], program: &str) -> Self {
        let words = [wrapper, &[program]].concat();
        let mut command = Command::new(words[0]);
        command
            .args(&words[1..])
            .env_clear()
            .env("LANG", "C.UTF-8")
            .stdin(Stdio::null());
        command.envs(
            INHERITED
                .iter()
                .filter_map(|name| Some((name, env::var_os(name)?))),
        );
        command.env("PATH", search_path());
        Self {
            name: program.into(),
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

    pub fn in_dir(mut self, dir: &Path) -> Self {
        self.command.current_dir(dir);
        self
    }

    /// Returns the standard output. A failure quotes the end of the standard error.
    pub fn run(mut self) -> Result<String> {
        let program = Path::new(&self.name);
        let watchdog = Watchdog::start().at("run", Path::new("/bin/sh"))?;
        self.command.process_group(watchdog.0.id().cast_signed());
        let mut child = self
            .command
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .at("run", program)?;
        let (stdout, stderr) = (child.stdout.take(), child.stderr.take());
        let (output, complaints) = thread::scope(|scope| {
            let complaints = scope.spawn(|| stderr.map(last_lines));
            let output = stdout.map(io::read_to_string).transpose();
            (output, complaints.join().ok().flatten().unwrap_or_default())
        });
        let status = child.wait().at("run", program)?;
        if !status.success() {
            return Err(Error::Tool {
                program: self.name,
                status,
                output: complaints,
            });
        }
        Ok(output
            .at("read the output of", program)?
            .unwrap_or_default())
    }
}

pub(super) fn search_path() -> OsString {
    system_first(&env::var_os("PATH").unwrap_or_default())
}

/// The user's own directories may lead into a workspace, where a guest could plant a program. So they
/// come after the system's, and relative ones go.
pub(super) fn system_first(path: &OsStr) -> OsString {
    let system = ["/usr/sbin", "/usr/bin", "/sbin", "/bin"].map(PathBuf::from);
    let mut dirs: Vec<_> = env::split_paths(path)
        .filter(|dir| dir.is_absolute())
        .chain(system)
        .collect();
    let is_system = |dir: &Path| {
        [
            "/usr/lib",
            "/usr/local/bin",
            "/usr/local/sbin",
            "/usr/sbin",
            "/usr/bin",
            "/sbin",
            "/bin",
        ]
        .iter()
        .any(|top| dir.starts_with(top))
    };
    dirs.sort_by_key(|dir| !is_system(dir));
    env::join_paths(dirs).unwrap_or_default()
}

fn last_lines(output: impl Read) -> String {
    let mut lines = VecDeque::new();
    for mut line in BufReader::new(output)
        .split(b'\n')
        .map_while(io::Result::ok)
    {
        line.truncate(QUOTED_LINE_BYTES);
        if lines.len() == QUOTED_LINES {
            lines.pop_front();
        }
        lines.push_back(format!(
            "  {}",
            printable(String::from_utf8_lossy(&line).trim_end())
        ));
    }
    Vec::from(lines).join("\n")
}

struct Watchdog(Child);

impl Watchdog {
    fn start() -> io::Result<Self> {
        let mut shell = Command::new("/bin/sh");
        shell
            .args(["-c", WATCHDOG])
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
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
