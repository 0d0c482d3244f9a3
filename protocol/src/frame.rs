//! Frames: how messages and byte streams are delimited on a connection.
//!
//! A frame is a 32-bit little-endian length, followed by that many bytes. It holds either one
//! message, encoded with `postcard`, or the next chunk of a stream. This is the stream `hi`:
//!
//! ```text
//! 02 00 00 00 68 69    a frame of two bytes
//! 00 00 00 00          an empty frame, which ends the stream in this direction
//! ```
//!
//! A stream has an explicit end for two reasons. Not every vsock device supports a half-close
//! (`shutdown` of one direction). And a connection that closes without the empty frame is known to
//! be aborted, so a truncated stream never looks complete.

#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic
)]

use std::io::{self, Read};

use serde::Serialize;
use serde::de::DeserializeOwned;

/// The start of a frame, which holds the length of its contents.
pub type Header = [u8; 4];

/// The frame that ends a stream.
pub const END: Header = [0; 4];

/// The maximum size in bytes of a message from the guest.
pub const MAX_GUEST_MESSAGE: usize = 8 << 10;

/// The maximum size in bytes of a message from the host.
pub const MAX_HOST_MESSAGE: usize = 16 << 20;

/// Returns the header for a frame of `length` bytes.
pub fn header(length: usize) -> io::Result<Header> {
    u32::try_from(length)
        .map(u32::to_le_bytes)
        .map_err(io::Error::other)
}

/// Returns the length of the contents that follow `header`.
pub fn length(header: Header) -> usize {
    u32::from_le_bytes(header) as usize
}

/// Returns the length of the message that follows `header`. Fails if it is over `limit`.
pub fn message_length(header: Header, limit: usize) -> io::Result<usize> {
    let length = length(header);
    if length > limit {
        return Err(invalid_data(format!(
            "a message of {length} bytes is over the limit of {limit}"
        )));
    }
    Ok(length)
}

/// Returns `message` as one frame, with its header.
pub fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let body = postcard::to_allocvec(message).map_err(io::Error::other)?;
    Ok([header(body.len())?.as_slice(), &body].concat())
}

/// Parses a message from the contents of a frame, without its header.
pub fn decode<T: DeserializeOwned>(body: &[u8]) -> io::Result<T> {
    postcard::from_bytes(body).map_err(|error| invalid_data(format!("malformed message: {error}")))
}

/// Reads one message of at most `limit` bytes.
pub fn read<T: DeserializeOwned>(mut reader: impl Read, limit: usize) -> io::Result<T> {
    let mut header = Header::default();
    reader.read_exact(&mut header)?;
    let mut body = vec![0; message_length(header, limit)?];
    reader.read_exact(&mut body)?;
    decode(&body)
}

fn invalid_data(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message)
}

#[cfg(test)]
#[path = "frame_test.rs"]
mod tests;
