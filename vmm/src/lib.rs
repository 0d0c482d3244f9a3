//! Runs a VM: the back ends that run its CPUs (KVM, QEMU or Firecracker), its virtio devices, and
//! the jail that confines the processes which run them.
//!
//! A program calls [`init`] first in `main`. [`launch`] then turns a [`MachineConfig`] into a
//! running [`Machine`], whose guest reaches the caller through [`Machine::next_event`]. Every call
//! blocks.
//!
//! The caller's process is the "supervisor". The guest runs in jailed child processes: the "machine
//! process", which is belljar's own code, and on two of the back ends also QEMU or Firecracker.

mod backend;
mod config;
mod descriptors;
mod devices;
mod disk_quota;
mod error;
mod event;
mod exit;
mod fatal;
mod file_server;
mod jail;
mod machine;
mod notifier;
mod process;
mod relay;
mod virtio;

pub use backend::kvm::{Template, probe_kvm};
pub use backend::qemu::{emulated_cmdline, find_qemu};
pub use backend::{Backend, TemplateConfig};
pub use error::Error;
pub use event::Event;
pub use exit::Exit;
pub use file_server::{
    DeferredReply, DirectoryGrant, FileServer, FileServerConfig, FileServerFactory, FuseReply,
    FuseRequest, MAX_FUSE_MESSAGE_BYTES,
};
pub use jail::probe_jail;
pub use machine::{Machine, Origin, init, launch};

pub use config::{MAX_CPUS, MAX_MEMORY_BYTES, MIN_MEMORY_BYTES, MachineConfig, check_resources};

#[cfg(feature = "fuzz")]
#[doc(hidden)]
pub mod fuzz {
    pub use crate::virtio::fuzz::{block, mmio};
    pub use crate::virtio::vsock::fuzz::vsock;
}
