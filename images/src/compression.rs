//! Decompresses streams. The format is detected from the first bytes, because media types are often
//! wrong and local files have none.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::os::unix::fs::FileExt;
use std::sync::mpsc::{Receiver, sync_channel};
use std::thread::Scope;

use tracing::Span;

/// The buffer size for copying bulk data.
pub(crate) const CHUNK_SIZE: usize = 256 << 10;

/// How many chunks a [`ReadAhead`] may queue.
const READ_AHEAD_CHUNKS: usize = 8;

/// Twice the memory that `xz -9` needs. The zstd decoder has a similar limit built in.
const MAX_XZ_MEMORY: u64 = 130 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Compression {
    None,
    Gzip,
    Zstd,
    Xz,
}

impl Compression {
    /// Detects the format from the magic number at the start of a stream.
    pub fn detect(start: &[u8]) -> Self {
        match start {
            [0x1f, 0x8b, ..] => Self::Gzip,
            // The second pattern is a skippable frame, which pzstd's output starts with.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Self::Zstd,
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Self::Xz,
            _ => Self::None,
        }
    }

    /// Detects a file's format without moving its read position.
    pub fn detect_file(file: &File) -> io::Result<Self> {
        let mut start = [0; 6];
        let count = file.read_at(&mut start, 0)?;
        Ok(Self::detect(&start[..count]))
    }

    /// Returns a reader of the decompressed bytes.
    pub fn decode<'a>(
        self,
        compressed: impl Read + Send + 'a,
    ) -> io::Result<Box<dyn Read + Send + 'a>> {
        let compressed = BufReader::with_capacity(CHUNK_SIZE, compressed);
        Ok(match self {
            Self::None => Box::new(compressed),
            Self::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(compressed)),
            Self::Zstd => Box::new(zstd::Decoder::with_buffer(compressed)?),
            Self::Xz => {
                use liblzma::stream::{CONCATENATED, Stream};
                let stream = Stream::new_stream_decoder(MAX_XZ_MEMORY, CONCATENATED)?;
                Box::new(liblzma::bufread::XzDecoder::new_stream(compressed, stream))
            }
        })
    }
}

/// Runs a reader on its own thread, a few chunks ahead of the consumer, so that decompressing
/// overlaps with hashing and writing.
pub(crate) struct ReadAhead {
    chunks: Receiver<io::Result<Vec<u8>>>,
    current: Cursor<Vec<u8>>,
}

impl ReadAhead {
    /// Starts the thread in `scope`. The thread ends at the end of `reader`, after a read error, or
    /// once the returned value is dropped.
    pub fn spawn<'scope>(
        scope: &'scope Scope<'scope, '_>,
        mut reader: impl Read + Send + 'scope,
    ) -> Self {
        let (sender, chunks) = sync_channel(READ_AHEAD_CHUNKS);
        let span = Span::current();
        scope.spawn(move || {
            let _entered = span.enter();
            loop {
                let mut chunk = Vec::with_capacity(CHUNK_SIZE);
                let read = reader
                    .by_ref()
                    .take(CHUNK_SIZE as u64)
                    .read_to_end(&mut chunk);
                let is_last = !matches!(read, Ok(CHUNK_SIZE));
                // Sending fails only if the consumer has stopped reading.
                if sender.send(read.map(|_| chunk)).is_err() || is_last {
                    break;
                }
            }
        });
        Self {
            chunks,
            current: Cursor::default(),
        }
    }
}

impl Read for ReadAhead {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.current.fill_buf()?.is_empty()
            && let Ok(chunk) = self.chunks.recv()
        {
            self.current = Cursor::new(chunk?);
        }
        self.current.read(buffer)
    }
}
