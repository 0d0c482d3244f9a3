//! A virtual machine with its CPUs and devices in place, and nothing running.

use kvm_ioctls::{Kvm, VcpuFd};
use tracing::debug;
use vm_memory::GuestMemoryMmap;

use super::arch;
use super::bus::{Bus, Slot};
use super::vm::Vm;
use crate::backend::GuestConfig;
use crate::error::{Context, Error};
use crate::virtio::Device;

/// The virtio devices. Every guest finds them in the same slots.
pub struct VirtioDevices {
    pub root_disk: Box<dyn Device>,
    pub scratch_disk: Box<dyn Device>,
    pub vsock: Box<dyn Device>,
    pub entropy: Box<dyn Device>,
    pub balloon: Box<dyn Device>,
    pub fs: Option<Box<dyn Device>>,
}

/// A VM with its vCPUs and devices.
pub struct Board {
    pub vm: Vm,
    pub vcpus: Vec<VcpuFd>,
    pub bus: Bus,
    slots: Vec<Slot>,
}

pub fn open_kvm() -> Result<Kvm, Error> {
    Kvm::new().context("open /dev/kvm")
}

impl Board {
    /// Creates the VM, its interrupt controllers, its devices and its vCPUs.
    pub fn new(
        kvm: &Kvm,
        memory: GuestMemoryMmap,
        cpus: u32,
        virtio: VirtioDevices,
    ) -> Result<Self, Error> {
        let required = [
            virtio.root_disk,
            virtio.scratch_disk,
            virtio.vsock,
            virtio.entropy,
            virtio.balloon,
        ];
        let devices: Vec<_> = required.into_iter().chain(virtio.fs).collect();
        let slots: Vec<_> = (0..).map(arch::virtio_slot).take(devices.len()).collect();

        debug!(
            cpus,
            devices = devices.len(),
            "creating the KVM virtual machine"
        );
        let vm = Vm::new(kvm, memory)?;
        let ports = arch::create_platform(&vm)?;
        Ok(Self {
            bus: Bus::new(&vm, devices.into_iter().zip(slots.iter().copied()), ports)?,
            vcpus: arch::create_cpus(kvm, &vm, cpus)?,
            vm,
            slots,
        })
    }

    /// Writes the ACPI tables, loads the kernel and the initramfs, and prepares the first vCPU to
    /// boot them.
    pub fn load_kernel(&self, guest: GuestConfig) -> Result<(), Error> {
        arch::prepare_boot(&self.vm, &self.vcpus, guest, &self.slots)
    }
}
