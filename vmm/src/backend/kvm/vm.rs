//! A KVM virtual machine together with its RAM.

#![expect(unsafe_code, reason = "lends host memory to KVM")]

use std::os::fd::{AsFd, FromRawFd, IntoRawFd};
use std::sync::Arc;

use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::{IoEventAddress, Kvm, VmFd};
use vm_memory::{GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion};
use vmm_sys_util::eventfd::EventFd;

use crate::error::{Context, Error};
use crate::notifier::Notifier;
use crate::virtio::Memory;

pub struct Vm {
    pub fd: VmFd,
    pub memory: Memory,
}

impl Vm {
    /// Creates a VM, with `memory` as its RAM. The memory is never unmapped.
    pub fn new(kvm: &Kvm, memory: GuestMemoryMmap) -> Result<Self, Error> {
        let fd = kvm.create_vm().context("create a KVM virtual machine")?;
        let memory = Arc::new(memory);
        // A vCPU can outlive this value, so the mappings stay until the process ends.
        std::mem::forget(memory.clone());
        for (slot, region) in (0..).zip(memory.iter()) {
            let description = kvm_userspace_memory_region {
                slot,
                flags: 0,
                guest_phys_addr: region.start_addr().0,
                memory_size: region.len(),
                userspace_addr: region.as_ptr() as u64,
            };
            // SAFETY: the mapping is never unmapped, overlaps no other, and is accessed only as
            // volatile memory.
            unsafe { fd.set_user_memory_region(description) }.context("give KVM the memory")?;
        }
        Ok(Self { fd, memory })
    }

    /// Makes KVM raise interrupt `irq` whenever `notifier` is signalled.
    pub fn connect_interrupt(&self, notifier: &Notifier, irq: u32) -> Result<(), Error> {
        let connected = self.fd.register_irqfd(&event_fd(notifier)?, irq);
        connected.context("connect an interrupt")
    }

    /// Makes KVM signal `notifier`, without leaving the kernel, when the guest writes `value` to
    /// `address`.
    pub fn connect_kick(&self, notifier: &Notifier, address: u64, value: u32) -> Result<(), Error> {
        let address = IoEventAddress::Mmio(address);
        let connected = self
            .fd
            .register_ioevent(&event_fd(notifier)?, &address, value);
        connected.context("connect a queue's notification")
    }
}

/// Duplicates the eventfd, as the type that kvm-ioctls takes.
fn event_fd(notifier: &Notifier) -> Result<EventFd, Error> {
    let copy = notifier.as_fd().try_clone_to_owned();
    let copy = copy.context("copy a descriptor")?;
    // SAFETY: the descriptor is an open eventfd, and its ownership moves here.
    Ok(unsafe { EventFd::from_raw_fd(copy.into_raw_fd()) })
}
