//! The back ends: what runs the guest's CPUs, and how the devices are attached to it.

pub mod kvm;
pub mod qemu;

use std::convert::Infallible;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::devices::DevicePlan;
use crate::error::Error;
use crate::process::child::Start;
use crate::process::descriptors::Fd;

/// What runs the guest's CPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Backend {
    /// belljar's own VMM, on hardware virtualisation.
    Kvm,
    /// QEMU's `microvm`, under software emulation.
    Qemu,
}

impl Backend {
    pub(crate) fn launcher(self) -> &'static dyn Launcher {
        match self {
            Self::Kvm => &kvm::Kvm,
            Self::Qemu => &qemu::Qemu,
        }
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Kvm => "kvm",
            Self::Qemu => "qemu",
        })
    }
}

impl FromStr for Backend {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        match name {
            "kvm" => Ok(Self::Kvm),
            "qemu" => Ok(Self::Qemu),
            _ => Err(Error::UnknownBackend(name.to_owned())),
        }
    }
}

/// The supervisor's side of a back end.
pub(crate) trait Launcher {
    /// Divides a machine among processes. The one that has the devices comes first.
    fn roles(&self, guest: Guest, devices: DevicePlan) -> Result<Vec<Role>, Error>;
}

/// What one process of a machine does, with all that it needs for that.
#[derive(Serialize, Deserialize)]
pub(crate) enum Role {
    Kvm(kvm::Plan),
    QemuDevices(qemu::DevicesPlan),
    Qemu(qemu::EmulatorPlan),
}

impl Role {
    /// What to call the process in an error.
    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Kvm(_) | Self::QemuDevices(_) => "the machine",
            Self::Qemu(_) => "QEMU",
        }
    }

    /// Plays the role, in the child process.
    pub(crate) fn run(self, start: Start) -> Result<Infallible, Error> {
        match self {
            Self::Kvm(plan) => plan.run(start),
            Self::QemuDevices(plan) => plan.run(start),
            Self::Qemu(plan) => plan.run(start),
        }
    }
}

/// What to boot, and in how large a machine.
#[derive(Serialize, Deserialize)]
pub(crate) struct Guest {
    pub kernel: Fd,
    pub kernel_patches_itself: bool,
    pub initramfs: Fd,
    pub cpus: u32,
    pub memory_mib: u64,
}

/// The kernel's command line on every back end. Nothing of the user's is ever on it.
///
/// An oops or a panic resets the machine at once, which ends it.
const KERNEL_ARGUMENTS: &str = "console=ttyS0 quiet oops=panic panic=-1 reboot=acpi pci=off";
