//! Parses the files that are named like private keys.

use super::{Entries, Entry, Unparsable, start_of};
use crate::{pattern, trim};

/// Adds the whole text as one key, unless it is in PEM or PuTTY's format. The scan for private keys
/// finds the secret part of those, and leaves certificates alone.
pub(super) fn parse(text: &[u8], entries: &mut Entries) -> Result<(), Unparsable> {
    if pattern!(r"-{4,5} ?BEGIN |PuTTY-User-Key-File").is_match(text) {
        return Ok(());
    }
    if str::from_utf8(text).is_err() {
        return Err(Unparsable::NotText);
    }
    let whole = trim(text, start_of(text)..text.len());
    entries.push(Entry::new("", b"key", whole))
}
