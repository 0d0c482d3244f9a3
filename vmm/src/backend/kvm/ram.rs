//! The guest's RAM: new, or laid over the pages that a template has saved.

#![expect(unsafe_code, reason = "maps files into the guest's memory")]

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use rustix::fs::{MemfdFlags, SeekFrom, memfd_create, seek};
use rustix::io::Errno;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap};
use serde::{Deserialize, Serialize};
use vm_memory::{FileOffset, GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion};

/// RAM is saved in pieces of a huge page's size, so that all the rest can have huge pages.
const PIECE_BYTES: u64 = 2 << 20;
const PAGE_BYTES: usize = 4096;

/// Saved pieces that follow each other in RAM. A template's file has its extents end to end.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    address: u64,
    len: u64,
}

/// Private and anonymous, so it costs the host nothing until the guest touches it.
pub fn new(ranges: &[(GuestAddress, usize)]) -> io::Result<GuestMemoryMmap> {
    let memory = GuestMemoryMmap::from_ranges(ranges).map_err(io::Error::other)?;
    for region in memory.iter() {
        // SAFETY: the range is one whole mapping, and this advice changes none of its bytes.
        // A host without huge pages refuses it, and is only slower.
        let _ = unsafe { madvise(region.as_ptr().cast(), region.size(), Advice::LinuxHugepage) };
    }
    Ok(memory)
}

/// RAM for [`save`]. It is in files, whose holes tell what the guest has never touched.
pub fn to_save(ranges: &[(GuestAddress, usize)]) -> io::Result<GuestMemoryMmap> {
    let in_file = |&(start, len): &(GuestAddress, usize)| {
        let file = File::from(memfd_create("template", MemfdFlags::CLOEXEC)?);
        file.set_len(len as u64)?;
        Ok((start, len, Some(FileOffset::new(file, 0))))
    };
    let ranges: Vec<_> = ranges.iter().map(in_file).collect::<io::Result<_>>()?;
    GuestMemoryMmap::from_ranges_with_files(ranges).map_err(io::Error::other)
}

/// Writes each piece that is not all zero to `output`.
pub fn save(memory: &GuestMemoryMmap, output: &File) -> io::Result<Vec<Extent>> {
    let (mut extents, mut saved) = (Vec::<Extent>::new(), 0);
    let mut piece = Vec::new();
    for region in memory.iter() {
        let file = region
            .file_offset()
            .ok_or(io::ErrorKind::Unsupported)?
            .file();
        let mut next = 0;
        while let Some(touched) = next_data(file, next)? {
            let start = touched / PIECE_BYTES * PIECE_BYTES;
            next = region.len().min(start + PIECE_BYTES);
            let (address, len) = (region.start_addr().0 + start, next - start);
            piece.resize(usize::try_from(len).map_err(io::Error::other)?, 0);
            file.read_exact_at(&mut piece, start)?;
            if !write_sparsely(output, &piece, saved)? {
                continue;
            }
            saved += len;
            match extents.last_mut() {
                Some(last) if last.address + last.len == address => last.len += len,
                _ => extents.push(Extent { address, len }),
            }
        }
    }
    output.set_len(saved)?;
    Ok(extents)
}

fn next_data(file: &File, from: u64) -> io::Result<Option<u64>> {
    match seek(file, SeekFrom::Data(from)) {
        Err(Errno::NXIO) => Ok(None),
        found => Ok(Some(found?)),
    }
}

/// Leaves a hole for each page of zeros, and says whether there was any other.
fn write_sparsely(output: &File, piece: &[u8], at: u64) -> io::Result<bool> {
    let mut wrote = false;
    for (page, at) in piece.chunks(PAGE_BYTES).zip((at..).step_by(PAGE_BYTES)) {
        if page != [0; PAGE_BYTES] {
            output.write_all_at(page, at)?;
            wrote = true;
        }
    }
    Ok(wrote)
}

/// Maps what [`save`] wrote, copy-on-write. Nothing may have used `memory` yet.
pub fn restore(memory: &GuestMemoryMmap, saved: &File, extents: &[Extent]) -> io::Result<()> {
    let mut offset = 0;
    for extent in extents {
        let len = usize::try_from(extent.len).map_err(io::Error::other)?;
        let slice = memory.get_slice(GuestAddress(extent.address), len);
        let start = slice.map_err(io::Error::other)?.ptr_guard_mut().as_ptr();
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
        // SAFETY: the range lies within one mapping of guest memory, which is accessed only as
        // volatile memory, and it stays mapped with the same rights.
        unsafe { mmap(start.cast(), len, access, flags, saved, offset) }?;
        offset += extent.len;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use vm_memory::Bytes;

    use super::*;

    const MIB: u64 = 1 << 20;
    const RANGES: [(GuestAddress, usize); 2] = [
        (GuestAddress(0), 9 << 20),
        (GuestAddress(64 * MIB), 4 << 20),
    ];

    #[test]
    fn only_what_is_not_zero_is_saved_and_no_copy_sees_anothers_writes() {
        let (original, file) = (to_save(&RANGES).unwrap(), tempfile::tempfile().unwrap());
        let marks = [
            (2 * MIB - 4, 1_u64 << 32 | 2),
            (4 * MIB, 0),
            (9 * MIB - 8, 3),
            (66 * MIB, 4),
        ];
        for (address, value) in marks {
            original.write_obj(value, GuestAddress(address)).unwrap();
        }
        let extents = save(&original, &file).unwrap();
        let expected = [(0, 4), (8, 1), (66, 2)].map(|(address, len)| Extent {
            address: address * MIB,
            len: len * MIB,
        });
        assert_eq!(extents, expected);

        for _ in 0..2 {
            let copy = new(&RANGES).unwrap();
            restore(&copy, &file, &extents).unwrap();
            for (address, value) in marks {
                assert_eq!(copy.read_obj::<u64>(GuestAddress(address)).unwrap(), value);
                copy.write_obj(u64::MAX, GuestAddress(address)).unwrap();
            }
        }
    }

    #[test]
    fn an_extent_that_leaves_the_guests_memory_is_refused() {
        let (memory, file) = (new(&RANGES).unwrap(), tempfile::tempfile().unwrap());
        let (address, len) = (8 * MIB, 2 * MIB);
        assert!(restore(&memory, &file, &[Extent { address, len }]).is_err());
    }
}
