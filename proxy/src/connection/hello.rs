//! Tells from a guest's first bytes what it speaks.

#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic
)]

use rustls::server::Acceptor;
use tokio::io::AsyncReadExt;

use crate::stream::{BoxStream, replay};

/// The first byte of a TLS handshake record (RFC 8446, section 5.1).
const TLS_HANDSHAKE: u8 = 22;
/// A ClientHello with post-quantum key shares takes about 2 KiB.
const MAX_HELLO_BYTES: usize = 32 << 10;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Hello {
    Tls {
        server_name: Option<String>,
    },
    /// It starts as a method does. The HTTP parser has the last word.
    Http,
    Other,
    /// The stream ended before its first byte.
    Nothing,
}

/// Reads as much as it takes to tell, and returns the stream with all of that put back.
pub(super) async fn sniff(mut stream: BoxStream) -> (Hello, BoxStream) {
    let mut seen = Vec::new();
    let hello = match stream.read_u8().await.inspect(|&first| seen.push(first)) {
        Ok(TLS_HANDSHAKE) => client_hello(&mut stream, &mut seen)
            .await
            .unwrap_or(Hello::Other),
        Ok(b'A'..=b'Z') => Hello::Http,
        Ok(_) => Hello::Other,
        Err(_) => Hello::Nothing,
    };
    // These stay for as long as the connection does.
    seen.shrink_to_fit();
    (hello, replay(seen, stream))
}

async fn client_hello(stream: &mut BoxStream, seen: &mut Vec<u8>) -> Option<Hello> {
    let mut acceptor = Acceptor::default();
    let mut parsed = 0;
    while parsed < MAX_HELLO_BYTES {
        if parsed == seen.len() {
            seen.reserve(2048);
            stream
                .read_buf(seen)
                .await
                .ok()
                .filter(|&count| count > 0)?;
        }
        parsed += acceptor.read_tls(&mut seen.get(parsed..)?).ok()?;
        if let Some(accepted) = acceptor.accept().ok()? {
            let server_name = accepted.client_hello().server_name().map(str::to_owned);
            return Some(Hello::Tls { server_name });
        }
    }
    None
}
