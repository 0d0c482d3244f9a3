//! The messages between the host and the guest agent. The crate's opening comment shows their
//! order.
//!
//! A share is a directory or file of the host that is mounted in the guest. A build step is one
//! command of an image build, which runs in a sandbox of its own.

use std::ffi::OsString;
use std::net::Ipv4Addr;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

/// Identifies a call, a stream, a listener or a process. The host allocates every id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Id(pub u64);

/// The first message on a connection, which says what the connection is for.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Open {
    /// The control connection. Opening it tells the host that the guest has booted.
    Control {
        /// The guest agent's [`VERSION`](crate::VERSION).
        version: u32,
    },
    /// A stream that a [`Request`] asked for.
    Stream(Id),
    /// A connection that was accepted by the listener of a [`Request::Listen`].
    Accepted(Id),
    /// A program's outbound TCP connection.
    Egress {
        /// The name that the program looked up, or else the address that it connected to.
        host: String,
        /// The port that the program connected to.
        port: u16,
    },
    /// A program's DNS query for records other than addresses. The host sends a name server's reply
    /// on the stream, or nothing if its policy forbids the query. It aborts the stream if it fails.
    Lookup {
        /// The name in the query.
        name: String,
        /// The number of the records' type, such as 33 for SRV.
        record_type: u16,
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

/// What the host can ask the guest agent to do.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Configures a booted guest for one sandbox. This is sent once, before any other request.
    Setup(Setup),
    /// Starts a process. The answer comes once the process is running.
    Exec(Exec),
    /// Waits for a process to end, and then forgets its id. The answer is [`Outcome::Exited`].
    Wait(Id),
    /// Sends a signal to the process's group.
    Signal(Id, i32),
    /// Resizes the process's terminal.
    Resize(Id, WindowSize),
    /// Reads the guest's clock. The answer is [`Outcome::Clock`].
    ReadClock,
    /// Moves the guest's clock forward by this many nanoseconds, which may be negative. A small
    /// change is spread over a few seconds, and the answer comes when it is complete.
    AdjustClock(i64),
    /// Refreshes the guest's cache for the host's changes, and [replays](crate::replay) them.
    NotifyChanged(Vec<crate::replay::HostChange>),
    /// Invalidates every cached directory entry in the shares. The host sends this when it does
    /// not know which paths changed.
    InvalidateCache,
    /// Connects a stream to a TCP port on the guest's loopback.
    Connect {
        /// The port.
        port: u16,
        /// The stream to open.
        stream: Id,
    },
    /// Listens in the guest, and opens an [`Open::Accepted`] for each connection.
    Listen(Id, ListenAddress),
    /// Receives a [`tree`](crate::tree) from a stream, and makes the default user its owner.
    CopyIn {
        /// The path to create, or an existing directory to put the tree in.
        target: OsString,
        /// The tree's name, if `target` is an existing directory.
        name: OsString,
        /// The stream to open.
        stream: Id,
    },
    /// Sends a [`tree`](crate::tree) on a stream.
    CopyOut {
        /// The path of the file or directory to send.
        source: OsString,
        /// The stream to open.
        stream: Id,
    },
    /// Creates or replaces a file with the content of a stream, and makes the default user its
    /// owner.
    WriteFile {
        /// The file's path.
        target: OsString,
        /// The stream to open.
        stream: Id,
    },
    /// Sends the content of a file on a stream.
    ReadFile {
        /// The file's path.
        source: OsString,
        /// The stream to open.
        stream: Id,
    },
    /// Kills every process but the guest agent, and waits until their writes to the shares have
    /// reached the host.
    Quiesce {
        /// Whether the disk will be used again, and so has to be flushed.
        keep_disk: bool,
    },
    /// Powers the guest off. No answer is sent if this succeeds.
    PowerOff,
    /// Kills a build step's processes, and sends their changes on this stream as an OCI layer
    /// (tar).
    ExportLayer(Id),
    /// Mounts files for a build step, in this order. They stay out of its layer.
    MountInStep(Vec<StepMount>),
    /// After [`ExportLayer`](Self::ExportLayer), sends the files of the step's mount with this index
    /// on this stream, as a tar.
    ExportMount(usize, Id),
    /// Limits the guest's file system to what the host can store of the sandbox's disk. The answer
    /// is [`Outcome::DiskLimitReached`] if that leaves no space.
    LimitDisk(DiskRoom),
}

/// The host's space for the sandbox's disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DiskRoom {
    /// The space that the disk takes up on the host.
    pub stored_bytes: u64,
    /// How much more it may take. `u64::MAX` lifts the limit.
    pub room_bytes: u64,
    /// By how much it can exceed that for a moment, without the host pausing the guest.
    pub slack_bytes: u64,
}

/// Everything that is specific to one sandbox. All guests are alike until they receive it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Setup {
    /// Random bytes for the kernel's random number generator. Without them, guests that resume from
    /// the same snapshot (a "template") would produce the same random numbers.
    pub seed: [u8; 32],
    /// The host's time.
    pub clock: SystemTime,
    /// The guest's host name.
    pub hostname: String,
    /// The addresses that the policy mentions. No name may get one of them in the guest.
    pub literal_networks: Vec<Network>,
    /// The default user, as `USER[:GROUP]` by name or number.
    pub user: String,
    /// The shares, in the order in which to mount them.
    pub mounts: Vec<Mount>,
    /// The root certificate of the host's HTTPS proxy, which the guest is to trust.
    pub ca_pem: String,
    /// Files to write before `files`, unless the path exists or is in a share.
    pub default_files: Vec<GuestFile>,
    /// Files to write once the shares are mounted.
    pub files: Vec<GuestFile>,
    /// The base environment of every process. A later entry overrides an earlier one.
    pub env: Vec<(OsString, OsString)>,
    /// The path by which the user reached the working directory, after its parents.
    pub aliases: Vec<Alias>,
    /// What the sandbox is for.
    pub purpose: Purpose,
    /// How much the guest agent logs from now on. Until then it logs warnings and errors.
    pub log_level: LogLevel,
}

