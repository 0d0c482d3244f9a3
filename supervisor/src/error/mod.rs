//! The library's errors.
//!
//! A message states what failed and why. It names no flag or command: the command line looks up the
//! next step by the error's [code](Error::code).

mod death;
mod report;

use std::fmt;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use belljar_policy::{Forbidden, Origin};

pub use self::death::{Death, DeathCause};
pub use self::report::{AnyError, Details, Diagnostic, ErrorReport};
use crate::name::Name;

/// The result of anything in this library.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why something failed. Text from a guest is already escaped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's message is its description")]
pub enum Error {
    #[error(transparent)]
    Egress(#[from] belljar_proxy::Error),
    #[error(transparent)]
    Images(#[from] belljar_images::Error),
    #[error(transparent)]
    Machine(#[from] belljar_vmm::Error),
    #[error(transparent)]
    Workspace(#[from] belljar_share::Error),
    /// An error of a crate above this one, such as a mistake in a policy file or a failed build.
    #[error(transparent)]
    Other(AnyError),
    /// An error that exists only as plain data, such as one from another belljar process.
    #[error(transparent)]
    Reported(Box<ErrorReport>),
    /// A start failed, and its debug log was saved.
    #[error(transparent)]
    Start(Box<FailedStart>),

    #[error("cannot {action} {path:?}")]
    File {
        action: &'static str,
        path: PathBuf,
        source: io::Error,
    },
    #[error("cannot {action}")]
    Io {
        action: &'static str,
        source: io::Error,
    },

    #[error("there is no home directory to keep sandboxes in. Set HOME")]
    NoHome,
    #[error("the state directory {0:?} belongs to another user. Remove it, or set XDG_STATE_HOME")]
    ForeignState(PathBuf),
    #[error("cannot share {path:?}: {reason}. Use a project's own directory")]
    Unshareable { path: PathBuf, reason: String },
    #[error("cannot share {path:?}: {credentials:?} has your credentials")]
    HasCredentials { path: PathBuf, credentials: PathBuf },
    #[error("{0} holds changes that would be lost")]
    HoldsChanges(Name),
    #[error("{later} ran here after {recorded} and kept no journal, so it cannot be undone")]
    LaterRunUnrecorded { later: String, recorded: String },
    #[error("`{what}` is forbidden by the system policy ({origin})")]
    Forbidden { what: Forbidden, origin: Origin },
    #[error("{given} is too little {resource} for a guest. Give it at least {minimum}")]
    TooLittle {
        resource: &'static str,
        given: String,
        minimum: String,
    },
    #[error("QEMU is not installed, and this host needs it to run a guest. Run: {0}")]
    NoQemu(String),
    #[error("{0:?} is not a back end. Use auto, kvm, qemu or firecracker")]
    UnknownVmm(String),
    #[error("{0} is {1:?}, which is not a time such as 90s. Correct it, or unset it")]
    BadTimeVariable(&'static str, String),

    #[error(
        "{0:?} is not a sandbox name. Use up to 63 lower-case letters, digits and inner hyphens"
    )]
    BadName(String),
    #[error("a sandbox named {0} exists already")]
    NameTaken(Name),
    #[error("there is no sandbox named {name}")]
    NoSuchSandbox { name: Name, near: Vec<Name> },
    #[error("{path:?} has format {found}, and this belljar reads up to {known}. Upgrade belljar")]
    NewerFormat {
        path: PathBuf,
        found: u32,
        known: u32,
    },
    #[error("{0} is not running")]
    NotRunning(Name),
    #[error("{0} is running")]
    Running(Name),
    #[error("{0} was not detached, so its output went only to the process that started it")]
    NotDetached(Name),
    #[error("{0} was not kept, so it cannot be started again")]
    NotKept(Name),
    #[error("{name} shared nothing at {path:?}")]
    NotShared { name: Name, path: PathBuf },
    #[error("{0} has no debug log")]
    NoDebugLog(Name),
    #[error("the control token is wrong")]
    WrongControlToken,
    #[error("an older belljar runs this sandbox, and cannot do that. Restart the sandbox")]
    OlderSupervisor,
    #[error(
        "the supervisor ended without reporting why. A program that embeds belljar must call \
         `belljar::init` first"
    )]
    SupervisorLost,
    #[error("{sandbox} cannot answer, because its supervisor (process {pid}) is stopped")]
    SupervisorStopped { sandbox: Name, pid: i32 },
    #[error("the supervisor of {sandbox} has not answered for {}s", timeout.as_secs())]
    SupervisorUnresponsive { sandbox: Name, timeout: Duration },
    #[error(
        "the supervisor of {sandbox} (process {pid}) does not answer, and killing it would also \
         end {other}. Resume or end that process yourself"
    )]
    SupervisorShared {
        sandbox: Name,
        pid: i32,
        other: Name,
    },
    #[error(transparent)]
    DesktopRequest(#[from] crate::desktop::Refusal),

    #[error(
        "{0:?} is not [HOST_PORT:]GUEST_PORT. Ports are TCP, and published on the loopback alone"
    )]
    BadPorts(String),
    #[error(
        "cannot listen on 127.0.0.1:{host}: {cause}. Choose another port, or 0:{guest} for any"
    )]
    Publish {
        host: u16,
        guest: u16,
        cause: io::Error,
    },
    #[error(
        "the secret {name} is read from {path:?}, which the guest can reach. Move that out of the \
         shares, or hide it"
    )]
    SecretShared { name: String, path: PathBuf },
    #[error("{0:?} does not end in a name. Name the file or directory to copy")]
    NoFileName(PathBuf),

    #[error("there is no command to run, and the image names none")]
    NoCommand,
    #[error("{0}: command not found in the guest")]
    CommandNotFound(String),
    #[error("{0}: cannot be run: {1}")]
    NotExecutable(String, String),
    #[error("the command and its environment are over {} MiB. Pass large data as a file", limit >> 20)]
    CommandTooLarge { limit: usize },
    #[error("the output is over {} MiB. Read it as a stream", limit >> 20)]
    OutputTooLarge { limit: u64 },
    #[error("the step's layer is larger than its disk, as with a huge sparse file")]
    LayerTooLarge,
    /// The guest agent refused a request, with this reason.
    #[error("{0}")]
    Guest(String),
    #[error(transparent)]
    Died(Death),
}

