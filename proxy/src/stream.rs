//! The byte stream type that the proxy's modules pass to each other.

use std::io::Cursor;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};

pub(crate) trait Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Stream for T {}

pub(crate) type BoxStream = Box<dyn Stream>;

/// Returns a stream that yields the bytes in `read` again, and then continues with `stream`.
pub(crate) fn replay(read: Vec<u8>, stream: BoxStream) -> BoxStream {
    let (reader, writer) = tokio::io::split(stream);
    Box::new(tokio::io::join(Cursor::new(read).chain(reader), writer))
}
