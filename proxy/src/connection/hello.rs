//! Detects a connection's protocol from the guest's first bytes.
//!
//! A TLS client starts with a handshake record, whose first byte is 22. The record holds the
//! ClientHello, which is not encrypted and usually names the server (SNI). The proxy needs that
//! name before it answers, to check it against the name that was dialled and to choose a
//! certificate. A plain HTTP client starts with a method, or with `PRI` for HTTP/2, so its first
//! byte is a capital letter.
//!
//! Detection consumes nothing. The bytes are replayed, so a tunnel forwards the original
//! ClientHello.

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

/// The protocol that a connection starts with.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Protocol {
    Tls {
        server_name: Option<String>,
    },
    /// The first byte could start an HTTP method. The HTTP parser makes the final decision.
    Http,
    Other,
    /// The stream ended before its first byte.
    Nothing,
}

/// Reads just enough to detect the protocol. Returns the protocol, and a stream that yields those
/// bytes again. This waits for the guest with no timeout. A malformed ClientHello gives `Other`.
pub(super) async fn detect_protocol(mut stream: BoxStream) -> (Protocol, BoxStream) {
    let mut seen = Vec::new();
    let protocol = match stream.read_u8().await {
        Ok(first) => {
            seen.push(first);
            match first {
                TLS_HANDSHAKE => read_client_hello(&mut stream, &mut seen)
                    .await
                    .unwrap_or(Protocol::Other),
                b'A'..=b'Z' => Protocol::Http,
                _ => Protocol::Other,
            }
        }
        // A reset and a clean end mean the same here: the guest has gone.
        Err(_) => Protocol::Nothing,
    };
    // The buffer lives as long as the connection.
    seen.shrink_to_fit();
    (protocol, replay(seen, stream))
}

/// Reads a ClientHello, and appends its bytes to `seen`. Returns `None` if it is malformed,
/// truncated or too long.
async fn read_client_hello(stream: &mut BoxStream, seen: &mut Vec<u8>) -> Option<Protocol> {
    let mut acceptor = Acceptor::default();
    let mut parsed = 0;
    while parsed < MAX_HELLO_BYTES {
        if parsed == seen.len() {
            seen.reserve(2048);
            if stream.read_buf(seen).await.ok()? == 0 {
                return None;
            }
        }
        parsed += acceptor.read_tls(&mut seen.get(parsed..)?).ok()?;
        if let Some(accepted) = acceptor.accept().ok()? {
            let server_name = accepted.client_hello().server_name().map(str::to_owned);
            return Some(Protocol::Tls { server_name });
        }
    }
    None
}
