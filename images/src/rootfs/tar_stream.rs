//! A forward-only reader of tar entries, with bounded memory.
//!
//! The `tar` crate decodes each header. Its own iterator will not do for strangers' layers: it
//! buffers extension headers of any size, and splits PAX records at newlines, which are ordinary
//! bytes in an attribute such as `security.capability`.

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

const BLOCK: u64 = 512;

type Records = BTreeMap<Vec<u8>, Vec<u8>>;

#[derive(Debug)]
pub(crate) struct Entry {
    pub path: Vec<u8>,
    pub kind: EntryKind,
    pub attributes: Attributes,
}

#[derive(Debug)]
pub(crate) enum EntryKind {
    /// The stream holds the bytes of the extents, in order. The rest of the file is zero.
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

/// Reading from it gives the content of the entry that `next` last returned.
pub(crate) struct TarStream<R> {
    content: Take<R>,
    /// Where the current entry's content ends.
    end: u64,
}

impl<R: Read> TarStream<R> {
    pub fn new(reader: R) -> Self {
        Self {
            content: reader.take(0),
            end: 0,
        }
    }

    /// The offset in the tar of the next byte to be read.
    pub fn position(&self) -> u64 {
        self.end - self.content.limit()
    }

    pub fn next(&mut self) -> io::Result<Option<Entry>> {
        let mut records = Records::new();
        let mut budget = limits::HEADER.budget();
        loop {
            let Some(header) = self.header()? else {
                return if records.is_empty() {
                    Ok(None)
                } else {
                    Err(cut_short())
                };
            };
            let kind = header.entry_type();
            if !(kind.is_pax_local_extensions()
                || kind.is_pax_global_extensions()
                || kind.is_gnu_longname()
                || kind.is_gnu_longlink())
            {
                return self.entry(&header, records, &mut budget).map(Some);
            }
            let size = header.entry_size()?;
            spend(&mut budget, size.saturating_add(BLOCK))?;
            self.expect(size)?;
            let mut text = Vec::new();
            self.read_to_end(&mut text)?;
            let name = || {
                text.split(|&byte| byte == 0)
                    .next()
                    .unwrap_or_default()
                    .to_vec()
            };
            match kind {
                EntryType::GNULongName => _ = records.insert(b"path".into(), name()),
                EntryType::GNULongLink => _ = records.insert(b"linkpath".into(), name()),
                EntryType::XHeader => parse_records(&text, &mut records)?,
                // Container engines ignore global records too.
                _ => {}
            }
        }
    }

    /// Skips to the next header. Some builders leave out the end marker, or even the last padding.
    fn header(&mut self) -> io::Result<Option<Header>> {
        io::copy(self, &mut io::sink())?;
        let padding = self.end.wrapping_neg() % BLOCK;
        self.expect(padding)?;
        io::copy(&mut self.content, &mut io::sink())?;

        self.expect(BLOCK)?;
        let mut block = Vec::with_capacity(512);
        self.content.read_to_end(&mut block)?;
        if block.iter().all(|&byte| byte == 0) {
            return Ok(None);
        }
        let first = self.end == BLOCK;
        let unreadable = || {
            invalid(if first {
                "it is not a tar file"
            } else {
                "a tar header is corrupt"
            })
        };
        if block.len() as u64 != BLOCK {
            return Err(if first { unreadable() } else { cut_short() });
        }
        let header = Header::from_byte_slice(&block).clone();
        let mut summed = header.clone();
        summed.set_cksum();
        if header.cksum().ok() != Some(summed.cksum()?) {
            return Err(unreadable());
        }
        Ok(Some(header))
    }

    fn expect(&mut self, bytes: u64) -> io::Result<()> {
        self.end = self
            .end
            .checked_add(bytes)
            .ok_or_else(|| invalid("an entry's size overflows"))?;
        self.content.set_limit(bytes);
        Ok(())
    }

