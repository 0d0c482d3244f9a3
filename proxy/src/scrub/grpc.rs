//! Follows the message boundaries of gRPC, and of the protocols that borrow its framing.
//!
//! The last byte of a message may look like the first of a secret. Holding it back would stall a
//! client that waits for the message before it sends its next.

use std::io;

use super::stream::Scrubber;

/// One byte of flags, then the message's length.
const PREFIX_BYTES: usize = 5;
const COMPRESSED: u8 = 1;

#[derive(Default)]
pub(super) struct Messages {
    prefix: Vec<u8>,
    remaining: usize,
}

impl Messages {
    pub fn frames(content_type: &[u8]) -> bool {
        let kind = content_type.to_ascii_lowercase();
        (kind.starts_with(b"application/grpc") && !kind.starts_with(b"application/grpc-web-text"))
            || kind.starts_with(b"application/connect+")
    }

    pub fn feed(&mut self, mut piece: &[u8], scrubber: &mut Scrubber) -> io::Result<Vec<u8>> {
        let mut out = Vec::with_capacity(piece.len());
        while !piece.is_empty() {
            let wanted = if self.remaining > 0 {
                self.remaining
            } else {
                PREFIX_BYTES - self.prefix.len()
            };
            let (part, rest) = piece.split_at(wanted.min(piece.len()));
            piece = rest;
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
            // Prefixes go through as well, in case the body is not what its type claims.
            out.extend(scrubber.feed(part, self.remaining == 0 && self.prefix.is_empty()));
        }
        Ok(out)
    }
}
