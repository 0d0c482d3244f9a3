//! Reads the entries of an untrusted tar in order, with bounded memory.
//!
//! A tar is a series of 512-byte blocks. Each entry is a header block and then its content, padded
//! to a whole block. A block of zeros ends the archive. The header's fields are small, so an entry
//! may be preceded by *extension* entries whose content overrides them:
//!
//! - A **PAX** extension holds `KEY=VALUE` records: `path`, `size`, `SCHILY.xattr.NAME` and so on.
//! - A **GNU** long name or long link holds one path. We treat it as a `path` or `linkpath` record.
//!
//! A *sparse* file stores only its *extents*, the ranges that are not holes. The list of extents is
//! in the header and extra blocks (GNU), or at the start of the content (PAX 1.0).
//!
//! The `tar` crate decodes each header, but we do not use its iterator. That buffers extensions of
//! any size, and splits PAX records at newlines, which are ordinary bytes in an attribute such as
//! `security.capability`.

#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic
)]

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read, Take};
use std::str::FromStr;

use tar::{EntryType, GnuExtSparseHeader, GnuSparseHeader, Header};

use crate::limits::{self, Budget};

const BLOCK_SIZE: u64 = 512;

/// The PAX records that apply to one entry, by key.
type PaxRecords = BTreeMap<Vec<u8>, Vec<u8>>;

/// One file in a tar, with its extensions applied.
#[derive(Debug)]
pub(crate) struct Entry {
    pub path: Vec<u8>,
    pub kind: EntryKind,
    pub attributes: Attributes,
}

#[derive(Debug)]
pub(crate) enum EntryKind {
    /// A regular file. The stream holds the bytes of the extents, in order. The rest of the file is
    /// zero.
    File {
        size: u64,
        extents: Vec<Extent>,
    },
    Directory,
    Symlink(Vec<u8>),
    HardLink(Vec<u8>),
    CharDevice(u32, u32),
    BlockDevice(u32, u32),
    Fifo,
}

/// A range of a file whose bytes are stored in the tar.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Extent {
    pub offset: u64,
    pub length: u64,
}

#[derive(Debug, Default)]
pub(crate) struct Attributes {
    /// Permissions, with the set-id and sticky bits.
    pub mode: u16,
    pub uid: u32,
    pub gid: u32,
    pub mtime: i64,
    pub xattrs: Vec<(Vec<u8>, Vec<u8>)>,
}

/// A tar reader. Its `Read` implementation gives the content of the entry that `next` last
/// returned.
pub(crate) struct TarStream<R> {
    /// The tar, limited to the section that is being read: a header, content or padding.
    section: Take<R>,
    /// The offset in the tar at which that section ends.
    section_end: u64,
}

impl<R: Read> TarStream<R> {
    pub fn new(reader: R) -> Self {
        Self {
            section: reader.take(0),
            section_end: 0,
        }
    }

    /// Returns the offset in the tar of the next byte to be read.
    pub fn position(&self) -> u64 {
        self.section_end - self.section.limit()
    }

    /// Returns the next entry, or `None` at the end of the tar. Skips any content that was not
    /// read. Fails if the tar is malformed, or if one entry's extensions exceed the size limit.
    pub fn next(&mut self) -> io::Result<Option<Entry>> {
        let mut records = PaxRecords::new();
        let mut budget = limits::MAX_HEADER_BYTES.budget();
        loop {
            let Some(header) = self.next_header()? else {
                if !records.is_empty() {
                    return Err(truncated());
                }
                return Ok(None);
            };
            let kind = header.entry_type();
            let is_extension = kind.is_pax_local_extensions()
                || kind.is_pax_global_extensions()
                || kind.is_gnu_longname()
                || kind.is_gnu_longlink();
            if !is_extension {
                return self.parse_entry(&header, records, &mut budget).map(Some);
            }

            let size = header.entry_size()?;
            spend(&mut budget, size.saturating_add(BLOCK_SIZE))?;
            self.start_section(size)?;
            let mut extension = Vec::new();
            self.read_to_end(&mut extension)?;

            match kind {
                EntryType::GNULongName => {
                    records.insert(b"path".into(), bytes_before(&extension, 0).into());
                }
                EntryType::GNULongLink => {
                    records.insert(b"linkpath".into(), bytes_before(&extension, 0).into());
                }
                EntryType::XHeader => parse_pax_records(&extension, &mut records)?,
                // Global PAX records are ignored, as in container engines.
                _ => {}
            }
        }
    }

