//! Chooses the size of the guest, and the back end (KVM, QEMU or Firecracker) that runs its CPUs.

use std::time::Duration;

use belljar_policy::{Forbidden, Policy, Size, Span};
use belljar_supervisor::spec::{MachineOptions, MachineSpec};
use belljar_supervisor::{Backend, Error, Result};
use belljar_vmm::MIN_MEMORY_BYTES;

use super::rules::check_allowed;
use crate::defaults;
use crate::host_info::HostInfo;

const MIB: u64 = 1 << 20;
const MIN_DISK_BYTES: u64 = 16 * MIB;
const DEFAULT_BOOT_TIMEOUT: Duration = Duration::from_secs(60);
const BOOT_TIMEOUT_VARIABLE: &str = "BELLJAR_BOOT_TIMEOUT";

/// Returns the VM's back end, CPUs, memory, disk and boot timeout, with defaults for what `options`
/// and `policy` leave open. Fails if a size is one that no guest can have, or the timeout's
/// variable is malformed.
pub(super) fn plan(
    options: &MachineOptions,
    policy: &Policy,
    host: &HostInfo,
) -> Result<MachineSpec> {
    let resources = &policy.resources;
    let memory_bytes = match resources.memory {
        Some(size) => checked_size("memory", size, MIN_MEMORY_BYTES)?,
        None => defaults::MEMORY_BYTES,
    };
    let disk_bytes = match resources.disk {
        Some(size) => checked_size("disk", size, MIN_DISK_BYTES)?,
        None => defaults::DISK_BYTES,
    };
    let backend = host.backend(options.vmm);
    let cpus = resources.cpus.unwrap_or(defaults::cpus(backend, host.cpus));
    belljar_vmm::check_resources(cpus, memory_bytes)?;

    let mut options = options.clone();
    options.no_template |= policy.forbids(Forbidden::Templates).is_some();
    Ok(MachineSpec {
        options,
        backend,
        cpus,
        memory_bytes,
        disk_bytes,
        boot_timeout: boot_timeout(host)?,
    })
}

/// Fails if the back end is KVM and that does not work, or is emulation and that is forbidden.
pub(super) fn check_backend(machine: &MachineSpec, policy: &Policy, host: &HostInfo) -> Result<()> {
    match machine.backend {
        Backend::Kvm => Ok((host.probe_kvm)()?),
        Backend::Qemu => check_allowed(policy, Forbidden::Emulation),
        _ => Ok(()),
    }
}

/// Returns `size` in bytes, rounded down to whole MiB. Fails if it is below `min_bytes`.
fn checked_size(resource: &'static str, size: Size, min_bytes: u64) -> Result<u64> {
    if size.bytes() < min_bytes {
        return Err(Error::TooLittle {
            resource,
            given: size.to_string(),
            minimum: format!("{}M", min_bytes / MIB),
        });
    }
    Ok(size.bytes() / MIB * MIB)
}

/// Returns how long a guest has to become ready, and then again to set itself up.
/// `BELLJAR_BOOT_TIMEOUT` overrides the default, and is an error if it is not a time.
fn boot_timeout(host: &HostInfo) -> Result<Duration> {
    let Some(text) = host.var(BOOT_TIMEOUT_VARIABLE) else {
        return Ok(DEFAULT_BOOT_TIMEOUT);
    };
    let span: Span = text
        .parse()
        .map_err(|_| Error::BadTimeVariable(BOOT_TIMEOUT_VARIABLE, text.into()))?;
    Ok(span.duration())
}
