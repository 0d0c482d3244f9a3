//! Swaps values out of a stream, however it is cut into pieces.

use std::sync::Arc;

use super::Redactions;

pub(super) struct Scrubber {
    redactions: Arc<Redactions>,
    /// A tail that may be the start of a value. It is shorter than the longest of them.
    held: Vec<u8>,
}

impl Scrubber {
    pub fn new(redactions: Arc<Redactions>) -> Self {
        Self {
            redactions,
            held: Vec::new(),
        }
    }

    /// Returns what is safe to pass on. `last` says that nothing which follows continues `piece`.
    pub fn feed(&mut self, piece: &[u8], last: bool) -> Vec<u8> {
        let mut bytes = [&self.held, piece].concat();
        // Fetched for each piece, since a long stream outlives a rotation.
        let settled = self.redactions.needles().swap(&mut bytes, last);
        self.held = bytes.split_off(settled);
        bytes
    }
}
