//! The on-disk log of a detached (background) sandbox's output, and of any sandbox's background
//! processes.
//!
//! Each record is a byte for its stream, a 32-bit little-endian length, and that many bytes. When
//! the file is full it is rotated. Only one rotated file is kept, which bounds the log's size.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Seek, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::error::{Error, Result};
use crate::{reserve, state};

const CURRENT_FILE: &str = "output.log";
const ROTATED_FILE: &str = "output.log.1";
const MAX_FILE_BYTES: u64 = 16 << 20;
/// Each of the two files is at most this fraction of the reserve on the host's disk.
const RESERVE_PARTS: u64 = 32;
const HEADER_BYTES: u64 = 5;
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Which stream some output came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// Standard output, or the terminal.
    Stdout = 1,
    /// Standard error, and belljar's own notices.
    Stderr = 2,
}

/// A piece of a command's output.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Chunk {
    /// The stream that it came from.
    pub source: Source,
    /// The bytes, as the guest wrote them.
    pub bytes: Vec<u8>,
}

/// Appends to the output log, and rotates it.
pub(super) struct Writer {
    dir: PathBuf,
    file: File,
    /// The length of `file`, which ends with a complete record.
    length: u64,
    /// The length at which `file` is rotated.
    limit: u64,
}

impl Writer {
    /// Opens or creates the log in `dir`. Removes an incomplete record that an earlier run left at
    /// its end.
    pub fn open(dir: &Path) -> io::Result<Self> {
        let file = File::options()
            .read(true)
            .append(true)
            .create(true)
            .open(dir.join(CURRENT_FILE))?;
        let mut records = BufReader::new(&file);
        while read_record(&mut records)?.is_some() {}
        let length = records.stream_position()?;
        file.set_len(length)?;
        Ok(Self {
            dir: dir.into(),
            file,
            length,
            limit: reserve::log_limit(dir, MAX_FILE_BYTES, RESERVE_PARTS)?,
        })
    }

    /// Writes one record. If that fails, no part of the record stays in the file. A full file is
    /// rotated first, which deletes the previous rotated file.
    pub fn append(&mut self, chunk: &Chunk) -> io::Result<()> {
        if self.length >= self.limit {
            match fs::rename(self.dir.join(CURRENT_FILE), self.dir.join(ROTATED_FILE)) {
                // An earlier call renamed the file, and then could not create the next one.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                renamed => renamed?,
            }
            *self = Self {
                limit: self.limit,
                ..Self::open(&self.dir)?
            };
        }
        let length = u32::try_from(chunk.bytes.len()).map_err(io::Error::other)?;
        let record = [
            &[chunk.source as u8][..],
            &length.to_le_bytes(),
            &chunk.bytes,
        ]
        .concat();
        if let Err(error) = self.file.write_all(&record) {
            self.file.set_len(self.length)?;
            return Err(error);
        }
        self.length += HEADER_BYTES + u64::from(length);
        Ok(())
    }
}

/// Reads the next record. If it is not complete yet, returns `None` and restores the reader's
/// position.
fn read_record(reader: &mut (impl Read + Seek)) -> io::Result<Option<Chunk>> {
    let mut header = Vec::new();
    let mut bytes = Vec::new();
    reader.take(HEADER_BYTES).read_to_end(&mut header)?;
    if let [source, a, b, c, d] = header[..] {
        let length = u64::from(u32::from_le_bytes([a, b, c, d]));
        if reader.take(length).read_to_end(&mut bytes)? as u64 == length {
            let source = if source == Source::Stderr as u8 {
                Source::Stderr
            } else {
                Source::Stdout
            };
            return Ok(Some(Chunk { source, bytes }));
        }
    }

    let consumed = i64::try_from(header.len() + bytes.len()).map_err(io::Error::other)?;
    reader.seek_relative(-consumed)?;
    Ok(None)
}

/// Reads a detached sandbox's output, of which the last 16 to 32 MiB are kept.
#[derive(Debug)]
pub struct Logs {
    dir: PathBuf,
    reader: BufReader<File>,
    follow: bool,
}

impl Logs {
    /// Opens the output in the sandbox's directory `dir`, at its oldest record. Returns `None` if
    /// there is no log, because the sandbox was not detached.
    pub(crate) fn open(dir: &Path, follow: bool) -> Result<Option<Self>> {
        let current = dir.join(CURRENT_FILE);
        let file = match File::open(dir.join(ROTATED_FILE)).or_else(|_| File::open(&current)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            opened => opened.map_err(Error::file("open", &current))?,
        };
        Ok(Some(Self {
            dir: dir.into(),
            reader: BufReader::new(file),
            follow,
        }))
    }

