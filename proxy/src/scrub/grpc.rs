//! Tracks the message boundaries of gRPC, and of the protocols that borrow its framing.
//!
//! The scrubber, which replaces secrets in a response, normally holds back the end of a chunk,
//! which could be the start of a secret. At the end of a message it must not, because the client
//! may wait for that message before it sends its next one.

use std::io;

use super::stream::Scrubber;

/// One byte of flags, then the message's length.
const PREFIX_BYTES: usize = 5;
/// The flag that marks a compressed message.
const COMPRESSED: u8 = 1;

/// The position within the current message.
#[derive(Default)]
pub(super) struct GrpcFraming {
    /// The part of the next message's prefix that has been read.
    prefix: Vec<u8>,
    /// The bytes of the current message that are still to come.
    remaining: usize,
}

impl GrpcFraming {
    /// Returns whether a body of this content type has gRPC's framing.
    pub fn applies_to(content_type: &[u8]) -> bool {
        let kind = content_type.to_ascii_lowercase();
        (kind.starts_with(b"application/grpc") && !kind.starts_with(b"application/grpc-web-text"))
            || kind.starts_with(b"application/connect+")
    }

    /// Scrubs the next chunk, and holds nothing back at the end of a message. Fails on a compressed
    /// message.
    pub fn feed(&mut self, mut chunk: &[u8], scrubber: &mut Scrubber) -> io::Result<Vec<u8>> {
        let mut out = Vec::with_capacity(chunk.len());
        while !chunk.is_empty() {
            let wanted = if self.remaining > 0 {
                self.remaining
            } else {
                PREFIX_BYTES - self.prefix.len()
            };
            let (part, rest) = chunk.split_at(wanted.min(chunk.len()));
            chunk = rest;
            if self.remaining > 0 {
                self.remaining -= part.len();
            } else {
                self.prefix.extend(part);
            }
            if let [flags, a, b, c, d] = *self.prefix.as_slice() {
                if flags & COMPRESSED != 0 {
                    return Err(io::Error::other(
                        "a compressed gRPC message cannot be searched for secrets",
                    ));
                }
                self.remaining = u32::from_be_bytes([a, b, c, d]) as usize;
                self.prefix.clear();
            }
            // Prefixes are scrubbed as well, in case the body is not what its type claims.
            let ends_message = self.remaining == 0 && self.prefix.is_empty();
            out.extend(scrubber.feed(part, ends_message));
        }
        Ok(out)
    }
}
