//! Framing: a 32-bit little-endian length, then that many bytes.
//!
//! A frame holds one message, or the next piece of a stream. An empty frame ends a stream in that
//! direction, because not every vsock device has a half-close. A connection that closes without
//! one was aborted.

#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic
)]

use std::io::{self, Read};

use serde::Serialize;
use serde::de::DeserializeOwned;

/// The bytes before a frame's contents.
pub type Header = [u8; 4];

/// The frame that ends a stream.
pub const END: Header = [0; 4];

/// The longest message that the host takes from a guest.
pub const MAX_GUEST_MESSAGE: usize = 8 << 10;

/// The longest message that the agent takes from the host.
pub const MAX_HOST_MESSAGE: usize = 16 << 20;

/// The header of a frame of `length` bytes.
pub fn header(length: usize) -> io::Result<Header> {
    u32::try_from(length)
        .map(u32::to_le_bytes)
        .map_err(io::Error::other)
}

/// The length of the frame that `header` begins.
pub fn length(header: Header) -> usize {
    u32::from_le_bytes(header) as usize
}

/// The length of the message that `header` begins, unless that is over `limit`.
pub fn message_length(header: Header, limit: usize) -> io::Result<usize> {
    match length(header) {
        length if length <= limit => Ok(length),
        length => Err(invalid(format!(
            "a message of {length} bytes is over the limit of {limit}"
        ))),
    }
}

/// A message as one whole frame.
pub fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let body = postcard::to_allocvec(message).map_err(io::Error::other)?;
    Ok([header(body.len())?.as_slice(), &body].concat())
}

/// The message in a frame's contents.
pub fn decode<T: DeserializeOwned>(body: &[u8]) -> io::Result<T> {
    postcard::from_bytes(body).map_err(|error| invalid(format!("malformed message: {error}")))
}

/// Reads one message of at most `limit` bytes.
pub fn read<T: DeserializeOwned>(mut reader: impl Read, limit: usize) -> io::Result<T> {
    let mut header = Header::default();
    reader.read_exact(&mut header)?;
    let mut body = vec![0; message_length(header, limit)?];
    reader.read_exact(&mut body)?;
    decode(&body)
}

fn invalid(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message)
}

#[cfg(test)]
#[path = "frame_test.rs"]
mod tests;
