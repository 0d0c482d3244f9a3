//! Where everything is in the guest's physical memory, port space and interrupt lines.

use vm_memory::GuestAddress;

use crate::backend::kvm::bus::Slot;

/// The addresses of the boot data, which the kernel reads at its start and may then overwrite.
pub const START_INFO: u64 = 0x6000;
pub const MODULE_LIST: u64 = 0x6040;
pub const MEMORY_MAP: u64 = 0x7000;
pub const COMMAND_LINE: u64 = 0x2_0000;

/// A PC has no RAM from here to 1 MiB, so the guest does not overwrite the data in that range.
pub const LOW_RAM_END: u64 = 0xa_0000;
pub const GENERATION_ID: u64 = 0xd_f000;
pub const ACPI_ROOT: u64 = 0xe_0000;
pub const HIGH_RAM_START: u64 = 0x10_0000;

/// The addresses from here to 4 GiB are reserved for devices. Further RAM starts at 4 GiB.
pub const HOLE_START: u64 = 0xc000_0000;
const HOLE_END: u64 = 1 << 32;
const VIRTIO_START: u32 = 0xd000_0000;
pub const IO_APIC: u32 = 0xfec0_0000;
pub const LOCAL_APIC: u32 = 0xfee0_0000;
/// Three pages that KVM needs on Intel CPUs.
pub const KVM_TSS: usize = 0xfffb_d000;

pub const SERIAL_PORT: u16 = 0x3f8;
pub const SERIAL_PORTS: u8 = 8;
pub const SLEEP_PORT: u16 = 0x600;
pub const RESET_PORT: u16 = 0x601;

pub const SERIAL_IRQ: u32 = 4;
pub const GENERATION_IRQ: u32 = 5;
const FIRST_VIRTIO_IRQ: u32 = 16;

/// Returns the start and length of each range of RAM, for a guest with `bytes` of memory.
pub fn ram_ranges(bytes: u64) -> Vec<(GuestAddress, usize)> {
    let below = bytes.min(HOLE_START);
    [(0, below), (HOLE_END, bytes - below)]
        .into_iter()
        .filter(|(_, len)| *len > 0)
        .map(|(start, len)| {
            (
                GuestAddress(start),
                usize::try_from(len).unwrap_or(usize::MAX),
            )
        })
        .collect()
}

/// Returns the slot of the virtio device with this `index`. The I/O APIC's last line is 23, so
/// there are eight slots.
pub fn virtio_slot(index: u32) -> Slot {
    Slot {
        address: VIRTIO_START + index * Slot::BYTES,
        irq: FIRST_VIRTIO_IRQ + index,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// RAM beyond 3 GiB continues at 4 GiB, after the addresses that are reserved for devices.
    #[test]
    fn ram_skips_the_device_hole() {
        assert_eq!(ram_ranges(3 << 30), [(GuestAddress(0), 3 << 30)]);
        assert_eq!(
            ram_ranges(5 << 30),
            [(GuestAddress(0), 3 << 30), (GuestAddress(4 << 30), 2 << 30)]
        );
    }
}
