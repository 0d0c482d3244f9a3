//! A detached sandbox's output on disk.
//!
//! Each record is a byte for its stream, a 32-bit little-endian length, and that many bytes. A
//! full log is renamed over the one before it, so the two files bound its size.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Seek, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::error::{Error, Result};
use crate::state;

const CURRENT: &str = "output.log";
const EARLIER: &str = "output.log.1";
const FILE_LIMIT: u64 = 16 << 20;
const HEADER: u64 = 5;
const FOLLOW_PAUSE: Duration = Duration::from_millis(100);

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
    /// Its stream.
    pub source: Source,
    /// Its bytes, as the guest wrote them.
    pub bytes: Vec<u8>,
}

pub(super) struct Writer {
    dir: PathBuf,
    file: File,
    length: u64,
    limit: u64,
}

impl Writer {
    /// Goes on after the last whole record of an earlier run.
    pub fn open(dir: &Path) -> io::Result<Self> {
        let file = File::options()
            .read(true)
            .append(true)
            .create(true)
            .open(dir.join(CURRENT))?;
        let mut records = BufReader::new(&file);
        while read_record(&mut records)?.is_some() {}
        let length = records.stream_position()?;
        file.set_len(length)?;
        Ok(Self {
            dir: dir.into(),
            file,
            length,
            limit: FILE_LIMIT,
        })
    }

    pub fn append(&mut self, chunk: &Chunk) -> io::Result<()> {
        if self.length >= self.limit {
            fs::rename(self.dir.join(CURRENT), self.dir.join(EARLIER))?;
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
        self.file
            .write_all(&record)
            .or_else(|error| self.file.set_len(self.length).and(Err(error)))?;
        self.length += HEADER + u64::from(length);
        Ok(())
    }
}

/// The next record. At one that is not whole yet, the reader stays where it was.
fn read_record(reader: &mut (impl Read + Seek)) -> io::Result<Option<Chunk>> {
    let (mut header, mut bytes) = (Vec::new(), Vec::new());
    reader.take(HEADER).read_to_end(&mut header)?;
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
    reader.seek_relative(-i64::try_from(header.len() + bytes.len()).map_err(io::Error::other)?)?;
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
    /// Opens the output in the sandbox's directory `dir`. `None` if the sandbox was not detached.
    pub(crate) fn open(dir: &Path, follow: bool) -> Result<Option<Self>> {
        let current = dir.join(CURRENT);
        let file = match File::open(dir.join(EARLIER)).or_else(|_| File::open(&current)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            opened => opened.map_err(Error::file("open", &current))?,
        };
        Ok(Some(Self {
            dir: dir.into(),
            reader: BufReader::new(file),
            follow,
        }))
    }

    /// The next piece of output, or `None` at the end.
    pub async fn next(&mut self) -> Result<Option<Chunk>> {
        let dir = &self.dir;
        loop {
            let more_may_come = self.follow && state::is_running(dir)?;
            match read_on(&mut self.reader, dir).map_err(Error::file("read the log in", dir))? {
                None if more_may_come => tokio::time::sleep(FOLLOW_PAUSE).await,
                chunk => return Ok(chunk),
            }
        }
    }
}

/// The next record, from the current file once the open one has been replaced and is exhausted.
fn read_on(reader: &mut BufReader<File>, dir: &Path) -> io::Result<Option<Chunk>> {
    if let Some(chunk) = read_record(reader)? {
        return Ok(Some(chunk));
    }
    match File::open(dir.join(CURRENT)) {
        Ok(current) if current.metadata()?.ino() != reader.get_ref().metadata()?.ino() => {
            // The old file may have had one more record just before it was replaced.
            if let Some(last) = read_record(reader)? {
                return Ok(Some(last));
            }
            *reader = BufReader::new(current);
            read_record(reader)
        }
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

    #[test]
    fn the_log_stays_within_two_files_and_a_follower_misses_nothing() {
        let dir = tempfile::tempdir().unwrap();
        let mut writer = Writer {
            limit: 30,
            ..Writer::open(dir.path()).unwrap()
        };
        let mut follower = reader(dir.path().join(CURRENT));
        for number in 0..20 {
            writer.append(&chunk(number)).unwrap();
            assert_eq!(
                read_on(&mut follower, dir.path()).unwrap(),
                Some(chunk(number))
            );
        }
        let mut late = reader(dir.path().join(EARLIER));
        let kept: Vec<Chunk> =
            std::iter::from_fn(|| read_on(&mut late, dir.path()).unwrap()).collect();
        assert_eq!(kept, (15..20).map(chunk).collect::<Vec<_>>());
    }

    #[test]
    fn a_record_that_a_crash_cut_short_does_not_spoil_the_next_run() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join(CURRENT), b"\x01\x09\0\0\0cut").unwrap();
        Writer::open(dir.path()).unwrap().append(&chunk(1)).unwrap();
        assert_eq!(
            read_record(&mut reader(dir.path().join(CURRENT))).unwrap(),
            Some(chunk(1))
        );
    }
}