    /// Skips to the next header and verifies its checksum. Returns `None` at the end of the tar.
    ///
    /// Some image builders omit the end marker, or even the last entry's padding, so both are
    /// optional.
    fn next_header(&mut self) -> io::Result<Option<Header>> {
        io::copy(self, &mut io::sink())?;
        let padding = self.section_end.wrapping_neg() % BLOCK_SIZE;
        self.start_section(padding)?;
        io::copy(&mut self.section, &mut io::sink())?;

        self.start_section(BLOCK_SIZE)?;
        let mut block = Vec::with_capacity(512);
        self.section.read_to_end(&mut block)?;
        if block.iter().all(|&byte| byte == 0) {
            return Ok(None);
        }

        let error = if block.len() as u64 == BLOCK_SIZE {
            let header = Header::from_byte_slice(&block).clone();
            if has_valid_checksum(&header)? {
                return Ok(Some(header));
            }
            invalid("a tar header is corrupt")
        } else {
            truncated()
        };
        let is_first_header = self.section_end == BLOCK_SIZE;
        if is_first_header {
            return Err(invalid("it is not a tar file"));
        }
        Err(error)
    }

    /// Limits reading to the next `bytes` bytes. The previous section must have been read to its
    /// end.
    fn start_section(&mut self, bytes: u64) -> io::Result<()> {
        self.section_end = self
            .section_end
            .checked_add(bytes)
            .ok_or_else(|| invalid("an entry's size overflows"))?;
        self.section.set_limit(bytes);
        Ok(())
    }

    /// Combines a header with the `records` of its extensions, and prepares to read its content.
    fn parse_entry(
        &mut self,
        header: &Header,
        mut records: PaxRecords,
        budget: &mut Budget,
    ) -> io::Result<Entry> {
        let mut take_record = |key: &str| {
            records
                .remove(key.as_bytes())
                .filter(|value| !value.is_empty())
        };
        let path = take_record("GNU.sparse.name")
            .or(take_record("path"))
            .unwrap_or_else(|| header.path_bytes().into());
        let link_target = take_record("linkpath")
            .or_else(|| header.link_name_bytes().map(Into::into))
            .unwrap_or_default();

        let kind = match header.entry_type() {
            EntryType::Directory => EntryKind::Directory,
            // Before the ustar format, only a trailing slash marked a directory.
            EntryType::Regular if path.ends_with(b"/") => EntryKind::Directory,
            EntryType::Regular | EntryType::Continuous => {
                self.start_file(header, &records, budget)?
            }
            EntryType::GNUSparse => self.start_gnu_sparse_file(header, budget)?,
            EntryType::Symlink => EntryKind::Symlink(link_target),
            EntryType::Link => EntryKind::HardLink(link_target),
            EntryType::Char => {
                let (major, minor) = device_numbers(header)?;
                EntryKind::CharDevice(major, minor)
            }
            EntryType::Block => {
                let (major, minor) = device_numbers(header)?;
                EntryKind::BlockDevice(major, minor)
            }
            EntryType::Fifo => EntryKind::Fifo,
            other => {
                let path = path.escape_ascii();
                let flag = other.as_byte().escape_ascii();
                return Err(invalid(format!("\"{path}\" has the unknown type '{flag}'")));
            }
        };
        Ok(Entry {
            path,
            kind,
            attributes: parse_attributes(header, records)?,
        })
    }

    /// Prepares to read a regular file's content, and returns its size and extents. For a sparse
    /// file in the PAX 1.0 format, reads the list of extents first. Fails on the older PAX sparse
    /// formats.
    fn start_file(
        &mut self,
        header: &Header,
        records: &PaxRecords,
        budget: &mut Budget,
    ) -> io::Result<EntryKind> {
        let stored_size = match numeric_record(records, "size")? {
            Some(size) => size,
            None => header.entry_size()?,
        };
        self.start_section(stored_size)?;

        if records.contains_key(b"GNU.sparse.size".as_slice()) {
            return Err(invalid(
                "it has a sparse file in a format older than PAX 1.0",
            ));
        }
        if let Some(size) = numeric_record(records, "GNU.sparse.realsize")? {
            let extents = self.read_pax_sparse_map(budget)?;
            return self.checked_sparse_file(size, extents);
        }
        Ok(EntryKind::File {
            size: stored_size,
            extents: vec![Extent {
                offset: 0,
                length: stored_size,
            }],
        })
    }

