//! A fuzzing harness for the commands of a push.

#![allow(clippy::unwrap_used, clippy::indexing_slicing, clippy::panic)]

use arbitrary::{Result, Unstructured};

use super::{Push, packet};

/// Parses the input as it is, and with each line made into a packet. Checks that the result does
/// not depend on how the stream is split, and that the parsed refs are those in the commands.
pub fn push(input: &mut Unstructured<'_>) -> Result<()> {
    let raw = input.bytes(input.len())?;
    let lines = raw.split_inclusive(|&byte| byte == b'\n');
    let framed: Vec<u8> = lines.flat_map(packet).chain(*b"0000").collect();
    for bytes in [raw, &framed] {
        let mut whole = Push::default();
        let mut split = Push::default();
        let at_once = whole.read(bytes).ok();
        let ends = (0..bytes.len()).step_by(7).chain([bytes.len()]);
        let mut in_chunks = ends.map(|end| split.read(&bytes[..end]).ok());
        let in_chunks = in_chunks.find(|complete| *complete != Some(false));
        assert_eq!(at_once, in_chunks.unwrap_or(Some(false)));
        assert_eq!(whole.refs, split.refs);
        if at_once == Some(true) {
            let text = str::from_utf8(&bytes[..whole.parsed]).unwrap();
            if !text.contains('\0') {
                assert_eq!(text.matches(" refs/").count(), whole.refs.len());
            }
            assert!(
                whole
                    .refs
                    .iter()
                    .all(|name| text.contains(name) && !name.contains(['\n', '\0', ' ']))
            );
        }
    }
    Ok(())
}
