//! The facts about the host that planning a sandbox depends on. A test can make up its own.
//!
//! A back end is what runs the guest's CPUs: KVM, QEMU or Firecracker.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io::{self, IsTerminal};

use belljar_images::packages;
use belljar_supervisor::spec::Vmm;
use belljar_supervisor::{Backend, Dirs, MachineError, Result};

/// The host, as one start sees it. It has no `Debug`, because `env` holds secrets.
#[derive(Clone)]
pub(crate) struct HostInfo {
    pub dirs: Dirs,
    pub env: BTreeMap<OsString, OsString>,
    pub cpus: u32,
    /// Whether a user is at a terminal while the sandbox runs.
    pub is_attended: bool,
    /// Fails if KVM cannot run a guest.
    pub probe_kvm: fn() -> Result<(), MachineError>,
}

impl HostInfo {
    /// Describes the host that this process runs on.
    pub fn detect(dirs: Dirs) -> Self {
        let cpus = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            dirs,
            env: std::env::vars_os().collect(),
            cpus: u32::try_from(cpus).unwrap_or(u32::MAX),
            is_attended: io::stdin().is_terminal(),
            probe_kvm: belljar_vmm::probe_kvm,
        }
    }

    /// Describes a host with 8 CPUs, working KVM, no variables, and its directories under `root`.
    #[cfg(test)]
    pub fn for_test(root: &std::path::Path) -> Self {
        Self {
            dirs: Dirs::under(&root.canonicalize().unwrap()),
            env: BTreeMap::new(),
            cpus: 8,
            is_attended: false,
            probe_kvm: || Ok(()),
        }
    }

    /// Returns the value of a variable.
    pub fn var_os(&self, name: impl AsRef<OsStr>) -> Option<&OsStr> {
        self.env.get(name.as_ref()).map(OsString::as_os_str)
    }

    /// Returns the value of a variable, if it is UTF-8.
    pub fn var(&self, name: impl AsRef<OsStr>) -> Option<&str> {
        self.var_os(name)?.to_str()
    }

    /// Returns the back end that `vmm` means, whether or not it works on this host.
    pub fn backend(&self, vmm: Vmm) -> Backend {
        choose_backend(vmm, self.probe_kvm)
    }
}

/// Returns the back end that `vmm` means on this host, whether or not it works here.
pub fn resolve_backend(vmm: Vmm) -> Backend {
    choose_backend(vmm, belljar_vmm::probe_kvm)
}

/// Returns the back end that `vmm` names. For `Auto`, returns KVM if `probe_kvm` succeeds, and
/// otherwise QEMU.
fn choose_backend(vmm: Vmm, probe_kvm: fn() -> Result<(), MachineError>) -> Backend {
    let Vmm::Only(backend) = vmm else {
        return match probe_kvm() {
            Ok(()) => Backend::Kvm,
            Err(error) => {
                tracing::debug!(%error, "falling back to emulation");
                Backend::Qemu
            }
        };
    };
    backend
}

/// Returns the Debian packages that `backend` needs and this host lacks.
pub fn missing_packages(backend: Backend) -> &'static [&'static str] {
    if backend == Backend::Qemu && belljar_vmm::find_qemu().is_none() {
        return packages::EMULATION;
    }
    &[]
}
