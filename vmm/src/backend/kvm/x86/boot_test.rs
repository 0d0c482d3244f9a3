use std::io::{Seek, Write};

use linux_loader::elf::{ELFDATA2LSB, Elf64_Ehdr, Elf64_Phdr, PT_LOAD, PT_NOTE};
use vm_memory::ByteValued;

use super::*;
use crate::backend::kvm::x86::{acpi, generation};

const LOAD_ADDRESS: u64 = 16 << 20;
const ENTRY: u32 = 0x100_0040;
const PVH_NOTE: u32 = 18;

fn ram(bytes: u64) -> GuestMemoryMmap {
    GuestMemoryMmap::from_ranges(&layout::ram_ranges(bytes)).unwrap()
}

fn file(contents: &[u8]) -> File {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(contents).unwrap();
    file.rewind().unwrap();
    file
}

/// Returns a minimal ELF kernel with one note of `note_type`, and one segment of 1 MiB that
/// contains only that note.
fn kernel(note_type: u32) -> File {
    let mut header = Elf64_Ehdr {
        e_entry: LOAD_ADDRESS,
        e_phoff: 64,
        e_phentsize: 56,
        e_phnum: 2,
        ..Default::default()
    };
    header.e_ident[..6].copy_from_slice(&[0x7f, b'E', b'L', b'F', 2, ELFDATA2LSB]);
    let [load, notes] = [PT_LOAD, PT_NOTE].map(|p_type| Elf64_Phdr {
        p_type,
        p_offset: 64 + 2 * 56,
        p_paddr: LOAD_ADDRESS,
        p_filesz: 20,
        p_memsz: 1 << 20,
        ..Default::default()
    });
    let note = [4, 4, note_type, u32::from_le_bytes(*b"Xen\0"), ENTRY];
    let note = note.map(u32::to_le_bytes).concat();
    file(&[header.as_slice(), load.as_slice(), notes.as_slice(), &note].concat())
}

fn read<T: ByteValued>(memory: &GuestMemoryMmap, address: u64) -> T {
    memory.read_obj(GuestAddress(address)).unwrap()
}

/// The start information has the initramfs, and the RAM on both sides of the device hole.
#[test]
fn start_info_lists_initramfs_and_ram() {
    let memory = ram(5 << 30);
    let entry = load(&memory, kernel(PVH_NOTE), file(b"cpio")).unwrap();
    assert_eq!(entry.0, u64::from(ENTRY));

    let info: hvm_start_info = read(&memory, layout::START_INFO);
    let module: hvm_modlist_entry = read(&memory, info.modlist_paddr);
    assert!(module.paddr < 3 << 30 && module.size == 4);
    assert_eq!(&read::<[u8; 4]>(&memory, module.paddr), b"cpio");
    let map: Vec<_> = (0..u64::from(info.memmap_entries))
        .map(|index| read::<hvm_memmap_table_entry>(&memory, info.memmap_paddr + 24 * index))
        .map(|entry| entry.addr..entry.addr + entry.size)
        .collect();
    assert_eq!(map, [0..640 << 10, 1 << 20..3 << 30, 4 << 30..6 << 30]);
}

/// Files that cannot boot are refused, and the error says why.
#[test]
fn unbootable_files_name_the_cause() {
    for (kernel, initramfs_bytes, cause) in [
        (file(&[0; 4096]), 4, "must be an ELF"),
        (kernel(PVH_NOTE + 1), 4, "no PVH entry point"),
        (kernel(PVH_NOTE), (1 << 20) + 1, "do not fit"),
    ] {
        let error = load(&ram(18 << 20), kernel, file(&vec![0; initramfs_bytes])).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}

/// Every ACPI table can be reached from the root pointer, and has a valid checksum.
#[test]
fn acpi_tables_are_linked_and_valid() {
    let memory = ram(2 << 20);
    let slots: Vec<_> = (0..6).map(layout::virtio_slot).collect();
    acpi::write_tables(&memory, 64, &slots).unwrap();
    let table = |address: u64, signature: &[u8]| {
        let mut bytes = vec![0; read::<u32>(&memory, address + 4) as usize];
        memory
            .read_slice(&mut bytes, GuestAddress(address))
            .unwrap();
        assert!(bytes.starts_with(signature));
        assert_eq!(bytes.iter().copied().fold(0, u8::wrapping_add), 0);
        bytes
    };
    let xsdt = read(&memory, layout::ACPI_ROOT + 24);
    table(xsdt, b"XSDT");
    let [fadt, madt]: [u64; 2] = read(&memory, xsdt + 36);
    table(fadt, b"FACP");
    assert_eq!(table(madt, b"APIC").len(), 44 + 64 * 8 + 12);
    let dsdt = table(read(&memory, fadt + 140), b"DSDT");
    assert_eq!(dsdt.windows(8).filter(|id| id == b"LNRO0005").count(), 6);
}

#[test]
fn each_generation_has_a_new_id() {
    let memory = ram(2 << 20);
    let [first, second] = [(); 2].map(|()| {
        generation::write_new_id(&memory).unwrap();
        read::<[u8; 16]>(&memory, layout::GENERATION_ID)
    });
    assert_ne!(first, second);
}
