//! Loads the kernel and its initramfs for the PVH boot protocol, which starts an ELF kernel
//! directly, with no firmware. The kernel finds its command line, its initramfs and the memory map
//! through one "start information" structure.

use std::fs::File;

use linux_loader::loader::elf::start_info::{
    hvm_memmap_table_entry, hvm_modlist_entry, hvm_start_info,
};
use linux_loader::loader::{Elf, KernelLoader, PvhBootCapability};
use tracing::debug;
use vm_memory::{
    Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryError, GuestMemoryMmap, GuestMemoryRegion,
};

use super::layout;
use crate::backend::KERNEL_ARGUMENTS;
use crate::error::{Context, Error};

const START_INFO_MAGIC: u32 = 0x336e_c578;
/// The first version with a memory map.
const START_INFO_VERSION: u32 = 1;
const MEMORY_TYPE_RAM: u32 = 1;
const PAGE_BYTES: u64 = 4096;

/// Loads both files into `memory`, writes the start information, and returns the kernel's entry
/// point. Fails if the kernel is not an ELF file with a PVH entry point, or if the files do not
/// fit.
pub fn load(
    memory: &GuestMemoryMmap,
    mut kernel: File,
    mut initramfs: File,
) -> Result<GuestAddress, Error> {
    debug!("loading the kernel");
    let lowest = GuestAddress(layout::HIGH_RAM_START);
    let loaded = Elf::load(memory, None, &mut kernel, Some(lowest))
        .map_err(|error| Error::Kernel(error.to_string()))?;
    let PvhBootCapability::PvhEntryPresent(entry) = loaded.pvh_boot_cap else {
        return Err(Error::Kernel("it has no PVH entry point".to_owned()));
    };

    // The initramfs goes at the top of the RAM below 4 GiB, away from what the kernel sets up.
    let size = initramfs.metadata().context("measure the initramfs")?.len();
    let top = layout::HOLE_START.min(memory.last_addr().0 + 1);
    let paddr = top.saturating_sub(size) / PAGE_BYTES * PAGE_BYTES;
    debug!(
        kernel_end = loaded.kernel_end,
        address = paddr,
        size,
        "loading the initramfs"
    );
    if paddr < loaded.kernel_end {
        return Err(Error::BootFilesTooLarge);
    }
    let len = usize::try_from(size).map_err(|_| Error::BootFilesTooLarge)?;
    memory
        .read_exact_volatile_from(GuestAddress(paddr), &mut initramfs, len)
        .context("load the initramfs")?;

    let module = hvm_modlist_entry {
        paddr,
        size,
        ..Default::default()
    };
    write_start_info(memory, module).context("write the kernel's start information")?;
    Ok(entry)
}

/// Writes the memory map, the command line, the initramfs's location, and the start information
/// that points to them.
fn write_start_info(
    memory: &GuestMemoryMmap,
    initramfs: hvm_modlist_entry,
) -> Result<(), GuestMemoryError> {
    let high_ram = memory.iter().map(|region| {
        let start = region.start_addr().0;
        start.max(layout::HIGH_RAM_START)..start + region.len()
    });
    let mut memmap_entries = 0;
    for range in std::iter::once(0..layout::LOW_RAM_END).chain(high_ram) {
        let entry = hvm_memmap_table_entry {
            addr: range.start,
            size: range.end - range.start,
            type_: MEMORY_TYPE_RAM,
            reserved: 0,
        };
        let offset = u64::from(memmap_entries) * size_of_val(&entry) as u64;
        memory.write_obj(entry, GuestAddress(layout::MEMORY_MAP + offset))?;
        memmap_entries += 1;
    }

    let command_line = format!("{KERNEL_ARGUMENTS}\0");
    memory.write_slice(command_line.as_bytes(), GuestAddress(layout::COMMAND_LINE))?;
    memory.write_obj(initramfs, GuestAddress(layout::MODULE_LIST))?;
    let start_info = hvm_start_info {
        magic: START_INFO_MAGIC,
        version: START_INFO_VERSION,
        nr_modules: 1,
        modlist_paddr: layout::MODULE_LIST,
        cmdline_paddr: layout::COMMAND_LINE,
        rsdp_paddr: layout::ACPI_ROOT,
        memmap_paddr: layout::MEMORY_MAP,
        memmap_entries,
        ..Default::default()
    };
    memory.write_obj(start_info, GuestAddress(layout::START_INFO))
}

#[cfg(test)]
#[path = "boot_test.rs"]
mod tests;
