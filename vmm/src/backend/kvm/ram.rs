//! The guest's RAM: allocates it, saves it to a template, and maps a template's pages into it. A
//! template is a snapshot of a booted guest, from which later guests resume.

#![expect(unsafe_code, reason = "maps files into the guest's memory")]

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use rustix::fs::{MemfdFlags, SeekFrom, memfd_create, seek};
use rustix::io::Errno;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap};
use serde::{Deserialize, Serialize};
use vm_memory::{FileOffset, GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion};

/// RAM is saved in chunks the size of a huge page, so that all unsaved RAM can use huge pages.
const CHUNK_BYTES: u64 = 2 << 20;
const PAGE_BYTES: usize = 4096;

/// A range of RAM made of adjacent saved chunks. A template's memory file holds its extents back to
/// back.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    address: u64,
    len: u64,
}

/// Allocates RAM. The mapping is private and anonymous, so a page costs nothing until the guest
/// touches it.
pub fn new(ranges: &[(GuestAddress, usize)]) -> io::Result<GuestMemoryMmap> {
    let memory = GuestMemoryMmap::from_ranges(ranges).map_err(io::Error::other)?;
    for region in memory.iter() {
        // SAFETY: the range is one whole mapping, and this advice changes none of its bytes.
        // A host without huge pages refuses it, and is only slower.
        let _ = unsafe { madvise(region.as_ptr().cast(), region.size(), Advice::LinuxHugepage) };
    }
    Ok(memory)
}

/// Allocates RAM that [`save`] can save. It is backed by memfds, whose holes show which pages the
/// guest never touched.
pub fn new_saveable(ranges: &[(GuestAddress, usize)]) -> io::Result<GuestMemoryMmap> {
    let in_file = |&(start, len): &(GuestAddress, usize)| {
        let file = File::from(memfd_create("template", MemfdFlags::CLOEXEC)?);
        file.set_len(len as u64)?;
        Ok((start, len, Some(FileOffset::new(file, 0))))
    };
    let ranges: Vec<_> = ranges.iter().map(in_file).collect::<io::Result<_>>()?;
    GuestMemoryMmap::from_ranges_with_files(ranges).map_err(io::Error::other)
}

/// Writes each chunk that is not all zero to `output`, and returns where those chunks belong. Fails
/// unless `memory` comes from [`new_saveable`].
pub fn save(memory: &GuestMemoryMmap, output: &File) -> io::Result<Vec<Extent>> {
    let mut extents = Vec::<Extent>::new();
    let mut saved_bytes = 0;
    let mut chunk = Vec::new();
    for region in memory.iter() {
        let file = region
            .file_offset()
            .ok_or(io::ErrorKind::Unsupported)?
            .file();
        let mut next = 0;
        while let Some(touched) = next_data(file, next)? {
            let start = touched / CHUNK_BYTES * CHUNK_BYTES;
            next = region.len().min(start + CHUNK_BYTES);
            let address = region.start_addr().0 + start;
            let len = next - start;
            chunk.resize(usize::try_from(len).map_err(io::Error::other)?, 0);
            file.read_exact_at(&mut chunk, start)?;
            if !write_sparsely(output, &chunk, saved_bytes)? {
                continue;
            }
            saved_bytes += len;
            match extents.last_mut() {
                Some(last) if last.address + last.len == address => last.len += len,
                _ => extents.push(Extent { address, len }),
            }
        }
    }
    output.set_len(saved_bytes)?;
    Ok(extents)
}

/// Returns the first offset at or after `from` that is not in a hole.
fn next_data(file: &File, from: u64) -> io::Result<Option<u64>> {
    match seek(file, SeekFrom::Data(from)) {
        Err(Errno::NXIO) => Ok(None),
        found => Ok(Some(found?)),
    }
}

/// Writes `chunk` at `offset`, leaving a hole for each page of zeros. Returns whether it wrote any
/// page.
fn write_sparsely(output: &File, chunk: &[u8], offset: u64) -> io::Result<bool> {
    let mut wrote = false;
    for (page, offset) in chunk.chunks(PAGE_BYTES).zip((offset..).step_by(PAGE_BYTES)) {
        if page != [0; PAGE_BYTES] {
            output.write_all_at(page, offset)?;
            wrote = true;
        }
    }
    Ok(wrote)
}

/// Maps the `extents` that [`save`] wrote to `file` over `memory`, copy-on-write, so the file never
/// changes. Nothing may have used `memory` yet. Fails if an extent is outside the RAM.
pub fn restore(memory: &GuestMemoryMmap, file: &File, extents: &[Extent]) -> io::Result<()> {
    let mut offset = 0;
    for extent in extents {
        let len = usize::try_from(extent.len).map_err(io::Error::other)?;
        let slice = memory.get_slice(GuestAddress(extent.address), len);
        let start = slice.map_err(io::Error::other)?.ptr_guard_mut().as_ptr();
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
        // SAFETY: the range lies within one mapping of guest memory, which is accessed only as
        // volatile memory, and it stays mapped with the same rights.
        unsafe { mmap(start.cast(), len, access, flags, file, offset) }?;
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

    /// Only chunks that are not zero are saved, and a restored copy does not see another copy's
    /// writes.
    #[test]
    fn save_and_restore() {
        let original = new_saveable(&RANGES).unwrap();
        let file = tempfile::tempfile().unwrap();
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

    /// The template's jail allows every system call that saving needs.
    #[test]
    fn save_works_in_the_jail() {
        let memory = new_saveable(&RANGES).unwrap();
        memory.write_obj(1_u8, GuestAddress(0)).unwrap();
        let file = tempfile::tempfile().unwrap();
        let save_in_jail = move || {
            crate::jail::drop_privileges().unwrap();
            crate::jail::Jail::for_template().enter().unwrap();
            save(&memory, &file).unwrap()
        };
        let extents = std::thread::spawn(save_in_jail).join().unwrap();
        assert_eq!(extents.len(), 1);
    }

    /// An extent that leaves the guest's memory is refused.
    #[test]
    fn extent_outside_ram_is_refused() {
        let memory = new(&RANGES).unwrap();
        let file = tempfile::tempfile().unwrap();
        let address = 8 * MIB;
        let len = 2 * MIB;
        assert!(restore(&memory, &file, &[Extent { address, len }]).is_err());
    }
}
