//! Why a machine could not start. A "machine" is one VM, together with the jailed child processes
//! that run it.

use std::io;
use std::path::PathBuf;

use crate::config::{MAX_CPUS, MAX_MEMORY_BYTES, MIN_MEMORY_BYTES};

/// The exit statuses by which a child process passes the code of its error to the supervisor.
const CHILD_EXIT_STATUSES: [(i32, &str); 4] = [
    (70, "jail_unavailable"),
    (71, "kernel_not_bootable"),
    (72, "boot_files_too_large"),
    (73, "kvm_unusable"),
];

/// Why a machine could not start, or a back end cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No back end has this name.
    #[error("there is no back end named {0:?}: choose kvm, qemu or firecracker")]
    UnknownBackend(String),
    /// The number of CPUs is out of range.
    #[error("a sandbox cannot have {0} CPUs: the range is 1 to {MAX_CPUS}")]
    Cpus(u32),
    /// The memory size, in bytes, is out of range.
    #[error(
        "a sandbox cannot have {} MiB of memory: the range is {}M to {}G",
        .0 >> 20, MIN_MEMORY_BYTES >> 20, MAX_MEMORY_BYTES >> 30
    )]
    Memory(u64),
    /// A file that the machine needs could not be opened.
    #[error("cannot open the {what} {path:?}")]
    Open {
        /// What the file is for.
        what: &'static str,
        /// The file's path.
        path: PathBuf,
        /// The cause.
        source: io::Error,
    },
    /// The kernel cannot be booted. The text says why.
    #[error("cannot load the kernel ({0}): it must be an ELF vmlinux built with CONFIG_PVH")]
    Kernel(String),
    /// The kernel and the initramfs do not fit in the guest's memory.
    #[error("the kernel and its initramfs do not fit in the guest's memory")]
    BootFilesTooLarge,
    /// Another sandbox is using the scratch disk at this path.
    #[error("the disk {0:?} is in use by a running sandbox: stop that one first")]
    DiskInUse(PathBuf),
    /// KVM cannot run a guest on this host. The text says why, and what to do.
    #[error("KVM cannot be used: {0}")]
    KvmUnusable(String),
    /// QEMU is not installed.
    #[error("qemu-system-x86_64 is not on the PATH")]
    QemuMissing,
    /// Firecracker is not installed.
    #[error(
        "firecracker is not on the PATH: install a release of Firecracker, or set \
         BELLJAR_FIRECRACKER to the path of its binary"
    )]
    FirecrackerMissing,
    /// The path that the user gave for Firecracker names no program.
    #[error(
        "BELLJAR_FIRECRACKER is {0:?}, which is not the absolute path of a program: set it to \
         that of Firecracker's binary"
    )]
    FirecrackerPath(PathBuf),
    /// The user's Firecracker is too old, or does not run.
    #[error(
        "cannot use {program:?}: {problem}. Install Firecracker {oldest} or later, or name \
         another binary in BELLJAR_FIRECRACKER"
    )]
    FirecrackerUnusable {
        /// The path of the binary.
        program: PathBuf,
        /// Why the binary cannot be used.
        problem: String,
        /// The oldest supported release.
        oldest: String,
    },
    /// The number of CPUs is too high for Firecracker.
    #[error("Firecracker cannot run {given} CPUs: the range is 1 to {max}")]
    FirecrackerCpus {
        /// The number that was asked for.
        given: u32,
        /// Firecracker's limit.
        max: u32,
    },
    /// This host does not support the jail. The text says why.
    #[error("the jail is unavailable, because {0}")]
    JailUnavailable(String),
    /// The program did not call [`init`](crate::init) before it started a thread or a machine.
    #[error("the program must call belljar::init() first in main, before it starts any thread")]
    InitNotCalled,
    /// A child process failed during its setup.
    #[error("{message}")]
    Start {
        /// The [code](Self::code) of the child's error.
        code: &'static str,
        /// The child's error message.
        message: String,
    },
    /// A system call or another I/O operation failed.
    #[error("cannot {action}")]
    Io {
        /// What was being done, worded to follow "cannot".
        action: &'static str,
        /// The cause.
        source: io::Error,
    },
}

impl Error {
    /// Returns a stable code that names the problem, for programs to match on.
    pub fn code(&self) -> &'static str {
        match self {
            Self::UnknownBackend(_) => "backend_unknown",
            Self::Cpus(_) => "cpus_out_of_range",
            Self::Memory(_) => "memory_out_of_range",
            Self::Open { .. } => "machine_file_open_failed",
            Self::Kernel(_) => "kernel_not_bootable",
            Self::BootFilesTooLarge => "boot_files_too_large",
            Self::DiskInUse(_) => "disk_in_use",
            Self::KvmUnusable(_) => "kvm_unusable",
            Self::QemuMissing => "qemu_not_found",
            Self::FirecrackerMissing => "firecracker_not_found",
            Self::FirecrackerPath(_) => "firecracker_path_invalid",
            Self::FirecrackerUnusable { .. } => "firecracker_unusable",
            Self::FirecrackerCpus { .. } => "firecracker_too_many_cpus",
            Self::JailUnavailable(_) => "jail_unavailable",
            Self::InitNotCalled => "init_not_called",
            Self::Start { code, .. } => code,
            Self::Io { .. } => "machine_io_failed",
        }
    }

    /// Returns the status with which a child process exits after this error: the one in
    /// [`CHILD_EXIT_STATUSES`], or else 1.
    pub(crate) fn child_exit_status(&self) -> i32 {
        let mut statuses = CHILD_EXIT_STATUSES.iter();
        let found = statuses.find(|(_, code)| *code == self.code());
        found.map_or(1, |(status, _)| *status)
    }

    /// Returns the error of a child process that printed `message` and exited with `exit_status`.
    pub(crate) fn from_child(message: String, exit_status: Option<i32>) -> Self {
        let mut statuses = CHILD_EXIT_STATUSES.iter();
        let found = statuses.find(|(status, _)| Some(*status) == exit_status);
        Self::Start {
            code: found.map_or("machine_start_failed", |(_, code)| code),
            message,
        }
    }

    /// Returns this error as a log field, which shows its causes too.
    pub(crate) fn with_causes(&self) -> &(dyn std::error::Error + 'static) {
        self
    }
}

/// Converts any error to an [`Error::Io`] that says which action failed.
pub(crate) trait Context<T> {
    fn context(self, action: &'static str) -> Result<T, Error>;
}

impl<T, E: std::error::Error + Send + Sync + 'static> Context<T> for Result<T, E> {
    fn context(self, action: &'static str) -> Result<T, Error> {
        self.map_err(|source| Error::Io {
            action,
            source: io::Error::other(source),
        })
    }
}