    /// Returns the next piece of output, or `None` at the end. If the log was opened with `follow`,
    /// this waits for more output for as long as the sandbox runs.
    pub async fn next(&mut self) -> Result<Option<Chunk>> {
        let dir = &self.dir;
        loop {
            let more_may_come = self.follow && state::is_running(dir)?;
            match read_across_rotation(&mut self.reader, dir)
                .map_err(Error::file("read the log in", dir))?
            {
                None if more_may_come => tokio::time::sleep(POLL_INTERVAL).await,
                chunk => return Ok(chunk),
            }
        }
    }
}

/// Reads the next record. At the end of a file that has been rotated, switches to the oldest file
/// that is newer.
fn read_across_rotation(reader: &mut BufReader<File>, dir: &Path) -> io::Result<Option<Chunk>> {
    if let Some(chunk) = read_record(reader)? {
        return Ok(Some(chunk));
    }
    let own_inode = reader.get_ref().metadata()?.ino();
    match File::open(dir.join(CURRENT_FILE)) {
        Ok(current) if current.metadata()?.ino() != own_inode => {
            // The old file may have had one more record just before it was rotated.
            if let Some(last) = read_record(reader)? {
                return Ok(Some(last));
            }
            let next = match File::open(dir.join(ROTATED_FILE)) {
                // The log has been rotated again, so the rotated file is unread too.
                Ok(rotated) if rotated.metadata()?.ino() != own_inode => rotated,
                _ => current,
            };
            *reader = BufReader::new(next);
            read_record(reader)
        }
        // The file has not been rotated, or the writer has not created the new one yet.
        _ => Ok(None),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chunk(number: u8) -> Chunk {
        Chunk {
            source: [Source::Stdout, Source::Stderr][usize::from(number % 2)],
            bytes: vec![number; 5],
        }
    }

    fn reader(path: PathBuf) -> BufReader<File> {
        BufReader::new(File::open(path).unwrap())
    }

    /// The log stays within two files, and a reader that keeps up misses nothing.
    #[test]
    fn rotation() {
        let dir = tempfile::tempdir().unwrap();
        let mut writer = Writer {
            limit: 30,
            ..Writer::open(dir.path()).unwrap()
        };
        let mut follower = reader(dir.path().join(CURRENT_FILE));
        for number in 0..20 {
            writer.append(&chunk(number)).unwrap();
            assert_eq!(
                read_across_rotation(&mut follower, dir.path()).unwrap(),
                Some(chunk(number))
            );
        }
        let mut late = reader(dir.path().join(ROTATED_FILE));
        let kept: Vec<Chunk> =
            std::iter::from_fn(|| read_across_rotation(&mut late, dir.path()).unwrap()).collect();
        assert_eq!(kept, (15..20).map(chunk).collect::<Vec<_>>());
    }

    /// A reader that falls two files behind still gets both of them.
    #[test]
    fn slow_reader() {
        let dir = tempfile::tempdir().unwrap();
        let mut writer = Writer::open(dir.path()).unwrap();
        writer.limit = 30;
        let mut slow = reader(dir.path().join(CURRENT_FILE));
        for number in 0..8 {
            writer.append(&chunk(number)).unwrap();
        }
        let read: Vec<Chunk> =
            std::iter::from_fn(|| read_across_rotation(&mut slow, dir.path()).unwrap()).collect();
        assert_eq!(read, (0..8).map(chunk).collect::<Vec<_>>());
    }

    /// The writer goes on after a rotation that got no further than the rename.
    #[test]
    fn interrupted_rotation() {
        let dir = tempfile::tempdir().unwrap();
        let current = dir.path().join(CURRENT_FILE);
        let mut writer = Writer::open(dir.path()).unwrap();
        writer.limit = 1;
        writer.append(&chunk(0)).unwrap();
        fs::rename(&current, dir.path().join(ROTATED_FILE)).unwrap();

        writer.append(&chunk(1)).unwrap();
        assert_eq!(read_record(&mut reader(current)).unwrap(), Some(chunk(1)));
    }

    /// A record that a crash cut short does not corrupt the next run's records.
    #[test]
    fn truncated_record_is_dropped() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join(CURRENT_FILE), b"\x01\x09\0\0\0cut").unwrap();
        Writer::open(dir.path()).unwrap().append(&chunk(1)).unwrap();
        assert_eq!(
            read_record(&mut reader(dir.path().join(CURRENT_FILE))).unwrap(),
            Some(chunk(1))
        );
    }
}