    fn entry(
        &mut self,
        header: &Header,
        mut records: Records,
        budget: &mut Budget,
    ) -> io::Result<Entry> {
        let mut text = |key: &str| {
            records
                .remove(key.as_bytes())
                .filter(|value| !value.is_empty())
        };
        let path = text("GNU.sparse.name")
            .or(text("path"))
            .unwrap_or_else(|| header.path_bytes().into());
        let link = text("linkpath")
            .or_else(|| header.link_name_bytes().map(Into::into))
            .unwrap_or_default();
        let device = || {
            io::Result::Ok((
                header.device_major()?.unwrap_or(0),
                header.device_minor()?.unwrap_or(0),
            ))
        };
        let kind = match header.entry_type() {
            EntryType::Directory => EntryKind::Directory,
            // Before ustar, only the slash marked a directory.
            EntryType::Regular if path.ends_with(b"/") => EntryKind::Directory,
            EntryType::Regular | EntryType::Continuous => self.file(header, &records, budget)?,
            EntryType::GNUSparse => self.gnu_sparse_file(header, budget)?,
            EntryType::Symlink => EntryKind::Symlink(link),
            EntryType::Link => EntryKind::HardLink(link),
            EntryType::Char => {
                device().map(|(major, minor)| EntryKind::CharDevice(major, minor))?
            }
            EntryType::Block => {
                device().map(|(major, minor)| EntryKind::BlockDevice(major, minor))?
            }
            EntryType::Fifo => EntryKind::Fifo,
            other => {
                let (path, flag) = (path.escape_ascii(), other.as_byte().escape_ascii());
                return Err(invalid(format!("\"{path}\" has the unknown type '{flag}'")));
            }
        };
        Ok(Entry {
            path,
            kind,
            attributes: attributes(header, records)?,
        })
    }

    fn file(
        &mut self,
        header: &Header,
        records: &Records,
        budget: &mut Budget,
    ) -> io::Result<EntryKind> {
        let stored = record(records, "size")?.map_or_else(|| header.entry_size(), Ok)?;
        self.expect(stored)?;
        if records.contains_key(b"GNU.sparse.size".as_slice()) {
            return Err(invalid(
                "it has a sparse file in a format older than PAX 1.0",
            ));
        }
        let Some(size) = record(records, "GNU.sparse.realsize")? else {
            return Ok(EntryKind::File {
                size: stored,
                extents: vec![Extent {
                    offset: 0,
                    length: stored,
                }],
            });
        };

        // In PAX 1.0 the content opens with a count and that many extents, one number a line.
        let mut numbers: Vec<u64> = Vec::new();
        let mut line = Vec::new();
        let complete = |numbers: &[u64]| {
            numbers
                .first()
                .is_some_and(|&count| (numbers.len() as u64 - 1) / 2 >= count)
        };
        while !complete(&numbers) {
            spend(budget, BLOCK)?;
            let mut block = [0; 512];
            self.read_exact(&mut block)?;
            for byte in block {
                if byte != b'\n' {
                    line.push(byte);
                } else if !complete(&numbers) {
                    numbers.push(number(&std::mem::take(&mut line))?);
                }
            }
        }
        let pairs = numbers.get(1..).unwrap_or_default().as_chunks().0;
        self.sparse(
            size,
            pairs
                .iter()
                .map(|&[offset, length]| Extent { offset, length })
                .collect(),
        )
    }

    fn gnu_sparse_file(&mut self, header: &Header, budget: &mut Budget) -> io::Result<EntryKind> {
        let gnu = header
            .as_gnu()
            .ok_or_else(|| invalid("a sparse file lacks its GNU header"))?;
        let mut extents = Vec::new();
        let mut add = |slots: &[GnuSparseHeader]| {
            for slot in slots.iter().filter(|slot| !slot.is_empty()) {
                extents.push(Extent {
                    offset: slot.offset()?,
                    length: slot.length()?,
                });
            }
            io::Result::Ok(())
        };
        add(&gnu.sparse)?;
        let mut extended = gnu.is_extended();
        while extended {
            spend(budget, BLOCK)?;
            let mut more = GnuExtSparseHeader::new();
            self.expect(BLOCK)?;
            self.read_exact(more.as_mut_bytes())?;
            add(more.sparse())?;
            extended = more.is_extended();
        }
        self.expect(header.entry_size()?)?;
        self.sparse(gnu.real_size()?, extents)
    }