impl Error {
    /// Wraps an error of a crate above this one.
    pub fn other(error: impl Diagnostic) -> Self {
        Self::Other(AnyError::new(error))
    }

    /// Returns a function for `map_err` that names the failed action and its file.
    pub fn file<E: Into<io::Error>>(action: &'static str, path: &Path) -> impl FnOnce(E) -> Self {
        move |source| Self::File {
            action,
            path: path.to_owned(),
            source: source.into(),
        }
    }

    /// Returns a function for `map_err` that names the failed action.
    pub fn io<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Self {
        move |source| Self::Io {
            action,
            source: source.into(),
        }
    }

    /// Returns the exit code for this error. As in a shell, it is 127 for a command that is not
    /// found, and 126 for one that cannot be run. Any other error gives 125.
    pub fn exit_code(&self) -> u8 {
        match self {
            Self::CommandNotFound(_) => 127,
            Self::NotExecutable(..) => 126,
            Self::Start(start) => start.error.exit_code(),
            _ => 125,
        }
    }

    /// Returns the message followed by the messages of all its causes.
    pub fn with_causes(&self) -> String {
        crate::text::causes(self)
    }

    /// Returns a stable name for the kind of problem, such as `sandbox_not_running`.
    pub fn code(&self) -> &str {
        match self {
            Self::Egress(error) => error.code(),
            Self::Images(error) => error.code(),
            Self::Machine(error) => error.code(),
            Self::Workspace(error) => error.code(),
            Self::Other(error) => error.inner().code(),
            Self::Reported(report) => &report.code,
            Self::Start(start) => start.error.code(),
            Self::File { .. } => "file_access_failed",
            Self::Io { .. } => "io_failed",
            Self::NoHome => "no_home_directory",
            Self::ForeignState(_) => "state_directory_not_owned",
            Self::Unshareable { .. } => "directory_not_shareable",
            Self::HasCredentials { .. } => "share_has_credentials",
            Self::HoldsChanges(_) => "sandbox_holds_changes",
            Self::LaterRunUnrecorded { .. } => "later_run_unrecorded",
            Self::Forbidden { .. } => "forbidden_by_system_policy",
            Self::TooLittle { .. } => "resource_too_small",
            Self::NoQemu(_) => "qemu_not_installed",
            Self::UnknownVmm(_) => "unknown_vmm",
            Self::BadTimeVariable(..) => "invalid_time_variable",
            Self::BadName(_) => "invalid_sandbox_name",
            Self::NameTaken(_) => "sandbox_name_taken",
            Self::NoSuchSandbox { .. } => "sandbox_not_found",
            Self::NewerFormat { .. } => "sandbox_format_too_new",
            Self::NotRunning(_) => "sandbox_not_running",
            Self::Running(_) => "sandbox_running",
            Self::NotDetached(_) => "sandbox_not_detached",
            Self::NotKept(_) => "sandbox_not_kept",
            Self::NotShared { .. } => "path_not_shared",
            Self::NoDebugLog(_) => "no_debug_log",
            Self::WrongControlToken => "wrong_control_token",
            Self::OlderSupervisor => "supervisor_too_old",
            Self::SupervisorLost => "supervisor_lost",
            Self::SupervisorStopped { .. } => "supervisor_stopped",
            Self::SupervisorUnresponsive { .. } => "supervisor_unresponsive",
            Self::SupervisorShared { .. } => "supervisor_shared",
            Self::DesktopRequest(_) => "desktop_request_refused",
            Self::BadPorts(_) => "invalid_ports",
            Self::Publish { .. } => "publish_failed",
            Self::SecretShared { .. } => "secret_source_shared",
            Self::NoFileName(_) => "no_file_name",
            Self::NoCommand => "no_command",
            Self::CommandNotFound(_) => "command_not_found",
            Self::NotExecutable(..) => "command_not_executable",
            Self::CommandTooLarge { .. } => "command_too_large",
            Self::OutputTooLarge { .. } => "output_too_large",
            Self::LayerTooLarge => "layer_too_large",
            Self::Guest(_) => "guest_request_failed",
            Self::Died(death) => death.cause.code(),
        }
    }

