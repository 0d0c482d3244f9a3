//! A fuzzing harness for the commands of a push.

#![allow(clippy::unwrap_used, clippy::indexing_slicing, clippy::panic)]

use arbitrary::{Result, Unstructured};

use super::{Push, packet};

/// Any bytes, and the same with each line made a packet. Where the stream is cut changes nothing,
/// and no accepted push names a ref that its commands do not show.
pub fn push(input: &mut Unstructured<'_>) -> Result<()> {
    let raw = input.bytes(input.len())?;
    let lines = raw.split_inclusive(|&byte| byte == b'\n');
    let framed: Vec<u8> = lines.flat_map(packet).chain(*b"0000").collect();
    for bytes in [raw, &framed] {
        let (mut whole, mut cut) = (Push::default(), Push::default());
        let at_once = whole.read(bytes).ok();
        let ends = (0..bytes.len()).step_by(7).chain([bytes.len()]);
        let mut by_pieces = ends.map(|end| cut.read(&bytes[..end]).ok());
        let by_pieces = by_pieces.find(|complete| *complete != Some(false));
        assert_eq!(at_once, by_pieces.unwrap_or(Some(false)));
        assert_eq!(whole.refs, cut.refs);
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
