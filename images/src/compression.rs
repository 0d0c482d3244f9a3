//! Decompression, chosen by a stream's first bytes: media types are often wrong, and plain files
//! have none.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::os::unix::fs::FileExt;
use std::sync::mpsc::{Receiver, sync_channel};
use std::thread::Scope;

/// The size of the pieces in which bulk data moves.
pub(crate) const CHUNK: usize = 256 << 10;

/// Twice what `xz -9` needs. The zstd decoder has a like bound built in.
const XZ_MEMORY: u64 = 130 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Compression {
    None,
    Gzip,
    Zstd,
    Xz,
}

impl Compression {
    pub fn of(start: &[u8]) -> Self {
        match start {
            [0x1f, 0x8b, ..] => Self::Gzip,
            // The second is a skippable frame, with which pzstd starts.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Self::Zstd,
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Self::Xz,
            _ => Self::None,
        }
    }

    pub fn of_file(file: &File) -> io::Result<Self> {
        let mut start = [0; 6];
        let count = file.read_at(&mut start, 0)?;
        Ok(Self::of(&start[..count]))
    }

    pub fn decode<'a>(
        self,
        packed: impl Read + Send + 'a,
    ) -> io::Result<Box<dyn Read + Send + 'a>> {
        let packed = BufReader::with_capacity(CHUNK, packed);
        Ok(match self {
            Self::None => Box::new(packed),
            Self::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(packed)),
            Self::Zstd => Box::new(zstd::Decoder::with_buffer(packed)?),
            Self::Xz => {
                use liblzma::stream::{CONCATENATED, Stream};
                let stream = Stream::new_stream_decoder(XZ_MEMORY, CONCATENATED)?;
                Box::new(liblzma::bufread::XzDecoder::new_stream(packed, stream))
            }
        })
    }
}

/// Runs a reader on a thread of its own, a few chunks ahead, so that decompressing overlaps with
/// hashing and writing.
pub(crate) struct ReadAhead {
    chunks: Receiver<io::Result<Vec<u8>>>,
    current: Cursor<Vec<u8>>,
}

impl ReadAhead {
    pub fn spawn<'scope>(
        scope: &'scope Scope<'scope, '_>,
        mut reader: impl Read + Send + 'scope,
    ) -> Self {
        let (sender, chunks) = sync_channel(8);
        scope.spawn(move || {
            loop {
                let mut chunk = Vec::with_capacity(CHUNK);
                let read = reader.by_ref().take(CHUNK as u64).read_to_end(&mut chunk);
                let more = matches!(read, Ok(CHUNK));
                if sender.send(read.map(|_| chunk)).is_err() || !more {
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
