//! SHA-256 digests, which identify blobs (an image's layers and JSON documents) and name most cache
//! entries.

use std::fmt;
use std::io::{self, Read};
use std::path::Path;

use ring::digest::{Context, SHA256};

use crate::{Error, Result};

/// A SHA-256 digest. It is always 64 lower-case hexadecimal digits, so it is safe as a file name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Digest(String);

impl Digest {
    /// Hashes `bytes`.
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self::from_ring(ring::digest::digest(&SHA256, bytes.as_ref()))
    }

    /// Parses `sha256:HEX`.
    pub fn parse(text: &str) -> Result<Self> {
        match text.strip_prefix("sha256:") {
            Some(hex) if hex.len() == 64 && is_hex(hex) => Ok(Self(hex.to_owned())),
            _ => Err(Error::Unsupported(format!(
                "{text:?} is not a SHA-256 digest, and no other kind is supported"
            ))),
        }
    }

    /// Parses the last component of `path` as a digest without the `sha256:` prefix.
    pub fn from_file_name(path: &Path) -> Option<Self> {
        let hex = path.file_name()?.to_str()?;
        Self::parse(&format!("sha256:{hex}")).ok()
    }

    /// Returns the digits, without the `sha256:` prefix.
    pub fn hex(&self) -> &str {
        &self.0
    }

    /// Returns the first 16 digits, which are enough for a message or a cache key.
    pub fn short(&self) -> &str {
        &self.0[..16]
    }

    /// Fails if this digest differs from `expected`. `what` names the content in the error.
    pub fn verify(&self, expected: &Digest, what: impl ToString) -> Result<()> {
        if self == expected {
            return Ok(());
        }
        Err(Error::DigestMismatch {
            what: what.to_string(),
            expected: expected.to_string(),
            actual: self.to_string(),
        })
    }

    fn from_ring(digest: ring::digest::Digest) -> Self {
        Self(hex::encode(digest))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sha256:{}", self.0)
    }
}

/// Returns whether `text` has only lower-case hexadecimal digits.
pub(crate) fn is_hex(text: &str) -> bool {
    text.bytes()
        .all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// A reader that hashes the bytes that pass through it.
pub(crate) struct HashingReader<R> {
    reader: R,
    context: Context,
}

impl<R: Read> HashingReader<R> {
    pub fn new(reader: R) -> Self {
        Self {
            reader,
            context: Context::new(&SHA256),
        }
    }

    /// Returns the digest of the bytes read so far.
    pub fn finish(self) -> Digest {
        Digest::from_ring(self.context.finish())
    }
}

impl<R: Read> Read for HashingReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.reader.read(buffer)?;
        self.context.update(&buffer[..count]);
        Ok(count)
    }
}
