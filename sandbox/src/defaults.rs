//! The size of a guest whose policy does not give one.

use belljar_policy::{Resources, Size};
use belljar_supervisor::Backend;

pub(crate) const MEMORY_BYTES: u64 = 2 << 30;
pub(crate) const DISK_BYTES: u64 = 20 << 30;
/// The most CPUs that a guest gets by default. A policy can ask for more.
const MAX_CPUS: u32 = 4;
/// Each further emulated CPU slows the boot.
const EMULATED_CPUS: u32 = 1;

/// Returns the default number of CPUs on a host that has `host_cpus`.
pub(crate) fn cpus(backend: Backend, host_cpus: u32) -> u32 {
    if backend == Backend::Qemu {
        return EMULATED_CPUS;
    }
    host_cpus.min(MAX_CPUS)
}

/// Returns the resources that a guest gets by default on every back end.
pub(crate) fn guaranteed_resources() -> Resources {
    let mut resources = Resources::default();
    resources.cpus = Some(EMULATED_CPUS);
    resources.memory = Some(Size::from_bytes(MEMORY_BYTES));
    resources.disk = Some(Size::from_bytes(DISK_BYTES));
    resources
}
