//! Limits on the host resources that an image may use. `docs/images.md` lists them for users.

use std::io::{self, Read};

use crate::{Error, Result};

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

/// An inclusive maximum.
#[derive(Clone, Copy)]
pub(crate) struct Limit {
    pub max: u64,
    /// What is counted. In the error message, these words follow the number.
    unit: &'static str,
}

pub(crate) const MAX_DOCUMENT_BYTES: Limit =
    Limit::new(4 * MIB, "bytes in a manifest or configuration");
pub(crate) const MAX_LAYERS: Limit = Limit::new(256, "layers");
pub(crate) const MAX_COMPRESSED_BYTES: Limit = Limit::new(64 * GIB, "bytes of layers");
pub(crate) const MAX_CONTENT_BYTES: Limit = Limit::new(128 * GIB, "bytes of files");
pub(crate) const MAX_ENTRIES: Limit = Limit::new(4_000_000, "entries");
pub(crate) const MAX_TREE_MEMORY: Limit =
    Limit::new(512 * MIB, "bytes of memory for its directory tree");
pub(crate) const MAX_HEADER_BYTES: Limit = Limit::new(MIB, "bytes of headers for one entry");
pub(crate) const MAX_PATH_BYTES: Limit = Limit::new(4095, "bytes in a path");
pub(crate) const MAX_NAME_BYTES: Limit = Limit::new(255, "bytes in a file name");
pub(crate) const MAX_XATTR_BYTES: Limit =
    Limit::new(65_535, "bytes of extended attributes on one file");
pub(crate) const MAX_SYMLINKS: Limit = Limit::new(40, "symbolic links in one path");

/// Returns the limit on what `compressed_size` bytes may decompress to: 100 times that size plus 1
/// GiB, and at most [`MAX_CONTENT_BYTES`]. This stops decompression bombs. Real layers have a ratio
/// under 10 to 1.
pub(crate) fn max_decompressed_size(compressed_size: u64) -> Limit {
    let max = compressed_size
        .saturating_mul(100)
        .saturating_add(GIB)
        .min(MAX_CONTENT_BYTES.max);
    Limit::new(max, "bytes that a file of its size may expand to")
}

impl Limit {
    pub const fn new(max: u64, unit: &'static str) -> Self {
        Self { max, unit }
    }

    /// Fails if `amount` exceeds the limit.
    pub fn check(self, amount: impl TryInto<u64>) -> Result<()> {
        match amount.try_into() {
            Ok(amount) if amount <= self.max => Ok(()),
            _ => Err(Error::OverLimit {
                limit: self.max,
                unit: self.unit,
            }),
        }
    }

    /// Returns a running total that starts at zero.
    pub fn budget(self) -> Budget {
        Budget {
            limit: self,
            spent: 0,
        }
    }
}

/// A running total that must stay within a limit.
pub(crate) struct Budget {
    limit: Limit,
    spent: u64,
}

impl Budget {
    /// Adds `amount` to the total. Fails if the total then exceeds the limit.
    pub fn spend(&mut self, amount: u64) -> Result<()> {
        self.spent = self.spent.saturating_add(amount);
        self.limit.check(self.spent)
    }

    /// Returns a reader that spends each byte from this budget. Past the limit it fails, whereas
    /// `Read::take` would report a normal end of file.
    pub fn limit_reader<R: Read>(&mut self, reader: R) -> LimitedReader<'_, R> {
        LimitedReader {
            reader,
            budget: self,
        }
    }
}

/// See [`Budget::limit_reader`].
pub(crate) struct LimitedReader<'a, R> {
    reader: R,
    budget: &'a mut Budget,
}

impl<R: Read> Read for LimitedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.reader.read(buffer)?;
        self.budget.spend(count as u64).map_err(io::Error::other)?;
        Ok(count)
    }
}