    /// Checks that the extents ascend, stay inside the file, and account for the content.
    fn sparse(&self, size: u64, extents: Vec<Extent>) -> io::Result<EntryKind> {
        let sums = extents.iter().try_fold((0, 0), |(end, stored), extent| {
            let next = extent.offset.checked_add(extent.length)?;
            (end <= extent.offset && next <= size).then(|| (next, stored + extent.length))
        });
        match sums {
            Some((_, stored)) if stored == self.content.limit() => {
                Ok(EntryKind::File { size, extents })
            }
            _ => Err(invalid("a sparse file's map does not fit its content")),
        }
    }
}

impl<R: Read> Read for TarStream<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.content.read(buffer)? {
            0 if self.content.limit() > 0 && !buffer.is_empty() => Err(cut_short()),
            count => Ok(count),
        }
    }
}

fn attributes(header: &Header, records: Records) -> io::Result<Attributes> {
    let old = header.as_old();
    // Some libraries leave blank the fields that their caller did not set.
    let field = |raw: &[u8], value: io::Result<u64>| {
        if raw.iter().all(|byte| matches!(byte, 0 | b' ')) {
            Ok(0)
        } else {
            value
        }
    };
    let id = |key, raw, value| {
        let id = record(&records, key)?.map_or_else(|| field(raw, value), Ok)?;
        u32::try_from(id).map_err(|_| invalid(format!("the {key} {id} is too large")))
    };
    let mtime = match records.get(b"mtime".as_slice()) {
        Some(time) => number(time.split(|&byte| byte == b'.').next().unwrap_or_default())?,
        None => field(&old.mtime, header.mtime())?.cast_signed(),
    };
    Ok(Attributes {
        mode: (field(&old.mode, header.mode().map(u64::from))? & 0o7777) as u16,
        uid: id("uid", &old.uid, header.uid())?,
        gid: id("gid", &old.gid, header.gid())?,
        mtime,
        xattrs: records
            .into_iter()
            .filter_map(|(key, value)| Some((key.strip_prefix(b"SCHILY.xattr.")?.to_vec(), value)))
            .collect(),
    })
}

/// Each PAX record is `LENGTH KEY=VALUE\n`, where the length counts the whole record.
fn parse_records(mut text: &[u8], records: &mut Records) -> io::Result<()> {
    fn first(text: &[u8]) -> Option<(&[u8], &[u8], &[u8])> {
        let digits = text.split(|&byte| byte == b' ').next()?;
        let (record, rest) = text.split_at_checked(number(digits).ok()?)?;
        let body = record.get(digits.len() + 1..)?.strip_suffix(b"\n")?;
        let mut parts = body.splitn(2, |&byte| byte == b'=');
        Some((parts.next()?, parts.next()?, rest))
    }
    while !text.is_empty() {
        let (key, value, rest) = first(text).ok_or_else(|| invalid("a PAX record is corrupt"))?;
        records.insert(key.into(), value.into());
        text = rest;
    }
    Ok(())
}

fn record(records: &Records, key: &str) -> io::Result<Option<u64>> {
    records
        .get(key.as_bytes())
        .map(|value| number(value))
        .transpose()
}

fn number<T: FromStr>(digits: &[u8]) -> io::Result<T> {
    let parsed = str::from_utf8(digits)
        .ok()
        .and_then(|digits| digits.parse().ok());
    parsed.ok_or_else(|| invalid("a number in a tar header is corrupt"))
}

fn spend(budget: &mut Budget, bytes: u64) -> io::Result<()> {
    budget.spend(bytes).map_err(io::Error::other)
}

fn invalid(reason: impl Into<String>) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, reason.into())
}

fn cut_short() -> io::Error {
    invalid("it ends in the middle of an entry")
}
