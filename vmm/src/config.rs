//! The description of a machine to launch. A "machine" is one VM, together with the jailed child
//! processes that run it.

use std::io;
use std::path::PathBuf;

use crate::backend::{Backend, TemplateConfig};
use crate::error::Error;
use crate::file_server::FileServerConfig;

/// The maximum number of virtual CPUs.
pub const MAX_CPUS: u32 = 64;
/// The minimum memory size, in which both supported kernels boot and run a command.
pub const MIN_MEMORY_BYTES: u64 = 128 << 20;
/// The maximum memory size.
pub const MAX_MEMORY_BYTES: u64 = 512 << 30;

/// Everything that [`launch`](crate::launch) needs.
#[derive(Debug)]
pub struct MachineConfig {
    /// What runs the guest's CPUs.
    pub backend: Backend,
    /// An uncompressed ELF kernel with a PVH entry point.
    pub kernel: PathBuf,
    /// Whether the kernel rewrites its own code while it runs, as one with jump labels or modules
    /// does. QEMU emulates that safely only if all CPUs share one thread.
    pub kernel_patches_itself: bool,
    /// The initramfs, whose `/init` is the guest agent.
    pub initramfs: PathBuf,
    /// The number of virtual CPUs.
    pub cpus: u32,
    /// The size of the guest's RAM, which is rounded down to whole MiB.
    pub memory_bytes: u64,
    /// A raw disk that the guest can only read.
    pub root_disk: PathBuf,
    /// A raw disk that the guest can write.
    pub scratch_disk: PathBuf,
    /// The free space that the host keeps beside the scratch disk. The guest is paused before its
    /// writes use the last quarter of it. With 0, it is paused only when nothing is left.
    pub disk_reserve_bytes: u64,
    /// A private path at which the machine may keep a directory of sockets while it runs.
    pub socket_dir: PathBuf,
    /// The input for the file server's factory, which was given to [`init`](crate::init).
    pub files: FileServerConfig,
    /// Whether to jail the child processes. If the jail is unavailable, the launch fails.
    pub jail: bool,
    /// If set, a back end that supports templates (snapshots of a booted guest) resumes the guest
    /// from one instead of booting it.
    pub templates: Option<TemplateConfig>,
}

impl MachineConfig {
    /// Returns a copy with `templates` unset, so that the caller can boot normally if a guest that
    /// resumed from a template never becomes ready. Fails if the file server's descriptors cannot
    /// be duplicated.
    pub fn without_templates(&self) -> io::Result<Self> {
        Ok(Self {
            kernel: self.kernel.clone(),
            initramfs: self.initramfs.clone(),
            root_disk: self.root_disk.clone(),
            scratch_disk: self.scratch_disk.clone(),
            socket_dir: self.socket_dir.clone(),
            files: self.files.try_clone()?,
            templates: None,
            ..*self
        })
    }
}

/// Fails if the number of CPUs or the memory size is out of range. A caller can use this to fail
/// before any slow work.
pub fn check_resources(cpus: u32, memory_bytes: u64) -> Result<(), Error> {
    if !(1..=MAX_CPUS).contains(&cpus) {
        return Err(Error::Cpus(cpus));
    }
    if !(MIN_MEMORY_BYTES..=MAX_MEMORY_BYTES).contains(&memory_bytes) {
        return Err(Error::Memory(memory_bytes));
    }
    Ok(())
}
