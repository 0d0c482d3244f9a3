//! The empty ext4 disk that takes a sandbox's writes.
//!
//! `mke2fs` is too slow for every start, but all it leaves in a sparse file is a few dozen blocks.
//! Those are cached for each size, as records of an offset and a block, and written out again.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use rustix::fs::SeekFrom;
use rustix::io::Errno;

use crate::cache::Cache;
use crate::digest::Digest;
use crate::error::At;
use crate::host::Tool;
use crate::{Error, Result, Silent, packages};

const BLOCK: usize = 4096;
const SMALLEST: u64 = 16 << 20;
const LARGEST: u64 = 8 << 40;

/// Everything is spelled out, so that the host's `mke2fs.conf` has no say. Discarding a file punches
/// holes, from which `mke2fs` knows that the inode tables are zero and marks them so: the guest has
/// none to initialise. Without backup superblocks, the blocks to write hardly grow with the size.
const OPTIONS: &[&str] = &[
    "-qF",
    "-b4096",
    "-I256",
    "-i8192",
    "-m0",
    "-Onone,has_journal,ext_attr,dir_index,filetype,extent,flex_bg,sparse_super,sparse_super2,\
     large_file,huge_file,uninit_bg,dir_nlink,extra_isize",
    "-Ediscard,lazy_journal_init=1,num_backup_sb=0,root_owner=0:0",
];

pub(crate) fn create(cache: &Cache, path: &Path, bytes: u64) -> Result<()> {
    if !(SMALLEST..=LARGEST).contains(&bytes) {
        return Err(Error::Unsupported(format!(
            "a disk of {bytes} bytes is not possible. Give --disk a size from 16M to 8T"
        )));
    }
    let bytes = bytes - bytes % BLOCK as u64;
    let key = format!("disks/{bytes}-{}", Digest::of(OPTIONS.concat()).short());
    let template = cache.ensure(&key, &Silent, |work, template| {
        packages::require(packages::DISK)?;
        let disk = work.path("disk");
        let file = File::create_new(&disk).at("create", &disk)?;
        file.set_len(bytes).at("size", &disk)?;
        Tool::new("mke2fs").args(OPTIONS).arg(&disk).run()?;
        let records = used_blocks(&file).at("read", &disk)?;
        fs::write(template, records).at("write", template)
    })?;
    let records = fs::read(&template).at("read", &template)?;

    let disk = File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(path)
        .at("create", path)?;
    let written = fill(&disk, bytes, &records);
    if written.is_err() {
        let _ = fs::remove_file(path);
    }
    written.at("write", path)
}

fn fill(disk: &File, bytes: u64, mut records: &[u8]) -> std::io::Result<()> {
    disk.set_len(bytes)?;
    while let Some((offset, rest)) = records.split_first_chunk()
        && let Some((block, rest)) = rest.split_first_chunk::<BLOCK>()
    {
        disk.write_all_at(block, u64::from_le_bytes(*offset))?;
        records = rest;
    }
    Ok(())
}

fn used_blocks(disk: &File) -> std::io::Result<Vec<u8>> {
    let mut records = Vec::new();
    let mut block = [0; BLOCK];
    let mut offset = 0;
    loop {
        offset = match rustix::fs::seek(disk, SeekFrom::Data(offset)) {
            Err(Errno::NXIO) => return Ok(records),
            data => data? / BLOCK as u64 * BLOCK as u64,
        };
        disk.read_exact_at(&mut block, offset)?;
        if block != [0; BLOCK] {
            records.extend(offset.to_le_bytes());
            records.extend(block);
        }
        offset += BLOCK as u64;
    }
}
