//! Swaps secrets' real values out of a stream, however it is split into chunks.

use std::sync::Arc;

use super::Redactions;

/// The state of one stream that is being scrubbed.
pub(super) struct Scrubber {
    redactions: Arc<Redactions>,
    /// The held-back tail, which may be the start of a value. It is no longer than the longest
    /// pattern.
    held: Vec<u8>,
}

impl Scrubber {
    pub fn new(redactions: Arc<Redactions>) -> Self {
        Self {
            redactions,
            held: Vec::new(),
        }
    }

    /// Scrubs the next chunk, and returns the bytes that are safe to forward. A tail that could
    /// start a value is held back for the next call. `last` says that the message ends here, so
    /// nothing is held back.
    pub fn feed(&mut self, chunk: &[u8], last: bool) -> Vec<u8> {
        let mut bytes = [&self.held, chunk].concat();
        // The patterns are fetched for each chunk, since a secret may rotate during a long stream.
        let safe_len = self.redactions.patterns().swap(&mut bytes, last);
        self.held = bytes.split_off(safe_len);
        bytes
    }
}
