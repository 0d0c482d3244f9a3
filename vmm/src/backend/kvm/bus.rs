//! Routes the guest's MMIO accesses to devices. A read from an address without a device returns all
//! ones.
//!
//! The bus can also record the guest's writes in a "journal". A template (a snapshot of a booted
//! guest) stores that journal in place of the devices' state, and a resumed guest's bus replays it.

#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic
)]

use std::sync::{Mutex, MutexGuard, PoisonError};

use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;

use super::arch::Ports;
use super::vm::Vm;
use crate::error::{Context, Error};
use crate::virtio::mmio::{Mmio, NOTIFY_OFFSET};
use crate::virtio::{Device, Fault};

/// The address and the interrupt line of a virtio device.
#[derive(Clone, Copy)]
pub struct Slot {
    pub address: u32,
    pub irq: u32,
}

impl Slot {
    pub const BYTES: u32 = 0x1000;
}

/// Limits the journal's size. A driver sets a device up in about 40 writes.
const MAX_JOURNAL_ENTRIES: usize = 4096;

/// The address and the bytes of every write to a device's registers, in order.
pub type Journal = Vec<(u64, Vec<u8>)>;

/// All the devices that a vCPU can access.
pub struct Bus {
    virtio: Vec<(Slot, Mutex<Mmio>)>,
    ports: Mutex<Ports>,
    /// Recorded only while a template is being created.
    journal: Option<Mutex<Journal>>,
}

impl Bus {
    /// Puts each device in its slot, and registers the device's eventfds with KVM. KVM then
    /// delivers interrupts and "kicks" (the guest's notices of new requests) without involving the
    /// vCPU threads.
    pub fn new(
        vm: &Vm,
        devices: impl Iterator<Item = (Box<dyn Device>, Slot)>,
        ports: Ports,
    ) -> Result<Self, Error> {
        let mut virtio = Vec::new();
        for (device, slot) in devices {
            let mmio = Mmio::new(device, vm.memory.clone()).context("create a device")?;
            vm.connect_interrupt(mmio.irq(), slot.irq)?;
            for (queue, kick) in (0..).zip(mmio.kicks()) {
                vm.connect_kick(kick, u64::from(slot.address) + NOTIFY_OFFSET, queue)?;
            }
            virtio.push((slot, Mutex::new(mmio)));
        }
        let ports = Mutex::new(ports);
        Ok(Self {
            virtio,
            ports,
            journal: None,
        })
    }

    /// Starts to record writes to the devices.
    pub fn start_journal(&mut self) {
        self.journal = Some(Mutex::default());
    }

    /// Returns the recorded writes.
    pub fn journal(&self) -> Journal {
        match &self.journal {
            Some(journal) => lock(journal).clone(),
            None => Journal::new(),
        }
    }

    /// Sets the devices up by repeating a template's writes, which pass the same checks as a
    /// driver's. That starts the devices' threads. The template's disks were empty, so this then
    /// tells the guest to read the disks' sizes again.
    pub fn replay(&self, journal: &Journal) -> Result<(), Fault> {
        for (address, data) in journal {
            self.write(*address, data)?;
        }
        for (_, device) in &self.virtio {
            let device = lock(device);
            if device.id() == VIRTIO_ID_BLOCK {
                device.notify_config_change()?;
            }
        }
        Ok(())
    }

    /// Handles a read by the guest. An address without a device reads as all ones.
    pub fn read(&self, address: u64, data: &mut [u8]) {
        match self.lock_device_at(address) {
            Some((device, offset)) => device.read(offset, data),
            None => data.fill(0xff),
        }
    }

    /// Handles a write by the guest, and adds it to the journal if one is being recorded. A write
    /// to an address without a device has no other effect. Fails if the journal is full, or if the
    /// device faults.
    pub fn write(&self, address: u64, data: &[u8]) -> Result<(), Fault> {
        if let Some(mut journal) = self.journal.as_ref().map(lock) {
            if journal.len() == MAX_JOURNAL_ENTRIES {
                return Err(Fault::Driver("it wrote to the devices too often"));
            }
            journal.push((address, data.to_vec()));
        }
        match self.lock_device_at(address) {
            Some((mut device, offset)) => device.write(offset, data),
            None => Ok(()),
        }
    }

    /// Locks and returns the devices in the I/O port space.
    pub fn lock_ports(&self) -> MutexGuard<'_, Ports> {
        lock(&self.ports)
    }

    /// Locks and returns the device at `address`, with the offset of `address` in its registers.
    fn lock_device_at(&self, address: u64) -> Option<(MutexGuard<'_, Mmio>, u64)> {
        self.virtio.iter().find_map(|(slot, device)| {
            let offset = address.checked_sub(slot.address.into())?;
            (offset < Slot::BYTES.into()).then(|| (lock(device), offset))
        })
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
