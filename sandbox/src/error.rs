//! What can go wrong, each with its cause and the next step.

use std::io;
use std::path::{Path, PathBuf};

use crate::Name;

/// The result of anything in this library.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why something failed. Text from a guest is already escaped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's message is its description")]
pub enum Error {
    #[error(transparent)]
    Build(#[from] crate::build::Error),
    #[error(transparent)]
    Config(#[from] crate::config::Error),
    #[error(transparent)]
    Egress(#[from] crate::egress::Error),
    #[error(transparent)]
    Images(#[from] belljar_images::Error),
    #[error(transparent)]
    Machine(#[from] belljar_vmm::Error),
    #[error(transparent)]
    Recipe(#[from] crate::recipe::Error),
    #[error(transparent)]
    Workspace(#[from] crate::workspace::Error),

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
    #[error(
        "{0} holds changes that would be lost. See them with `belljar diff {0}`, then apply or \
         discard them, or pass -f"
    )]
    HoldsChanges(Name),
    #[error("{0} is forbidden on this machine, by {1}. Ask its administrator")]
    Forbidden(&'static str, String),
    #[error("{given} is too little {resource} for a guest. Give it at least {least}")]
    TooLittle {
        resource: &'static str,
        given: String,
        least: String,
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
    #[error("a sandbox named {0} exists already. Choose another name, or run: belljar rm {0}")]
    NameTaken(Name),
    #[error("there is no sandbox named {name}. {}", suggest(near))]
    NoSuchSandbox { name: Name, near: Vec<Name> },
    #[error("{path:?} has format {found}, and this belljar reads up to {known}. Upgrade belljar")]
    NewerFormat {
        path: PathBuf,
        found: u32,
        known: u32,
    },
    #[error("{0} is not running. `belljar ls` shows what is")]
    NotRunning(Name),
    #[error("{0} is running. Stop it first, with: belljar stop {0}")]
    Running(Name),
    #[error("{0} was not started with -d, so its output went to its caller alone")]
    NotDetached(Name),
    #[error("{0} was not kept, so it cannot be started again. Next time give it --name or -d")]
    NotKept(Name),
    #[error("{0}")]
    Refused(String),

    #[error(
        "{0:?} is not [HOST_PORT:]GUEST_PORT. Ports are TCP, and published on the loopback alone"
    )]
    BadPorts(String),
    #[error("cannot listen on 127.0.0.1:{}: {cause}. Choose another port, or 0:{} for any", ports.host, ports.guest)]
    Publish {
        ports: crate::egress::Publish,
        cause: io::Error,
    },
    #[error(
        "the secret {name} is read from {path:?}, which the guest can reach. Move that out of the shares, or hide it"
    )]
    SecretShared { name: String, path: PathBuf },

    #[error("there is no command to run, and the image names none. Put one after `--`")]
    NoCommand,
    #[error("{0}: command not found in the guest")]
    CommandNotFound(String),
    #[error("{0}: cannot be run: {1}")]
    NotExecutable(String, String),
    #[error("{0}")]
    Guest(String),
    #[error("{0}")]
    Died(String),
}

impl Error {
    /// The exit code that stands for this error: 127 and 126 as in a shell, and otherwise 125.
    pub fn exit_code(&self) -> u8 {
        match self {
            Self::CommandNotFound(_) => 127,
            Self::NotExecutable(..) => 126,
            _ => 125,
        }
    }

    /// The message and all of its causes, on one line.
    pub fn with_causes(&self) -> String {
        crate::text::causes(self)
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
}

fn suggest(near: &[Name]) -> String {
    match near {
        [] => "`belljar ls` lists them".into(),
        near => format!(
            "Did you mean {}?",
            near.iter()
                .map(Name::as_str)
                .collect::<Vec<_>>()
                .join(" or ")
        ),
    }
}
