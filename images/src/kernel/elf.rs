//! Gets the ELF kernel out of an x86 bzImage, and checks that it can be entered by PVH.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::cache::Cache;
use crate::compression::Compression;
use crate::digest::Digest;
use crate::error::At;
use crate::{Error, Progress, Result};

const LARGEST: u64 = 1 << 30;

// The setup header, from Linux's `Documentation/arch/x86/boot.rst`.
const SETUP_SECTORS: usize = 0x1f1;
const HEADER_MAGIC: usize = 0x202;
const PAYLOAD_OFFSET: usize = 0x248;
const PAYLOAD_LENGTH: usize = 0x24c;

const ELF64_MAGIC: &[u8] = b"\x7fELF\x02\x01";
const PT_NOTE: usize = 4;
const XEN_ELFNOTE_PHYS32_ENTRY: usize = 18;

/// The user's own kernel: itself if it is an ELF file, else what is inside it.
pub(super) fn obtain(cache: &Cache, path: &Path, progress: &dyn Progress) -> Result<PathBuf> {
    let file = File::open(path).at("open the kernel", path)?;
    if read_at(&file, 0, ELF64_MAGIC.len()).is_some_and(|magic| magic == ELF64_MAGIC) {
        check(&file, path)?;
        return std::path::absolute(path).at("find", path);
    }
    let mut image = Vec::new();
    file.take(LARGEST)
        .read_to_end(&mut image)
        .at("read the kernel", path)?;
    let entry = format!("kernels/unpacked-{}", Digest::of(&image).short());
    cache.ensure(&entry, progress, |_, vmlinux| {
        extract(&image, path, vmlinux)
    })
}

/// Writes the kernel inside `image`, which was read from `origin`, to `vmlinux`.
pub(super) fn extract(image: &[u8], origin: &Path, vmlinux: &Path) -> Result<()> {
    let (payload, size) =
        payload(image).ok_or_else(|| bad(origin, "it is neither an ELF file nor a bzImage"))?;
    let compression = Compression::of(payload);
    if compression == Compression::None {
        return Err(bad(
            origin,
            "it is compressed with something other than gzip, xz or zstd",
        ));
    }
    // Stopping at the stated size spares the decoder the four bytes that state it.
    let mut kernel = Vec::new();
    let decoded = compression
        .decode(payload)
        .and_then(|decoder| decoder.take(size.min(LARGEST)).read_to_end(&mut kernel));
    decoded.map_err(|error: io::Error| bad(origin, &format!("it is damaged ({error})")))?;
    fs::write(vmlinux, kernel).at("write", vmlinux)?;
    check(&File::open(vmlinux).at("open", vmlinux)?, origin)
}

/// The compressed kernel, and its uncompressed size, with which it ends.
fn payload(image: &[u8]) -> Option<(&[u8], u64)> {
    if !image.get(HEADER_MAGIC..)?.starts_with(b"HdrS") {
        return None;
    }
    let start = (number(image, SETUP_SECTORS, 1)? + 1) * 512 + number(image, PAYLOAD_OFFSET, 4)?;
    let payload = image
        .get(start..)?
        .get(..number(image, PAYLOAD_LENGTH, 4)?)?;
    Some((payload, u32::from_le_bytes(*payload.last_chunk()?).into()))
}

pub(super) fn check(file: &File, origin: &Path) -> Result<()> {
    match has_pvh_entry(file) {
        Some(true) => Ok(()),
        Some(false) => Err(bad(origin, "it has no PVH entry point")),
        None => Err(bad(origin, "it is cut short or damaged")),
    }
}

fn has_pvh_entry(file: &File) -> Option<bool> {
    let header = read_at(file, 0, 64)?;
    let (table, stride, count) = (
        number(&header, 32, 8)?,
        number(&header, 54, 2)?,
        number(&header, 56, 2)?,
    );
    let mut found = false;
    for index in 0..count {
        let segment = read_at(file, table.checked_add(index * stride)?, 56)?;
        let (kind, offset, size) = (
            number(&segment, 0, 4)?,
            number(&segment, 8, 8)?,
            number(&segment, 32, 8)?,
        );
        read_at(file, offset.checked_add(size)?.saturating_sub(1), 1)?;
        if kind != PT_NOTE {
            continue;
        }
        let notes = read_at(file, offset, size.min(1 << 16))?;
        let mut rest = notes.as_slice();
        while let (Some(name), Some(value), Some(kind)) =
            (number(rest, 0, 4), number(rest, 4, 4), number(rest, 8, 4))
        {
            found |= kind == XEN_ELFNOTE_PHYS32_ENTRY && rest.get(12..12 + name) == Some(b"Xen\0");
            rest = rest
                .get(12 + name.next_multiple_of(4) + value.next_multiple_of(4)..)
                .unwrap_or_default();
        }
    }
    Some(found)
}

fn read_at(file: &File, offset: usize, length: usize) -> Option<Vec<u8>> {
    let mut bytes = vec![0; length];
    file.read_exact_at(&mut bytes, offset as u64)
        .ok()
        .map(|()| bytes)
}

/// A little-endian number of `width` bytes.
fn number(bytes: &[u8], offset: usize, width: usize) -> Option<usize> {
    Some(
        bytes
            .get(offset..offset + width)?
            .iter()
            .rev()
            .fold(0, |value, &byte| value << 8 | usize::from(byte)),
    )
}

fn bad(path: &Path, reason: &str) -> Error {
    Error::BadKernel {
        path: path.into(),
        reason: reason.into(),
    }
}
