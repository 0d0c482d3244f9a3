//! Copies bytes in both directions between the guest and a server.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::scrub::WebSocketScrubber;
use crate::secrets::Watch;
use crate::stream::BoxStream;

const COPY_BYTES: usize = 16 << 10;

/// Carries bytes both ways until both have ended. The end of one way is passed on as a half-close.
pub(crate) async fn splice(
    guest: BoxStream,
    server: BoxStream,
    mut watch: Watch,
    scrubber: Option<WebSocketScrubber>,
) {
    let (from_guest, to_guest) = tokio::io::split(guest);
    let (from_server, to_server) = tokio::io::split(server);
    let upload = async {
        match pump(from_guest, to_server, |piece| watch.feed(piece)).await {
            // A server that has stopped reading may still have a reply on its way.
            Ok(()) | Err(Broken::Writer) => Ok(()),
            Err(Broken::Reader) => Err(Broken::Reader),
        }
    };
    let download = async {
        match scrubber {
            Some(scrubber) => scrubber
                .pump(from_server, to_guest)
                .await
                .map_err(|_| Broken::Reader),
            None => pump(from_server, to_guest, |_| {}).await,
        }
    };
    // Each side learns of the other's failure by the close; there is nobody else to tell.
    let _ = tokio::try_join!(upload, download);
}

enum Broken {
    Reader,
    Writer,
}

async fn pump(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    mut inspect: impl FnMut(&[u8]),
) -> Result<(), Broken> {
    let mut buffer = Vec::with_capacity(COPY_BYTES);
    loop {
        buffer.clear();
        match from.read_buf(&mut buffer).await {
            Ok(0) => break,
            Ok(_) => inspect(&buffer),
            // TLS that ends without its close_notify has ended all the same.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => break,
            Err(_) => return Err(Broken::Reader),
        }
        to.write_all(&buffer).await.map_err(|_| Broken::Writer)?;
        to.flush().await.map_err(|_| Broken::Writer)?;
    }
    to.shutdown().await.map_err(|_| Broken::Writer)
}
