//! A TLS client stream that uses little memory, for a connection that may be one of hundreds.
//!
//! While the guest is not reading, rustls keeps each record twice: encrypted and decrypted. It
//! frees the encrypted buffer only on a read that finds the buffer empty. So this module stops each
//! read at the end of a record, and then makes one more read that returns no bytes.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_rustls::client::TlsStream;

use crate::stream::BoxStream;

/// A record's type, version and length (RFC 8446, section 5.1).
const HEADER_BYTES: usize = 5;

/// Wraps `stream` so that no read goes past the end of a TLS record.
pub(super) fn by_record(stream: BoxStream) -> BoxStream {
    let (reader, writer) = tokio::io::split(stream);
    let reader = ByRecord {
        reader,
        header: Vec::with_capacity(HEADER_BYTES),
        body_left: 0,
    };
    Box::new(tokio::io::join(reader, writer))
}

struct ByRecord<R> {
    reader: R,
    /// The part of the next record's header that has been read.
    header: Vec<u8>,
    /// The bytes of the current record's body that are still to be read.
    body_left: usize,
}

impl<R: AsyncRead + Unpin> AsyncRead for ByRecord<R> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let max_len = match self.body_left {
            0 => HEADER_BYTES - self.header.len(),
            left => left,
        };
        let mut part = ReadBuf::new(buf.initialize_unfilled_to(max_len.min(buf.remaining())));
        ready!(Pin::new(&mut self.reader).poll_read(cx, &mut part))?;
        let len = part.filled().len();
        if self.body_left > 0 {
            self.body_left -= len;
        } else {
            self.header.extend(part.filled());
            if let [_, _, _, high, low] = self.header[..] {
                self.body_left = u16::from_be_bytes([high, low]).into();
                self.header.clear();
            }
        }
        buf.advance(len);
        Poll::Ready(Ok(()))
    }
}

/// A TLS stream over [`by_record`] that frees each record's encrypted copy after reading it.
pub(super) struct LowMemoryTls(pub TlsStream<BoxStream>);

/// A reader that never has any data.
struct EmptyReader;

impl io::Read for EmptyReader {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(io::ErrorKind::WouldBlock.into())
    }
}

impl AsyncRead for LowMemoryTls {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.0).poll_read(cx, buf))?;
        // This always fails with `WouldBlock`. It is called only to make rustls free its buffer.
        let _ = self.0.get_mut().1.read_tls(&mut EmptyReader);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for LowMemoryTls {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, buf)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncReadExt;

    use super::*;

    #[tokio::test]
    async fn reads_stop_at_record_ends() {
        let records: [&[u8]; 3] = [
            &[23, 3, 3, 0, 3, 1, 2, 3],
            &[23, 3, 3, 0, 0],
            &[23, 3, 3, 0, 1, 9],
        ];
        for buffer_len in 1..10 {
            let mut stream = by_record(Box::new(io::Cursor::new(records.concat())));
            for record in records {
                let mut seen = Vec::new();
                let mut chunk = vec![0; buffer_len];
                while seen.len() < record.len() {
                    let len = stream.read(&mut chunk).await.unwrap();
                    seen.extend_from_slice(&chunk[..len]);
                }
                assert_eq!(seen, record);
            }
            assert_eq!(stream.read(&mut [0]).await.unwrap(), 0);
        }
    }
}
