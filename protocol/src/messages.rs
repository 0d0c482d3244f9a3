//! The message types.

use std::ffi::OsString;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

/// Names a call, a stream, a listener or a process. The host hands these out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Id(pub u64);

/// The first message on a connection, which says what it is for.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Open {
    /// The control connection. Opening it says that the guest is ready.
    Control {
        /// The agent's [`VERSION`](crate::VERSION).
        version: u32,
    },
    /// A stream that a [`Request`] asked for.
    Stream(Id),
    /// A connection to the listener of a [`Request::Listen`].
    Accepted(Id),
    /// A program's outbound TCP connection.
    Egress {
        /// The name that the program looked up, or else the address that it dialled.
        host: String,
        /// The port that it dialled.
        port: u16,
    },
}

/// A request, and the id that its answer will carry.
#[derive(Debug, Serialize, Deserialize)]
pub struct Call {
    /// Unique among this sandbox's calls.
    pub id: Id,
    /// What to do.
    pub request: Request,
}

/// What the host can ask of the agent.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Turns a ready guest into this sandbox. It comes once, before all others.
    Setup(Setup),
    /// Starts a process, and is answered once it runs.
    Exec(Exec),
    /// Is answered with [`Outcome::Exited`] when the process has ended.
    Wait(Id),
    /// Sends a signal to the process's group.
    Signal(Id, i32),
    /// Resizes the process's terminal.
    Resize(Id, WindowSize),
    /// Moves the clock forward to this time, if it has fallen behind.
    Clock(SystemTime),
    /// Looks up again the paths that changed on the host, and raises file events for them.
    Touch(Vec<OsString>),
    /// Drops what is cached of every name in the shares, since the host has lost count of its edits.
    ForgetNames,
    /// Joins a stream to a port on the guest's loopback.
    Connect {
        /// The port.
        port: u16,
        /// The stream to open.
        stream: Id,
    },
    /// Listens in the guest, and opens an [`Open::Accepted`] for each connection.
    Listen(Id, ListenAddress),
    /// Takes a [`tree`](crate::tree) from a stream, and gives it to the default user.
    CopyIn {
        /// Its path, or the directory to put it in.
        target: OsString,
        /// Its name in such a directory.
        name: OsString,
        /// The stream to open.
        stream: Id,
    },
    /// Sends a [`tree`](crate::tree) on a stream.
    CopyOut {
        /// Its path.
        source: OsString,
        /// The stream to open.
        stream: Id,
    },
    /// Ends every process, so that all that they wrote is on the host.
    Quiesce {
        /// Whether the disk will be used again, and so has to be flushed.
        keep_disk: bool,
    },
    /// Powers off. Its only answer is the machine's end.
    PowerOff,
    /// Ends a build step's processes, and sends their changes on this stream, as an OCI layer's tar.
    ExportLayer(Id),
}

/// All that makes one sandbox differ from another.
#[derive(Debug, Serialize, Deserialize)]
pub struct Setup {
    /// Random bytes, which part this guest's generator from those of its template's other guests.
    pub seed: [u8; 32],
    /// The host's time.
    pub clock: SystemTime,
    /// The guest's host name.
    pub hostname: String,
    /// The default user, as `USER[:GROUP]` by name or number.
    pub user: String,
    /// The shares, in mounting order.
    pub mounts: Vec<Mount>,
    /// The proxy's root certificate.
    pub ca_pem: String,
    /// Files to write once the shares are mounted.
    pub files: Vec<GuestFile>,
    /// The environment that every process starts from. Later entries win.
    pub env: Vec<(OsString, OsString)>,
    /// What the sandbox is for.
    pub purpose: Purpose,
    /// How much the guest agent logs from now on. Until then it logs warnings and errors.
    pub log_level: LogLevel,
}

/// The most verbose level that the guest agent logs to the serial console.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LogLevel {
    /// Nothing.
    Off,
    /// Failures that end the sandbox.
    Error,
    /// Also all other failures.
    Warn,
    /// Also the total time of the set-up.
    Info,
    /// Also each step of the set-up, and failures of single connections.
    Debug,
    /// Also each request.
    Trace,
}

impl LogLevel {
    /// Returns the level that is displayed as `name`, such as a `LevelFilter` of the `tracing`
    /// crate. An unknown name means [`Off`](Self::Off).
    pub fn from_name(name: impl ToString) -> Self {
        match name.to_string().to_ascii_lowercase().as_str() {
            "error" => Self::Error,
            "warn" => Self::Warn,
            "info" => Self::Info,
            "debug" => Self::Debug,
            "trace" => Self::Trace,
            _ => Self::Off,
        }
    }
}

/// What a sandbox is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purpose {
    /// The user's commands.
    Commands {
        /// Whether they get a Docker engine, which the image has to have.
        docker: bool,
    },
    /// One step of a build, whose changes become a layer.
    Step,
}

/// One entry of the file server's root, and its place in the guest.
#[derive(Debug, Serialize, Deserialize)]
pub struct Mount {
    /// The entry's name.
    pub name: String,
    /// An absolute path.
    pub target: OsString,
    /// Only spares programs a surprise: the host enforces it.
    pub readonly: bool,
}

/// A file that replaces whatever has its name.
#[derive(Debug, Serialize, Deserialize)]
pub struct GuestFile {
    /// Absolute, for a file that all can read, or `~/…` for one private to the default user.
    pub path: String,
    /// What it holds. A script, which begins with `#!`, is made executable.
    pub contents: Vec<u8>,
}

/// A process to start.
#[derive(Debug, Serialize, Deserialize)]
pub struct Exec {
    /// Names the process in later requests.
    pub process: Id,
    /// The program and its arguments.
    pub argv: Vec<OsString>,
    /// Added to the sandbox's environment.
    pub env: Vec<(OsString, OsString)>,
    /// The working directory.
    pub dir: OsString,
    /// Replaces the default user.
    pub user: Option<String>,
    /// Makes standard input and output a terminal of this size.
    pub terminal: Option<WindowSize>,
    /// The stream for standard input.
    pub stdin: Id,
    /// The stream for standard output.
    pub stdout: Id,
    /// The stream for standard error. Without one, errors go where output goes.
    pub stderr: Option<Id>,
}

/// The size of a terminal, in characters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WindowSize {
    /// Its height.
    pub rows: u16,
    /// Its width.
    pub columns: u16,
}

/// Where the agent can listen.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ListenAddress {
    /// A TCP port on the loopback.
    Port(u16),
    /// A Unix socket at this path.
    Socket(String),
}

/// The end of a [`Call`].
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Answer {
    /// The call's id.
    pub id: Id,
    /// How it went.
    pub outcome: Outcome,
}

/// How a request went. The texts are the guest's, and so not to be trusted.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    /// It was carried out.
    Done,
    /// The process ended.
    Exited(ExitStatus),
    /// The program does not exist.
    NotFound,
    /// The program exists, but cannot be run for this reason.
    NotExecutable(String),
    /// Anything else went wrong.
    Failed(String),
}

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ExitStatus {
    /// It exited with this code.
    Code(u8),
    /// This signal ended it.
    Signal(u8),
    /// The guest's kernel killed it for lack of memory.
    OutOfMemory,
}

impl ExitStatus {
    /// The status as a shell reports it: the code, or 128 plus the signal.
    pub fn code(self) -> u8 {
        const SIGKILL: u8 = 9;
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => signal.saturating_add(128),
            Self::OutOfMemory => 128 + SIGKILL,
        }
    }
}
