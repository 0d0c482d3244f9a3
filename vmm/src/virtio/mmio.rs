//! The MMIO transport (virtio 1.2, section 4.2): the registers through which a driver sets a device
//! up.
//!
//! Each device has a page of guest physical addresses with no RAM behind it. An access to that page
//! stops the vCPU and arrives at [`Mmio::read`] or [`Mmio::write`]. The driver reports its progress
//! by adding one bit at a time to the status register (3.1.1):
//!
//! 1. `ACKNOWLEDGE`, then `DRIVER`: it has found the device. It now reads the offered features and
//!    writes those that it accepts.
//! 2. `FEATURES_OK`: the features are final. It now selects each queue in turn, and writes the
//!    queue's size and addresses.
//! 3. `DRIVER_OK`: the queues are final. They are checked, and the device's thread starts.
//!
//! From then on the driver only "kicks" queues, to say that it has added requests, and acknowledges
//! interrupts, until it resets the device by writing a status of 0. Registers have 32 bits, so a
//! 64-bit value is written in two halves.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use tracing::debug;
use virtio_bindings::virtio_config::{
    VIRTIO_CONFIG_S_ACKNOWLEDGE as ACKNOWLEDGE, VIRTIO_CONFIG_S_DRIVER as DRIVER,
    VIRTIO_CONFIG_S_DRIVER_OK as DRIVER_OK, VIRTIO_CONFIG_S_FAILED as FAILED,
    VIRTIO_CONFIG_S_FEATURES_OK as FEATURES_OK, VIRTIO_F_VERSION_1,
};
use virtio_bindings::virtio_mmio as reg;
use virtio_queue::QueueState;

use super::ring::Interrupt;
use super::{Device, EVENT_INDEX, Fault, Memory, Ring, Runner};
use crate::notifier::Notifier;

/// The register to which the driver writes a queue's index to kick it.
pub const NOTIFY_OFFSET: u64 = reg::VIRTIO_MMIO_QUEUE_NOTIFY as u64;
const CONFIG_OFFSET: u64 = reg::VIRTIO_MMIO_CONFIG as u64;

const MAGIC: u32 = u32::from_le_bytes(*b"virt");
const VERSION: u32 = 2;
const VENDOR: u32 = u32::from_le_bytes(*b"bjar");

/// The values that the driver has written.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Registers {
    status: u32,
    device_features_select: u32,
    driver_features_select: u32,
    driver_features: u64,
    queue_select: u32,
    queues: Vec<QueueState>,
}

impl Registers {
    fn new(queue_sizes: &[u16]) -> Self {
        let queue = |&max_size| QueueState {
            max_size,
            size: max_size,
            ..QueueState::default()
        };
        Self {
            queues: queue_sizes.iter().map(queue).collect(),
            ..Self::default()
        }
    }
}

/// The interrupt status register, which the device's thread sets, and the guest's interrupt line.
struct InterruptLine {
    status: AtomicU32,
    irq: Notifier,
}

impl InterruptLine {
    /// Records `cause` in the status register and interrupts the guest.
    fn signal(&self, cause: u32) -> io::Result<()> {
        self.status.fetch_or(cause, Ordering::SeqCst);
        self.irq.notify()
    }
}

impl Interrupt for InterruptLine {
    fn raise(&self) -> io::Result<()> {
        self.signal(reg::VIRTIO_MMIO_INT_VRING)
    }
}

/// A device with its MMIO registers.
pub struct Mmio {
    runner: Runner,
    memory: Memory,
    registers: Registers,
    line: Arc<InterruptLine>,
    kicks: Vec<Notifier>,
}

impl Mmio {
    pub fn new(device: Box<dyn Device>, memory: Memory) -> io::Result<Self> {
        let runner = Runner::new(device);
        let sizes = runner.description().queue_sizes;
        let kicks = sizes.iter().map(|_| Notifier::new());
        Ok(Self {
            runner,
            memory,
            registers: Registers::new(sizes),
            line: Arc::new(InterruptLine {
                status: AtomicU32::new(0),
                irq: Notifier::new()?,
            }),
            kicks: kicks.collect::<io::Result<_>>()?,
        })
    }

    /// Returns the notifier that is signalled when the guest should get an edge-triggered
    /// interrupt.
    pub fn irq(&self) -> &Notifier {
        &self.line.irq
    }

