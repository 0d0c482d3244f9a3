//! Checksums of what the guest left in a file. They recognise the same bytes in another inode, as
//! after `git stash` and `git stash pop`, or after another journal's `undo`.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

/// The checksum of a larger file covers only samples of it.
pub(crate) const MAX_CHECKSUMMED_BYTES: u64 = 256 << 10;
const SAMPLES: u64 = 32;
const SAMPLE_BYTES: u64 = 4096;

/// Returns the checksum of a file with this content, which is never 0.
pub(crate) fn checksum_of_bytes(content: &[u8]) -> u64 {
    (1 << 32) | u64::from(crc32fast::hash(content))
}

/// Returns the checksum of `file`, which has `size` bytes. Moves the file's position.
pub(crate) fn checksum_of_file(file: &File, size: u64) -> io::Result<u64> {
    let mut content = Vec::new();
    let mut read = |offset: u64, length: u64| {
        let start = content.len();
        let length = length.min(size.saturating_sub(offset));
        content.resize(start + usize::try_from(length).unwrap_or(0), 0);
        file.read_exact_at(content.get_mut(start..).unwrap_or_default(), offset)
    };
    if size <= MAX_CHECKSUMMED_BYTES {
        read(0, size)?;
    } else {
        for sample in 0..SAMPLES {
            // Samples of holes would tell nothing about a sparse file.
            match seek(file, SeekFrom::Data(size / SAMPLES * sample)) {
                Err(Errno::NXIO) => break,
                offset => read(offset?, SAMPLE_BYTES)?,
            }
        }
    }
    Ok(checksum_of_bytes(&content))
}
