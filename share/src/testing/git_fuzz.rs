//! A fuzzing harness for the git files that a guest can write.

use arbitrary::{Result, Unstructured};

use crate::common::git::Config;
use crate::jailed::view::harmless::is_harmless;
use crate::supervisor::git::index::{read_entries, shared_index};

/// Parses the input as an index, and also as the host's config and the guest's, separated by `%%`.
/// Checks that the edits which would be applied without review are still harmless when the result
/// is parsed again.
pub fn git_files(input: &mut Unstructured<'_>) -> Result<()> {
    let bytes = input.bytes(input.len())?;
    let mut names = 0;
    if let Some(extensions) = read_entries(bytes, 20, &mut |_| names += 1) {
        shared_index(extensions, 20);
    }
    assert!(names <= bytes.len());

    let separator = bytes.windows(2).position(|pair| pair == b"%%");
    let (host, guest) = separator.map_or((&[][..], bytes), |at| (&bytes[..at], &bytes[at + 2..]));
    let (Some(host), Some(guest)) = (Config::parse(host), Config::parse(guest)) else {
        return Ok(());
    };
    let mut edits = guest.edits_since(&host);
    if let Some(fully_edited) = host.edited(&edits) {
        assert_eq!(fully_edited.edits_since(&guest), []);
    }
    edits.retain(|edit| is_harmless(edit, &host));
    if let Some(applied) = host.edited(&edits) {
        let changes = Config::parse(applied.text()).unwrap().edits_since(&host);
        assert!(changes.iter().all(|edit| is_harmless(edit, &host)));
    }
    Ok(())
}
