//! TLS to a server in little memory, for a connection that may be one of hundreds.
//!
//! rustls keeps each record twice, encrypted and decrypted, for as long as the guest is not reading.
//! It gives the first buffer back only on a read that finds it empty. So reads stop at the end of each
//! record, and one more is then made that brings nothing.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_rustls::client::TlsStream;

use crate::stream::BoxStream;

/// A record's type, version and length (RFC 8446, section 5.1).
const HEADER_BYTES: usize = 5;

/// Never lets a read go past the end of a record.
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
    /// As much of the next header as has been read.
    header: Vec<u8>,
    body_left: usize,
}

impl<R: AsyncRead + Unpin> AsyncRead for ByRecord<R> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let most = match self.body_left {
            0 => HEADER_BYTES - self.header.len(),
            left => left,
        };
        let mut part = ReadBuf::new(buf.initialize_unfilled_to(most.min(buf.remaining())));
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

/// TLS over [`by_record`], which lets go of each record's encrypted form.
pub(super) struct Frugal(pub TlsStream<BoxStream>);

struct Nothing;

impl io::Read for Nothing {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(io::ErrorKind::WouldBlock.into())
    }
}

impl AsyncRead for Frugal {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.0).poll_read(cx, buf))?;
        // This fails as a socket with nothing to read does.
        let _ = self.0.get_mut().1.read_tls(&mut Nothing);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Frugal {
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
    async fn every_byte_arrives_and_no_read_holds_parts_of_two_records() {
        let records: [&[u8]; 3] = [
            &[23, 3, 3, 0, 3, 1, 2, 3],
            &[23, 3, 3, 0, 0],
            &[23, 3, 3, 0, 1, 9],
        ];
        for room in 1..10 {
            let mut stream = by_record(Box::new(io::Cursor::new(records.concat())));
            for record in records {
                let (mut seen, mut piece) = (Vec::new(), vec![0; room]);
                while seen.len() < record.len() {
                    let len = stream.read(&mut piece).await.unwrap();
                    seen.extend_from_slice(&piece[..len]);
                }
                assert_eq!(seen, record);
            }
            assert_eq!(stream.read(&mut [0]).await.unwrap(), 0);
        }
    }
}
