//! The back ends: what runs the guest's CPUs, and how the devices are attached to it.
//!
//! The supervisor (the process that launches a VM) gives each of its jailed child processes a
//! [`Role`]. The child that serves the guest's files is the "machine process". A template is a
//! snapshot of a booted guest, from which later guests resume.

pub mod firecracker;
pub mod kvm;
pub mod qemu;

use std::convert::Infallible;
use std::ffi::OsString;
use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use rustix::fs::{Access, access};
use serde::{Deserialize, Serialize};

use crate::descriptors::Fd;
use crate::devices::DeviceConfig;
use crate::error::Error;
use crate::file_server::FileServerFactory;
use crate::process::ChildRole;
use crate::process::child::Setup;
use crate::process::monitor::Monitor;

/// What runs the guest's CPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Backend {
    /// belljar's own VMM, on hardware virtualisation.
    Kvm,
    /// QEMU's `microvm`, under software emulation.
    Qemu,
    /// The user's own Firecracker, on hardware virtualisation.
    Firecracker,
}

impl Backend {
    /// Checks that the back end can run on this host, with or without a jail, and returns a
    /// description of what it will use. No guest is started, but `firecracker --version` is run for
    /// that back end.
    pub fn probe(self, jail: bool) -> Result<String, Error> {
        self.launcher().probe(jail)
    }

    /// Returns the back end's implementation.
    pub(crate) fn launcher(self) -> &'static dyn Launcher {
        match self {
            Self::Kvm => &kvm::Kvm,
            Self::Qemu => &qemu::Qemu,
            Self::Firecracker => &firecracker::Firecracker,
        }
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Kvm => "kvm",
            Self::Qemu => "qemu",
            Self::Firecracker => "firecracker",
        })
    }
}

impl FromStr for Backend {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        match name {
            "kvm" => Ok(Self::Kvm),
            "qemu" => Ok(Self::Qemu),
            "firecracker" => Ok(Self::Firecracker),
            _ => Err(Error::UnknownBackend(name.to_owned())),
        }
    }
}

/// Where templates are stored, and how long it may take to create one.
///
/// A template is saved when the guest first connects to the host, which is its "ready point". The
/// guest must get that far without an answer from any device. After a resume, its disks may appear
/// empty for a moment.
#[derive(Debug)]
pub struct TemplateConfig {
    /// A directory that holds nothing else, and that no guest can reach. It is created if missing.
    pub dir: PathBuf,
    /// How long the guest of a new template has to become ready.
    pub ready_timeout: Duration,
}

/// The supervisor's side of a back end.
pub(crate) trait Launcher {
    /// See [`Backend::probe`].
    fn probe(&self, jail: bool) -> Result<String, Error>;

    /// Divides the work of running a VM among child processes, and returns the role of each,
    /// without starting any. The machine process comes first. Fails if the back end cannot run this
    /// guest on this host.
    fn roles(&self, guest: GuestConfig, devices: DeviceConfig) -> Result<Vec<Role>, Error>;

    /// Starts the child processes from a template, which is created first if necessary, and returns
    /// that template too. Returns `None` if no template is available. After `None` or an error, the
    /// caller can still boot the guest.
    fn start_from_template(
        &self,
        _guest: &GuestConfig,
        _devices: &DeviceConfig,
        _jail: bool,
        _templates: &TemplateConfig,
    ) -> Result<Option<(Monitor, kvm::Template)>, Error> {
        Ok(None)
    }
}

/// The job of one child process, with everything that the process needs for it.
#[derive(Serialize, Deserialize)]
pub(crate) enum Role {
    Kvm(kvm::KvmProcess),
    KvmTemplate(kvm::TemplateProcess),
    QemuDevices(qemu::DeviceProcess),
    Qemu(qemu::QemuProcess),
    FirecrackerSockets(firecracker::SocketProcess),
    Firecracker(firecracker::FirecrackerProcess),
}

impl ChildRole for Role {
    fn name(&self) -> &'static str {
        match self {
            Self::Kvm(_) | Self::QemuDevices(_) | Self::FirecrackerSockets(_) => "the machine",
            Self::KvmTemplate(_) => "the template's machine",
            Self::Qemu(_) => "QEMU",
            Self::Firecracker(_) => "Firecracker",
        }
    }

    fn log_source(&self) -> &'static str {
        match self {
            Self::Kvm(_) | Self::QemuDevices(_) | Self::FirecrackerSockets(_) => "machine",
            Self::KvmTemplate(_) => "template",
            Self::Qemu(_) => "qemu",
            Self::Firecracker(_) => "firecracker",
        }
    }

    fn cleanup_dir(&self) -> Option<PathBuf> {
        match self {
            Self::Firecracker(process) => process.socket_dir(),
            _ => None,
        }
    }

    fn enter_namespaces(&mut self) -> Result<(), Error> {
        match self {
            Self::Firecracker(process) => process.enter_namespaces(),
            _ => Ok(()),
        }
    }
}

impl Role {
    /// Runs the role, in the child process. Returns only if the setup fails.
    pub(crate) fn run(
        self,
        setup: Setup,
        file_server: FileServerFactory,
    ) -> Result<Infallible, Error> {
        match self {
            Self::Kvm(process) => process.run(setup, file_server),
            Self::KvmTemplate(process) => process.run(setup),
            Self::QemuDevices(process) => process.run(setup, file_server),
            Self::Qemu(process) => process.run(setup),
            Self::FirecrackerSockets(process) => process.run(setup, file_server),
            Self::Firecracker(process) => process.run(setup),
        }
    }
}

/// The files to boot, and the size of the guest. The fields are those of
/// [`MachineConfig`](crate::MachineConfig).
#[derive(Serialize, Deserialize)]
pub(crate) struct GuestConfig {
    pub kernel: Fd,
    pub kernel_patches_itself: bool,
    pub initramfs: Fd,
    pub cpus: u32,
    pub memory_mib: u64,
    pub socket_dir: OsString,
}

/// Looks for a program in the absolute directories of the `PATH`.
fn find_program(name: &str) -> Option<PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH")?)
        // A relative entry could name the project's directory, which a guest can write.
        .filter(|directory| directory.is_absolute())
        .map(|directory| directory.join(name))
        .find(|path| is_program(path))
}

/// Returns whether `path` is a file that this user may execute.
fn is_program(path: &Path) -> bool {
    path.is_file() && access(path, Access::EXEC_OK).is_ok()
}

/// The kernel's command line on every back end. It never contains anything from the user.
///
/// An oops or a panic resets the guest at once, which ends the machine.
const KERNEL_ARGUMENTS: &str = "console=ttyS0 quiet oops=panic panic=-1 reboot=acpi pci=off";