    /// Returns one notifier for each queue. The hypervisor can signal them directly when the guest
    /// writes to [`NOTIFY_OFFSET`].
    pub fn kicks(&self) -> &[Notifier] {
        &self.kicks
    }

    /// Returns the virtio device ID, which says what type of device this is (5).
    pub fn id(&self) -> u32 {
        self.runner.description().id
    }

    /// Tells the driver that the configuration space has changed (2.5).
    pub fn notify_config_change(&self) -> io::Result<()> {
        self.line.signal(reg::VIRTIO_MMIO_INT_CONFIG)
    }

    /// Handles a read by the guest. Registers are 32 bits wide (4.2.2.2), and a read of any other
    /// width returns zeros.
    pub fn read(&self, offset: u64, data: &mut [u8]) {
        if let Some(offset) = offset.checked_sub(CONFIG_OFFSET) {
            self.runner.description().read_config(offset, data);
        } else if data.len() == 4
            && let Ok(register) = u32::try_from(offset)
        {
            data.copy_from_slice(&self.read_register(register).to_le_bytes());
        } else {
            data.fill(0);
        }
    }

    /// Handles a write by the guest. A write to the status register may start the device's thread,
    /// or stop it and wait for it. Ignores a write that is not 32 bits wide, or that the
    /// specification does not allow in the current status.
    pub fn write(&mut self, offset: u64, data: &[u8]) -> Result<(), Fault> {
        let (Ok(register), Ok(bytes)) = (u32::try_from(offset), data.try_into()) else {
            return Ok(());
        };
        let value = u32::from_le_bytes(bytes);
        let registers = &mut self.registers;
        match register {
            reg::VIRTIO_MMIO_DEVICE_FEATURES_SEL => registers.device_features_select = value,
            reg::VIRTIO_MMIO_DRIVER_FEATURES_SEL => registers.driver_features_select = value,
            reg::VIRTIO_MMIO_DRIVER_FEATURES if registers.status == ACKNOWLEDGE | DRIVER => {
                let index = registers.driver_features_select;
                set_half(&mut registers.driver_features, index, value);
            }
            reg::VIRTIO_MMIO_QUEUE_SEL => registers.queue_select = value,
            reg::VIRTIO_MMIO_QUEUE_NOTIFY => {
                if let Some(kick) = self.kicks.get(value as usize) {
                    kick.notify()?;
                }
            }
            reg::VIRTIO_MMIO_INTERRUPT_ACK => {
                self.line.status.fetch_and(!value, Ordering::SeqCst);
            }
            reg::VIRTIO_MMIO_STATUS => self.set_status(value)?,
            // Queues are set up between these two steps (3.1.1), and are frozen from then on.
            _ if registers.status & (FEATURES_OK | DRIVER_OK) == FEATURES_OK => {
                if let Some(queue) = registers.queues.get_mut(registers.queue_select as usize) {
                    write_queue_register(queue, register, value);
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Returns the value of a register, or 0 for one that is unknown or write-only.
    fn read_register(&self, register: u32) -> u32 {
        let registers = &self.registers;
        let device = self.runner.description();
        let queue = registers.queues.get(registers.queue_select as usize);
        match register {
            reg::VIRTIO_MMIO_MAGIC_VALUE => MAGIC,
            reg::VIRTIO_MMIO_VERSION => VERSION,
            reg::VIRTIO_MMIO_DEVICE_ID => device.id,
            reg::VIRTIO_MMIO_VENDOR_ID => VENDOR,
            reg::VIRTIO_MMIO_DEVICE_FEATURES => {
                get_half(device.offered_features(), registers.device_features_select)
            }
            reg::VIRTIO_MMIO_QUEUE_NUM_MAX => queue.map_or(0, |queue| queue.max_size.into()),
            reg::VIRTIO_MMIO_QUEUE_READY => queue.map_or(0, |queue| queue.ready.into()),
            reg::VIRTIO_MMIO_INTERRUPT_STATUS => self.line.status.load(Ordering::SeqCst),
            reg::VIRTIO_MMIO_STATUS => registers.status,
            // A length of all ones says that there is no shared memory region.
            reg::VIRTIO_MMIO_SHM_LEN_LOW | reg::VIRTIO_MMIO_SHM_LEN_HIGH => u32::MAX,
            _ => 0,
        }
    }

    /// Handles a write to the status register. The driver may set one bit at a time, in order, or
    /// clear all bits to reset the device (2.1.1). Any other change is ignored.
    fn set_status(&mut self, status: u32) -> Result<(), Fault> {
        let before = self.registers.status;
        if status == 0 {
            debug!(
                device = self.runner.description().name,
                "the driver reset a device"
            );
            self.runner.reset()?;
            self.registers = Registers::new(self.runner.description().queue_sizes);
            self.line.status.store(0, Ordering::SeqCst);
            return Ok(());
        }

        let clears_a_bit = status & before != before;
        if clears_a_bit {
            return Ok(());
        }

        let new_bit = status ^ before;
        match new_bit {
            ACKNOWLEDGE | FAILED => {}
            DRIVER if before == ACKNOWLEDGE => {}
            FEATURES_OK if before == ACKNOWLEDGE | DRIVER && self.features_are_acceptable() => {}
            DRIVER_OK if before == ACKNOWLEDGE | DRIVER | FEATURES_OK => self.activate()?,
            _ => return Ok(()),
        }
        self.registers.status = status;
        Ok(())
    }

    /// Returns whether the driver accepted virtio 1.0, and no feature that was not offered.
    fn features_are_acceptable(&self) -> bool {
        let accepted = self.registers.driver_features;
        accepted & !self.runner.description().offered_features() == 0
            && accepted & 1 << VIRTIO_F_VERSION_1 != 0
    }

    /// Checks the queues that the driver has set up, and starts the device's thread. The device
    /// gets only the queues before the first one that is not ready. Fails if one of those is
    /// invalid.
    fn activate(&mut self) -> Result<(), Fault> {
        let event_idx_enabled = self.registers.driver_features & EVENT_INDEX != 0;
        let mut rings = Vec::new();
        for &queue in self.registers.queues.iter().take_while(|queue| queue.ready) {
            let state = QueueState {
                event_idx_enabled,
                ..queue
            };
            rings.push(Ring::new(state, self.memory.clone(), self.line.clone())?);
        }
        Ok(self.runner.start(rings, self.kicks.clone())?)
    }
}

/// Stores a queue's size, readiness or address. The values are checked when the device is
/// activated.
fn write_queue_register(queue: &mut QueueState, register: u32, value: u32) {
    match register {
        reg::VIRTIO_MMIO_QUEUE_NUM => queue.size = u16::try_from(value).unwrap_or(0),
        reg::VIRTIO_MMIO_QUEUE_READY => queue.ready = value == 1,
        reg::VIRTIO_MMIO_QUEUE_DESC_LOW => set_half(&mut queue.desc_table, 0, value),
        reg::VIRTIO_MMIO_QUEUE_DESC_HIGH => set_half(&mut queue.desc_table, 1, value),
        reg::VIRTIO_MMIO_QUEUE_AVAIL_LOW => set_half(&mut queue.avail_ring, 0, value),
        reg::VIRTIO_MMIO_QUEUE_AVAIL_HIGH => set_half(&mut queue.avail_ring, 1, value),
        reg::VIRTIO_MMIO_QUEUE_USED_LOW => set_half(&mut queue.used_ring, 0, value),
        reg::VIRTIO_MMIO_QUEUE_USED_HIGH => set_half(&mut queue.used_ring, 1, value),
        _ => {}
    }
}

/// Returns the low (`index` 0) or high (`index` 1) 32 bits of `whole`, or 0 for any other index.
#[expect(clippy::cast_possible_truncation, reason = "takes the low half")]
fn get_half(whole: u64, index: u32) -> u32 {
    match index {
        0 => whole as u32,
        1 => (whole >> 32) as u32,
        _ => 0,
    }
}

/// Replaces the low (`index` 0) or high (`index` 1) 32 bits of `whole`. Ignores any other index.
fn set_half(whole: &mut u64, index: u32, value: u32) {
    let (low, high) = match index {
        0 => (value, get_half(*whole, 1)),
        1 => (get_half(*whole, 0), value),
        _ => return,
    };
    *whole = u64::from(high) << 32 | u64::from(low);
}

#[cfg(test)]
#[path = "mmio_test.rs"]
mod tests;
