//! Creates the empty ext4 disk that stores a sandbox's writes.
//!
//! `mke2fs` is too slow to run at every start, but it writes only a few dozen blocks to a sparse
//! file. So it runs once for each disk size, and those blocks are cached and copied into each new
//! disk. The cache entry is a series of records: an 8-byte little-endian offset, then the block at
//! that offset.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use rustix::fs::SeekFrom;
use rustix::io::Errno;
use tracing::warn;

use crate::cache::Cache;
use crate::digest::Digest;
use crate::error::IoContext;
use crate::host::HostCommand;
use crate::{Error, NoProgress, Result, packages};

const BLOCK_SIZE: usize = 4096;
const MIN_DISK_BYTES: u64 = 16 << 20;
const MAX_DISK_BYTES: u64 = 8 << 40;

/// Every option is explicit, so that the host's `mke2fs.conf` has no effect. The options are part
/// of the cache key.
///
/// `discard` punches holes in the file, so `mke2fs` knows that the inode tables are zero and marks
/// them as such, and the guest need not initialise them. Without backup superblocks, the number of
/// blocks to write hardly grows with the disk's size.
const MKE2FS_OPTIONS: &[&str] = &[
    "-qF",
    "-b4096",
    "-I256",
    "-i8192",
    "-m0",
    "-Onone,has_journal,ext_attr,dir_index,filetype,extent,flex_bg,sparse_super,sparse_super2,\
     large_file,huge_file,uninit_bg,dir_nlink,extra_isize",
    "-Ediscard,lazy_journal_init=1,num_backup_sb=0,root_owner=0:0",
];

/// Creates a sparse ext4 disk of `bytes`, rounded down to whole blocks. The first call for a size
/// runs `mke2fs` and caches its blocks. Fails if `path` exists, or if the size is under 16 MiB or
/// over 8 TiB.
pub(crate) fn create(cache: &Cache, path: &Path, bytes: u64) -> Result<()> {
    if !(MIN_DISK_BYTES..=MAX_DISK_BYTES).contains(&bytes) {
        return Err(Error::InvalidDiskSize(bytes));
    }
    let bytes = bytes - bytes % BLOCK_SIZE as u64;
    let key = format!(
        "disks/{bytes}-{}",
        Digest::of(MKE2FS_OPTIONS.concat()).short()
    );
    let entry = cache.get_or_create(&key, &NoProgress, |work, entry| {
        packages::require(packages::DISK)?;
        let disk = work.path("disk");
        let file = File::create_new(&disk).context("create", &disk)?;
        file.set_len(bytes).context("size", &disk)?;
        HostCommand::new("mke2fs")
            .args(MKE2FS_OPTIONS)
            .arg(&disk)
            .run()?;
        let records = read_records(&file).context("read", &disk)?;
        fs::write(entry, records).context("write", entry)
    })?;
    let records = fs::read(&entry).context("read", &entry)?;

    let disk = File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(path)
        .context("create", path)?;
    let written = write_records(&disk, bytes, &records);
    if written.is_err()
        && let Err(error) = fs::remove_file(path)
    {
        warn!(%error, ?path, "cannot remove an incomplete disk");
    }
    written.context("write", path)
}

/// Sets the size of `disk`, and writes each cached block at its offset.
fn write_records(disk: &File, bytes: u64, mut records: &[u8]) -> io::Result<()> {
    disk.set_len(bytes)?;
    while let Some((offset, rest)) = records.split_first_chunk()
        && let Some((block, rest)) = rest.split_first_chunk::<BLOCK_SIZE>()
    {
        disk.write_all_at(block, u64::from_le_bytes(*offset))?;
        records = rest;
    }
    Ok(())
}

/// Returns a record for each block of `disk` that is not all zeros.
fn read_records(disk: &File) -> io::Result<Vec<u8>> {
    let mut records = Vec::new();
    let mut block = [0; BLOCK_SIZE];
    let mut offset = 0;
    loop {
        offset = match rustix::fs::seek(disk, SeekFrom::Data(offset)) {
            // There is no data after `offset`.
            Err(Errno::NXIO) => return Ok(records),
            data => data? / BLOCK_SIZE as u64 * BLOCK_SIZE as u64,
        };
        disk.read_exact_at(&mut block, offset)?;
        if block != [0; BLOCK_SIZE] {
            records.extend(offset.to_le_bytes());
            records.extend(block);
        }
        offset += BLOCK_SIZE as u64;
    }
}
