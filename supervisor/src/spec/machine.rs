//! The virtual machine: the options that the user can give, and the values that were chosen.
//!
//! The back end is what runs the guest's CPUs: KVM, QEMU or Firecracker. A kept sandbox is one that
//! stays after its run, and can be started again.

use std::str::FromStr;
use std::time::Duration;

use belljar_images::KernelChoice;
use belljar_vmm::Backend;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// The options of every VM, whether `run`, `job`, `runner` or a build step starts it.
///
/// A kept sandbox stores these, so a field can be added but not renamed. CPUs, memory, the disk and
/// the time limit are part of the policy instead, because policy files can limit them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct MachineOptions {
    /// The back end.
    pub vmm: Vmm,
    /// The kernel to fetch. It is not stored, because a kept sandbox has its own link to its
    /// kernel.
    #[serde(skip)]
    pub kernel: KernelChoice,
    /// Runs the host process that has the VM's devices without its namespaces, Landlock rules and
    /// seccomp filter.
    pub no_jail: bool,
    /// Always boots the guest, and never restores it from a template (a snapshot of a booted
    /// guest). Guests of one template share memory pages.
    pub no_template: bool,
}

/// The user's choice of back end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Vmm {
    /// KVM where it can boot a guest, and otherwise emulation.
    #[default]
    Auto,
    /// This back end or none.
    Only(Backend),
}

impl FromStr for Vmm {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text == "auto" {
            return Ok(Self::Auto);
        }
        let backend = text.parse().map_err(|_| Error::UnknownVmm(text.into()))?;
        Ok(Self::Only(backend))
    }
}

/// The virtual machine of one sandbox.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MachineSpec {
    /// The user's options, after the system policy has been applied to them.
    pub options: MachineOptions,
    /// The back end that `options.vmm` means on this host.
    pub backend: Backend,
    /// The number of virtual CPUs.
    pub cpus: u32,
    /// The size of the guest's memory.
    pub memory_bytes: u64,
    /// The size of the guest's writable disk.
    pub disk_bytes: u64,
    /// How long the guest has to become ready, and then again to set itself up.
    pub boot_timeout: Duration,
}