/// A range of IPv4 addresses.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Network {
    /// Any address in the range.
    pub address: Ipv4Addr,
    /// How many leading bits all of its addresses share.
    pub prefix_length: u8,
}

impl Network {
    /// Returns whether `address` is in the range.
    pub fn contains(self, address: Ipv4Addr) -> bool {
        (address.to_bits() ^ self.address.to_bits()).leading_zeros() >= self.prefix_length.into()
    }
}

/// A path that leads to a directory through symlinks on the host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Alias {
    /// The absolute path with symlinks.
    pub path: OsString,
    /// The same directory's path without any.
    pub real: OsString,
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
    /// Running the user's commands.
    Commands {
        /// Whether to provide a Docker engine, which must be installed in the image.
        docker: bool,
    },
    /// Running one step of a build, whose changes become a layer.
    Step,
    /// Copying files into or out of a sandbox that was stopped. Its command does not run.
    Files,
}

/// A share, and where to mount it in the guest.
#[derive(Debug, Serialize, Deserialize)]
pub struct Mount {
    /// The share's name in the root directory of the file server.
    pub name: String,
    /// The mount point: an absolute path, or `~/…` for one in the default user's home.
    pub target: OsString,
    /// Mounts the share read-only. This only informs programs: the host enforces the rule.
    pub readonly: bool,
}

/// The name that the mounted file or directory has in the tar of a [`StepMount`].
pub const MOUNT_ENTRY: &str = "content";

/// Files that a build step sees, and that are no part of its layer.
#[derive(Debug, Serialize, Deserialize)]
pub struct StepMount {
    /// An absolute path.
    pub target: OsString,
    /// Whether writes fail.
    pub readonly: bool,
    /// What is mounted.
    pub content: MountContent,
}

/// What a [`StepMount`] shows.
#[derive(Debug, Serialize, Deserialize)]
pub enum MountContent {
    /// An empty directory in memory.
    Tmpfs {
        /// The size limit. The default is half of the guest's memory.
        max_bytes: Option<u64>,
    },
    /// The tar on this stream, unpacked on the sandbox's disk.
    OnDisk(Id),
    /// The tar on this stream, unpacked in memory.
    InMemory(Id),
}

/// A file to write in the guest. It replaces any file or symlink at its path.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GuestFile {
    /// An absolute path for a world-readable file, or `~/…` for one private to the default user.
    pub path: String,
    /// The file's contents. If they begin with `#!`, the file is made executable.
    pub contents: Vec<u8>,
}

/// A process to start.
#[derive(Debug, Serialize, Deserialize)]
pub struct Exec {
    /// Identifies the process in later requests.
    pub process: Id,
    /// The program and its arguments.
    pub argv: Vec<OsString>,
    /// Variables to add to the sandbox's environment.
    pub env: Vec<(OsString, OsString)>,
    /// The working directory.
    pub dir: OsString,
    /// The user to run as, instead of the default user.
    pub user: Option<String>,
    /// Makes standard input and output a terminal of this size.
    pub terminal: Option<WindowSize>,
    /// The stream for standard input.
    pub stdin: Id,
    /// The stream for standard output.
    pub stdout: Id,
    /// The stream for standard error. With `None`, standard error goes to standard output.
    pub stderr: Option<Id>,
    /// The listeners for the standard output and the standard error that the process's children
    /// write after it has ended. With `None`, those writes fail, and a terminal hangs up.
    pub late_output: Option<[Id; 2]>,
}

/// The size of a terminal, in characters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WindowSize {
    /// The height.
    pub rows: u16,
    /// The width.
    pub columns: u16,
}

/// An address in the guest on which the guest agent can listen.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ListenAddress {
    /// A TCP port on the loopback. Each connection waits for [`CONNECTED`](crate::CONNECTED).
    Port(u16),
    /// A Unix socket at this path.
    Socket(String),
}

/// The guest agent's reply to a [`Call`].
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Answer {
    /// The call's id.
    pub id: Id,
    /// The result of the request.
    pub outcome: Outcome,
}

/// The result of a request. The strings come from the guest, and must not be trusted.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    /// The request succeeded.
    Done,
    /// The process ended.
    Exited(ExitStatus),
    /// The guest's time, in nanoseconds since 1970.
    Clock(i64),
    /// The program does not exist.
    NotFound,
    /// The program exists, but cannot be run for this reason.
    NotExecutable(String),
    /// The request failed for any other reason.
    Failed(String),
    /// The guest's file system has used all that [`Request::LimitDisk`] leaves it.
    DiskLimitReached,
}

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ExitStatus {
    /// The process exited with this code.
    Code(u8),
    /// This signal killed the process.
    Signal(u8),
    /// The guest's kernel killed the process for lack of memory.
    OutOfMemory,
}

impl ExitStatus {
    /// Returns the status as a shell reports it: the code, or 128 plus the signal.
    pub fn code(self) -> u8 {
        const SIGKILL: u8 = 9;
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => signal.saturating_add(128),
            Self::OutOfMemory => 128 + SIGKILL,
        }
    }
}
