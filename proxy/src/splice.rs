//! Copies bytes in both directions between the guest and a server.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tracing::debug;

use crate::scrub::WebSocketScrubber;
use crate::secrets::LeakScanner;
use crate::stream::BoxStream;

const COPY_BUFFER_BYTES: usize = 16 << 10;

/// Copies bytes in both directions until both have ended. The end of one direction is forwarded as
/// a half-close.
///
/// The guest's bytes are scanned for leaks of fake credentials. The server's bytes go through
/// `scrubber`, if there is one, which removes real secrets. An I/O error ends both directions,
/// unless it is only that the server has stopped reading.
pub(crate) async fn splice(
    guest: BoxStream,
    server: BoxStream,
    mut leak_scanner: LeakScanner,
    scrubber: Option<WebSocketScrubber>,
) {
    let (from_guest, to_guest) = tokio::io::split(guest);
    let (from_server, to_server) = tokio::io::split(server);
    let upload = async {
        match copy(from_guest, to_server, |chunk| leak_scanner.feed(chunk)).await {
            // A server that has stopped reading may still send a reply.
            Err(CopyError::Writer(kind)) => {
                debug!(?kind, "the server stopped reading");
                Ok(())
            }
            result => result,
        }
    };
    let download = async {
        match scrubber {
            Some(scrubber) => scrubber
                .forward_frames(from_server, to_guest)
                .await
                .map_err(|error| CopyError::Reader(error.kind())),
            None => copy(from_server, to_guest, |_| {}).await,
        }
    };
    // Both streams are dropped here, which tells each side of the other's failure.
    match tokio::try_join!(upload, download) {
        Ok(_) => {}
        Err(CopyError::Reader(kind)) => debug!(?kind, "cannot read a forwarded connection"),
        Err(CopyError::Writer(kind)) => debug!(?kind, "cannot write to the guest"),
    }
}

/// The side of a copy that failed, and how.
enum CopyError {
    Reader(io::ErrorKind),
    Writer(io::ErrorKind),
}

/// Copies one direction until it ends, and then half-closes `to`. Calls `inspect` on each chunk
/// before writing it.
async fn copy(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    mut inspect: impl FnMut(&[u8]),
) -> Result<(), CopyError> {
    let write_failed = |error: io::Error| CopyError::Writer(error.kind());
    let mut buffer = Vec::with_capacity(COPY_BUFFER_BYTES);
    loop {
        buffer.clear();
        match from.read_buf(&mut buffer).await {
            Ok(0) => break,
            Ok(_) => inspect(&buffer),
            // TLS that ends without a close_notify counts as a normal end.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => break,
            Err(error) => return Err(CopyError::Reader(error.kind())),
        }
        to.write_all(&buffer).await.map_err(write_failed)?;
        to.flush().await.map_err(write_failed)?;
    }
    to.shutdown().await.map_err(write_failed)
}