    /// Reads the list of extents at the start of a PAX 1.0 sparse file's content.
    ///
    /// The list has one number on each line: the count of extents, then the offset and length of
    /// each. It is padded to a whole block.
    fn read_pax_sparse_map(&mut self, budget: &mut Budget) -> io::Result<Vec<Extent>> {
        let is_complete = |numbers: &[u64]| match numbers.split_first() {
            Some((&count, rest)) => rest.len() as u64 / 2 >= count,
            None => false,
        };

        let mut numbers: Vec<u64> = Vec::new();
        let mut line = Vec::new();
        while !is_complete(&numbers) {
            spend(budget, BLOCK_SIZE)?;
            let mut block = [0; 512];
            self.read_exact(&mut block)?;
            for byte in block {
                if byte != b'\n' {
                    line.push(byte);
                } else if !is_complete(&numbers) {
                    numbers.push(parse_decimal(&line)?);
                    line.clear();
                }
            }
        }

        let (pairs, _) = numbers.get(1..).unwrap_or_default().as_chunks();
        Ok(pairs
            .iter()
            .map(|&[offset, length]| Extent { offset, length })
            .collect())
    }

    /// Reads the list of extents of a GNU sparse file, and prepares to read the file's content.
    fn start_gnu_sparse_file(
        &mut self,
        header: &Header,
        budget: &mut Budget,
    ) -> io::Result<EntryKind> {
        let gnu = header
            .as_gnu()
            .ok_or_else(|| invalid("a sparse file lacks its GNU header"))?;
        let mut extents = Vec::new();
        push_gnu_extents(&mut extents, &gnu.sparse)?;

        let mut has_more = gnu.is_extended();
        while has_more {
            spend(budget, BLOCK_SIZE)?;
            let mut block = GnuExtSparseHeader::new();
            self.start_section(BLOCK_SIZE)?;
            self.read_exact(block.as_mut_bytes())?;
            push_gnu_extents(&mut extents, block.sparse())?;
            has_more = block.is_extended();
        }

        self.start_section(header.entry_size()?)?;
        self.checked_sparse_file(gnu.real_size()?, extents)
    }

    /// Returns a sparse file of `size` bytes. Fails unless the extents are in order, do not
    /// overlap, are inside the file, and add up to the content that is left to read.
    fn checked_sparse_file(&self, size: u64, extents: Vec<Extent>) -> io::Result<EntryKind> {
        let mismatch = || invalid("a sparse file's map does not fit its content");
        let mut previous_end = 0;
        let mut stored_bytes = 0;
        for extent in &extents {
            let end = extent
                .offset
                .checked_add(extent.length)
                .ok_or_else(mismatch)?;
            if extent.offset < previous_end || end > size {
                return Err(mismatch());
            }
            previous_end = end;
            stored_bytes += extent.length;
        }

        if stored_bytes != self.section.limit() {
            return Err(mismatch());
        }
        Ok(EntryKind::File { size, extents })
    }
}

impl<R: Read> Read for TarStream<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.section.read(buffer)? {
            0 if self.section.limit() > 0 && !buffer.is_empty() => Err(truncated()),
            count => Ok(count),
        }
    }
}

fn has_valid_checksum(header: &Header) -> io::Result<bool> {
    let mut recomputed = header.clone();
    recomputed.set_cksum();
    let expected = recomputed.cksum()?;
    Ok(header.cksum().is_ok_and(|stored| stored == expected))
}

/// Returns the major and minor device numbers. They are zero in header formats that lack them.
fn device_numbers(header: &Header) -> io::Result<(u32, u32)> {
    let major = header.device_major()?.unwrap_or(0);
    let minor = header.device_minor()?.unwrap_or(0);
    Ok((major, minor))
}

