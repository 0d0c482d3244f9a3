//! A fuzzing harness for the files of git's that a guest can write.

use arbitrary::{Result, Unstructured};

use crate::common::git::Config;
use crate::jailed::view::harmless::is_harmless;
use crate::supervisor::git::index::{read_entries, shared_index};

/// An index, or the host's config and the guest's with `%%` between them. What lands of the
/// guest's must be harmless when it is read again.
pub fn git_files(input: &mut Unstructured<'_>) -> Result<()> {
    let bytes = input.bytes(input.len())?;
    let mut names = 0;
    if let Some(extensions) = read_entries(bytes, 20, &mut |_| names += 1) {
        shared_index(extensions, 20);
    }
    assert!(names <= bytes.len());

    let middle = bytes.windows(2).position(|pair| pair == b"%%");
    let (host, guest) = middle.map_or((&[][..], bytes), |at| (&bytes[..at], &bytes[at + 2..]));
    let (Some(host), Some(guest)) = (Config::parse(host), Config::parse(guest)) else {
        return Ok(());
    };
    let mut edits = guest.edits_since(&host);
    if let Some(whole) = host.edited(&edits) {
        assert_eq!(whole.edits_since(&guest), []);
    }
    edits.retain(|edit| is_harmless(edit, &host));
    if let Some(landed) = host.edited(&edits) {
        let changes = Config::parse(landed.text()).unwrap().edits_since(&host);
        assert!(changes.iter().all(|edit| is_harmless(edit, &host)));
    }
    Ok(())
}
