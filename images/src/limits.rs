//! Bounds on what an image may ask of the host. `docs/images.md` lists them for users.

use std::io::{self, Read};

use crate::{Error, Result};

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

/// The most that is accepted of something.
#[derive(Clone, Copy)]
pub(crate) struct Limit(pub u64, pub &'static str);

pub(crate) const DOCUMENT: Limit = Limit(4 * MIB, "bytes in a manifest or configuration");
pub(crate) const LAYERS: Limit = Limit(256, "layers");
pub(crate) const PACKED: Limit = Limit(64 * GIB, "bytes of layers");
pub(crate) const CONTENT: Limit = Limit(128 * GIB, "bytes of files");
pub(crate) const ENTRIES: Limit = Limit(4_000_000, "entries");
pub(crate) const METADATA: Limit = Limit(512 * MIB, "bytes of memory for its directory tree");
pub(crate) const HEADER: Limit = Limit(MIB, "bytes of headers for one entry");
pub(crate) const PATH: Limit = Limit(4095, "bytes in a path");
pub(crate) const NAME: Limit = Limit(255, "bytes in a file name");
pub(crate) const XATTRS: Limit = Limit(65_535, "bytes of extended attributes on one file");
pub(crate) const SYMLINKS: Limit = Limit(40, "symbolic links in one path");

/// What `packed` bytes may decompress to. Real layers stay under 10 to 1.
pub(crate) fn expansion(packed: u64) -> Limit {
    let most = packed
        .saturating_mul(100)
        .saturating_add(GIB)
        .min(CONTENT.0);
    Limit(most, "bytes that a file of its size may expand to")
}

impl Limit {
    pub fn check(self, amount: impl TryInto<u64>) -> Result<()> {
        match amount.try_into() {
            Ok(amount) if amount <= self.0 => Ok(()),
            _ => Err(Error::OverLimit {
                limit: self.0,
                unit: self.1,
            }),
        }
    }

    pub fn budget(self) -> Budget {
        Budget {
            limit: self,
            spent: 0,
        }
    }
}

/// A running total under a limit.
pub(crate) struct Budget {
    limit: Limit,
    spent: u64,
}

impl Budget {
    pub fn spend(&mut self, amount: u64) -> Result<()> {
        self.spent = self.spent.saturating_add(amount);
        self.limit.check(self.spent)
    }

    /// A reader that fails past the limit, where `Read::take` would feign the end.
    pub fn guard<R: Read>(&mut self, reader: R) -> Guarded<'_, R> {
        Guarded {
            reader,
            budget: self,
        }
    }
}

pub(crate) struct Guarded<'a, R> {
    reader: R,
    budget: &'a mut Budget,
}

impl<R: Read> Read for Guarded<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.reader.read(buffer)?;
        self.budget.spend(count as u64).map_err(io::Error::other)?;
        Ok(count)
    }
}
