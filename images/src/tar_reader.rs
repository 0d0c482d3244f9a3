//! Reads the files in an untrusted tar, which may be compressed.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use crate::compression::Compression;
use crate::rootfs::tar_stream::{EntryKind, Extent, TarStream};
use crate::{FileInfo, FileKind};

/// The entries of a tar. Reading gives the content of the current entry, with zeros for its holes.
pub struct TarReader<'a> {
    tar: TarStream<Box<dyn Read + Send + 'a>>,
    /// The current entry's ranges that are stored in the tar, and have not been read completely.
    extents: VecDeque<Extent>,
    position: u64,
    size: u64,
}

impl<'a> TarReader<'a> {
    /// Starts reading a tar that is uncompressed, or in gzip, bzip2, xz or zstd.
    pub fn new(archive: impl Read + Send + 'a) -> io::Result<Self> {
        let mut archive = BufReader::new(archive);
        let tar: Box<dyn Read + Send> = match archive.fill_buf()? {
            [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..] => {
                Box::new(bzip2::bufread::MultiBzDecoder::new(archive))
            }
            start => Compression::detect(start).decode(archive)?,
        };
        Ok(Self {
            tar: TarStream::new(tar),
            extents: VecDeque::new(),
            position: 0,
            size: 0,
        })
    }

    /// Moves to the next entry, and returns its metadata and its path, which can be any path.
    pub fn next_entry(&mut self) -> io::Result<Option<(PathBuf, FileInfo)>> {
        let path = |bytes: &[u8]| PathBuf::from(OsStr::from_bytes(bytes));
        self.position = 0;
        self.size = 0;
        let Some(entry) = self.tar.next()? else {
            return Ok(None);
        };
        let kind = match entry.kind {
            EntryKind::File { size, extents } => {
                self.extents = extents.into();
                self.size = size;
                FileKind::File(size)
            }
            EntryKind::Directory => FileKind::Directory,
            EntryKind::Symlink(target) => FileKind::Symlink(path(&target)),
            EntryKind::HardLink(target) => FileKind::HardLink(path(&target)),
            EntryKind::CharDevice(major, minor) => FileKind::CharDevice(major, minor),
            EntryKind::BlockDevice(major, minor) => FileKind::BlockDevice(major, minor),
            EntryKind::Fifo => FileKind::Fifo,
        };
        let attributes = entry.attributes;
        let info = FileInfo {
            owner: (attributes.uid, attributes.gid),
            xattrs: attributes.xattrs,
            ..FileInfo::new(kind, attributes.mode.into(), attributes.mtime)
        };
        Ok(Some((path(&entry.path), info)))
    }
}

impl Read for TarReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let end = |extent: &Extent| extent.offset.saturating_add(extent.length);
        let position = self.position;
        while self
            .extents
            .pop_front_if(|it| end(it) <= position)
            .is_some()
        {}
        let left = |until: u64| until.min(self.size).saturating_sub(position);
        let count = match self.extents.front() {
            Some(extent) if extent.offset <= position => {
                (&mut self.tar).take(left(end(extent))).read(buffer)?
            }
            next => {
                let hole = left(next.map_or(u64::MAX, |extent| extent.offset));
                io::repeat(0).take(hole).read(buffer)?
            }
        };
        self.position += count as u64;
        Ok(count)
    }
}
