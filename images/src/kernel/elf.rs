//! Extracts the ELF kernel from an x86 bzImage, and checks that it has a PVH entry point.
//!
//! A bzImage is setup code and a decompressor around a compressed ELF file, the "payload". A kernel
//! declares its PVH entry point in an ELF note. PVH is the boot protocol with which the VMM jumps
//! straight into the kernel, without firmware.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use tracing::debug;

use crate::cache::Cache;
use crate::compression::Compression;
use crate::digest::Digest;
use crate::error::IoContext;
use crate::{Error, Progress, Result};

const MAX_KERNEL_BYTES: u64 = 1 << 30;
/// How much of each note segment is searched.
const MAX_NOTES_BYTES: usize = 1 << 16;

// Offsets in the setup header of a bzImage, from Linux's `Documentation/arch/x86/boot.rst`.
const SETUP_SECTORS: usize = 0x1f1;
const HEADER_MAGIC: usize = 0x202;
const PAYLOAD_OFFSET: usize = 0x248;
const PAYLOAD_LENGTH: usize = 0x24c;

const ELF64_MAGIC: &[u8] = b"\x7fELF\x02\x01";
const PT_NOTE: usize = 4;
const XEN_ELFNOTE_PHYS32_ENTRY: usize = 18;

/// Returns the path of a bootable ELF file for the user's kernel at `path`. That is `path` itself
/// for an ELF file. From a bzImage, the ELF file is extracted into the cache on first use. Fails if
/// the kernel is damaged or has no PVH entry point.
pub(super) fn prepare(cache: &Cache, path: &Path, progress: &dyn Progress) -> Result<PathBuf> {
    let file = File::open(path).context("open the kernel", path)?;
    if read_at(&file, 0, ELF64_MAGIC.len()).is_some_and(|magic| magic == ELF64_MAGIC) {
        check_pvh_entry(&file, path)?;
        return std::path::absolute(path).context("find", path);
    }

    let mut bzimage = Vec::new();
    file.take(MAX_KERNEL_BYTES)
        .read_to_end(&mut bzimage)
        .context("read the kernel", path)?;
    let key = format!("kernels/unpacked-{}", Digest::of(&bzimage).short());
    cache.get_or_create(&key, progress, |_, vmlinux| {
        extract_from_bzimage(&bzimage, path, vmlinux)
    })
}

/// Writes the ELF kernel inside `bzimage` to `vmlinux`, and fails unless that kernel has a PVH
/// entry point. `origin` is the path that errors show.
pub(super) fn extract_from_bzimage(bzimage: &[u8], origin: &Path, vmlinux: &Path) -> Result<()> {
    let Some((payload, size)) = find_payload(bzimage) else {
        return Err(bad_kernel(
            origin,
            "it is neither an ELF file nor a bzImage",
        ));
    };
    let compression = Compression::detect(payload);
    if compression == Compression::None {
        return Err(bad_kernel(
            origin,
            "it is compressed with something other than gzip, xz or zstd",
        ));
    }

    // Stop at the stated size. Otherwise the decoder would fail on the four bytes that state it.
    let mut kernel = Vec::new();
    compression
        .decode(payload)
        .and_then(|decoder| {
            decoder
                .take(size.min(MAX_KERNEL_BYTES))
                .read_to_end(&mut kernel)
        })
        .map_err(|error| bad_kernel(origin, &format!("it is damaged ({error})")))?;

    fs::write(vmlinux, kernel).context("write", vmlinux)?;
    check_pvh_entry(&File::open(vmlinux).context("open", vmlinux)?, origin)
}

/// Returns a bzImage's compressed kernel, and the uncompressed size from its last four bytes.
/// Returns `None` for any other file.
fn find_payload(bzimage: &[u8]) -> Option<(&[u8], u64)> {
    if !bzimage.get(HEADER_MAGIC..)?.starts_with(b"HdrS") {
        return None;
    }
    // The payload's offset is counted from the end of the boot sector and the setup sectors.
    let setup_bytes = (read_le(bzimage, SETUP_SECTORS, 1)? + 1) * 512;
    let start = setup_bytes + read_le(bzimage, PAYLOAD_OFFSET, 4)?;
    let length = read_le(bzimage, PAYLOAD_LENGTH, 4)?;

    let payload = bzimage.get(start..)?.get(..length)?;
    let size = u32::from_le_bytes(*payload.last_chunk()?);
    Some((payload, size.into()))
}

/// Fails unless the ELF `file` is complete and has a PVH entry point. `origin` is the path that
/// errors show.
pub(super) fn check_pvh_entry(file: &File, origin: &Path) -> Result<()> {
    match has_pvh_entry(file) {
        Some(true) => Ok(()),
        Some(false) => Err(bad_kernel(origin, "it has no PVH entry point")),
        None => Err(bad_kernel(origin, "it is cut short or damaged")),
    }
}

/// Returns whether the ELF `file` has the PVH note, or `None` if a header or a segment is
/// truncated.
fn has_pvh_entry(file: &File) -> Option<bool> {
    let elf_header = read_at(file, 0, 64)?;
    let table_offset = read_le(&elf_header, 32, 8)?; // e_phoff
    let entry_size = read_le(&elf_header, 54, 2)?; // e_phentsize
    let entry_count = read_le(&elf_header, 56, 2)?; // e_phnum

    let mut found = false;
    for index in 0..entry_count {
        let program_header = read_at(file, table_offset.checked_add(index * entry_size)?, 56)?;
        let kind = read_le(&program_header, 0, 4)?; // p_type
        let offset = read_le(&program_header, 8, 8)?; // p_offset
        let size = read_le(&program_header, 32, 8)?; // p_filesz

        // Read the last byte of every segment, to detect a truncated file.
        read_at(file, offset.checked_add(size)?.saturating_sub(1), 1)?;
        if kind == PT_NOTE {
            found |= contains_pvh_note(&read_at(file, offset, size.min(MAX_NOTES_BYTES))?);
        }
    }
    Some(found)
}

/// Returns whether a note segment has the Xen note that declares a PVH entry point. Each note is a
/// 12-byte header, a name and a value, each padded to 4 bytes.
fn contains_pvh_note(mut notes: &[u8]) -> bool {
    while let Some(name_size) = read_le(notes, 0, 4)
        && let Some(value_size) = read_le(notes, 4, 4)
        && let Some(kind) = read_le(notes, 8, 4)
    {
        if kind == XEN_ELFNOTE_PHYS32_ENTRY && notes.get(12..12 + name_size) == Some(b"Xen\0") {
            return true;
        }
        let note_size = 12 + name_size.next_multiple_of(4) + value_size.next_multiple_of(4);
        notes = notes.get(note_size..).unwrap_or_default();
    }
    false
}

/// Reads exactly `length` bytes at `offset`, or returns `None`.
fn read_at(file: &File, offset: usize, length: usize) -> Option<Vec<u8>> {
    let mut bytes = vec![0; length];
    file.read_exact_at(&mut bytes, offset as u64)
        .inspect_err(|error| debug!(%error, offset, length, "cannot read part of the kernel"))
        .ok()?;
    Some(bytes)
}

/// Returns the little-endian number of `width` bytes at `offset`, or `None` if `bytes` is too
/// short.
fn read_le(bytes: &[u8], offset: usize, width: usize) -> Option<usize> {
    let mut value = 0;
    for &byte in bytes.get(offset..offset + width)?.iter().rev() {
        value = value << 8 | usize::from(byte);
    }
    Some(value)
}

fn bad_kernel(path: &Path, reason: &str) -> Error {
    Error::BadKernel {
        path: path.into(),
        reason: reason.into(),
    }
}