/// Appends an extent for each slot of a GNU sparse header that is in use.
fn push_gnu_extents(extents: &mut Vec<Extent>, slots: &[GnuSparseHeader]) -> io::Result<()> {
    for slot in slots.iter().filter(|slot| !slot.is_empty()) {
        extents.push(Extent {
            offset: slot.offset()?,
            length: slot.length()?,
        });
    }
    Ok(())
}

/// Returns an entry's attributes. A PAX record overrides the header's field.
fn parse_attributes(header: &Header, records: PaxRecords) -> io::Result<Attributes> {
    let raw = header.as_old();
    let parse_id = |key, raw_field, parsed| {
        let id = match numeric_record(&records, key)? {
            Some(id) => id,
            None => zero_if_blank(raw_field, parsed)?,
        };
        u32::try_from(id).map_err(|_| invalid(format!("the {key} {id} is too large")))
    };
    let mtime = match records.get(b"mtime".as_slice()) {
        // Fractions of a second are dropped.
        Some(time) => parse_decimal(bytes_before(time, b'.'))?,
        None => zero_if_blank(&raw.mtime, header.mtime())?.cast_signed(),
    };

    Ok(Attributes {
        mode: (zero_if_blank(&raw.mode, header.mode().map(u64::from))? & 0o7777) as u16,
        uid: parse_id("uid", &raw.uid, header.uid())?,
        gid: parse_id("gid", &raw.gid, header.gid())?,
        mtime,
        xattrs: records
            .into_iter()
            .filter_map(|(key, value)| Some((key.strip_prefix(b"SCHILY.xattr.")?.to_vec(), value)))
            .collect(),
    })
}

/// Returns zero if a numeric header field is blank, and otherwise the result of parsing it. Some
/// libraries leave the fields blank that their caller did not set.
fn zero_if_blank(raw_field: &[u8], parsed: io::Result<u64>) -> io::Result<u64> {
    if raw_field.iter().all(|byte| matches!(byte, 0 | b' ')) {
        Ok(0)
    } else {
        parsed
    }
}

/// Adds the records in the content of a PAX extension to `records`.
fn parse_pax_records(mut text: &[u8], records: &mut PaxRecords) -> io::Result<()> {
    while !text.is_empty() {
        let (key, value, rest) =
            split_pax_record(text).ok_or_else(|| invalid("a PAX record is corrupt"))?;
        records.insert(key.into(), value.into());
        text = rest;
    }
    Ok(())
}

/// Returns the key and value of the first PAX record, and the text after it, or `None` if the
/// record is malformed. A record is `LENGTH KEY=VALUE\n`, where the length counts the whole record.
fn split_pax_record(text: &[u8]) -> Option<(&[u8], &[u8], &[u8])> {
    let digits = bytes_before(text, b' ');
    let (record, rest) = text.split_at_checked(parse_decimal(digits).ok()?)?;
    let body = record.get(digits.len() + 1..)?.strip_suffix(b"\n")?;
    let mut parts = body.splitn(2, |&byte| byte == b'=');
    Some((parts.next()?, parts.next()?, rest))
}

/// Parses the record `key` as a number. Returns `None` if there is no such record.
fn numeric_record(records: &PaxRecords, key: &str) -> io::Result<Option<u64>> {
    match records.get(key.as_bytes()) {
        Some(value) => parse_decimal(value).map(Some),
        None => Ok(None),
    }
}

fn parse_decimal<T: FromStr>(digits: &[u8]) -> io::Result<T> {
    if let Ok(text) = str::from_utf8(digits)
        && let Ok(number) = text.parse()
    {
        return Ok(number);
    }
    Err(invalid("a number in a tar header is corrupt"))
}

/// Returns the bytes before the first `separator`, or all of them if there is none.
fn bytes_before(bytes: &[u8], separator: u8) -> &[u8] {
    bytes
        .split(|&byte| byte == separator)
        .next()
        .unwrap_or(bytes)
}

/// Calls [`Budget::spend`], and wraps its error in an `io::Error`.
fn spend(budget: &mut Budget, bytes: u64) -> io::Result<()> {
    budget.spend(bytes).map_err(io::Error::other)
}

/// Returns the error for a malformed tar.
fn invalid(reason: impl Into<String>) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, reason.into())
}

/// Returns the error for a tar that ends too early.
fn truncated() -> io::Error {
    invalid("it ends in the middle of an entry")
}