    /// Returns the values that a program needs to act on this error, such as the sandbox's name.
    pub fn details(&self) -> Details {
        match self {
            Self::Egress(error) => error.details(),
            Self::Images(error) => error.details(),
            Self::Machine(error) => error.details(),
            Self::Workspace(error) => error.details(),
            Self::Other(error) => error.inner().details(),
            Self::Reported(report) => report.details.clone(),
            Self::Start(start) => start.error.details().with("log", start.log.display()),
            Self::HoldsChanges(name)
            | Self::NameTaken(name)
            | Self::NotRunning(name)
            | Self::Running(name)
            | Self::NotDetached(name)
            | Self::NotKept(name)
            | Self::SupervisorUnresponsive { sandbox: name, .. }
            | Self::NoDebugLog(name) => Details::default().with("sandbox", name),
            Self::SupervisorStopped { sandbox, pid }
            | Self::SupervisorShared { sandbox, pid, .. } => {
                Details::default().with("sandbox", sandbox).with("pid", pid)
            }
            Self::NoSuchSandbox { name, near } => Details::default()
                .with("sandbox", name)
                .with_list("similar", near),
            Self::HasCredentials { credentials, .. } => {
                let name = credentials.file_name().unwrap_or_default();
                Details::default().with("name", belljar_logging::printable(name))
            }
            Self::CommandNotFound(program) => Details::default().with("command", program),
            Self::Forbidden { what, origin } => Details::default()
                .with("forbidden", what)
                .with("origin", origin),
            _ => Details::default(),
        }
    }
}

impl Diagnostic for Error {
    fn code(&self) -> &str {
        self.code()
    }

    fn details(&self) -> Details {
        self.details()
    }
}

/// The error that ended a start, and the debug log of that start. It displays as the error does.
#[derive(Debug)]
#[non_exhaustive]
pub struct FailedStart {
    /// Why the start failed.
    pub error: Error,
    /// The saved log.
    pub log: PathBuf,
}

impl fmt::Display for FailedStart {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(formatter)
    }
}

impl std::error::Error for FailedStart {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.error.source()
    }
}
