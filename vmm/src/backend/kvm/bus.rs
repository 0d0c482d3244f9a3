//! Routes the guest's accesses to devices. Where there is none, reads give all ones.

#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic
)]

use std::sync::{Mutex, MutexGuard, PoisonError};

use super::arch::Ports;
use super::vm::Vm;
use crate::error::{Context, Error};
use crate::virtio::mmio::{Mmio, NOTIFY_OFFSET};
use crate::virtio::{Device, Fault};

/// Where a virtio device sits.
#[derive(Clone, Copy)]
pub struct Slot {
    pub address: u32,
    pub irq: u32,
}

impl Slot {
    pub const BYTES: u32 = 0x1000;
}

pub struct Bus {
    virtio: Vec<(Slot, Mutex<Mmio>)>,
    ports: Mutex<Ports>,
}

impl Bus {
    /// Puts each device in its slot. Kicks and interrupts then bypass the vCPUs' threads.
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
        Ok(Self { virtio, ports })
    }

    pub fn read(&self, address: u64, data: &mut [u8]) {
        match self.find(address) {
            Some((device, offset)) => device.read(offset, data),
            None => data.fill(0xff),
        }
    }

    pub fn write(&self, address: u64, data: &[u8]) -> Result<(), Fault> {
        match self.find(address) {
            Some((mut device, offset)) => device.write(offset, data),
            None => Ok(()),
        }
    }

    pub fn ports(&self) -> MutexGuard<'_, Ports> {
        self.ports.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn find(&self, address: u64) -> Option<(MutexGuard<'_, Mmio>, u64)> {
        self.virtio.iter().find_map(|(slot, device)| {
            let offset = address.checked_sub(slot.address.into())?;
            let lock = || device.lock().unwrap_or_else(PoisonError::into_inner);
            (offset < Slot::BYTES.into()).then(|| (lock(), offset))
        })
    }
}
