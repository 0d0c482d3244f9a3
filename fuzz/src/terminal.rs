//! Fuzzes the terminal filter.

use arbitrary::{Result, Unstructured};
use belljar_sandbox::{TerminalFilter, printable};

/// Filters arbitrary output, whole and in chunks. Checks that the result has no device control
/// string, clipboard sequence or 8-bit control, and that filtering it again changes nothing.
pub fn terminal(input: &mut Unstructured<'_>) -> Result<()> {
    let chunk_size = input.int_in_range(1..=16)?;
    let bytes = input.bytes(input.len())?;
    let mut filter = TerminalFilter::default();
    let chunked: String = bytes
        .chunks(chunk_size)
        .map(|piece| filter.filter(piece))
        .collect();
    for shown in [TerminalFilter::default().filter(bytes), chunked] {
        for forbidden in [
            "\x1bP", "\x1bX", "\x1b^", "\x1b_", "\x1b]52", "\x1b]4", "\x1b]7;",
        ] {
            assert!(!shown.contains(forbidden), "{shown:?}");
        }
        let is_allowed = |c: char| !c.is_control() || matches!(c, '\x07'..='\x0f' | '\x1b');
        assert!(shown.chars().all(is_allowed), "{shown:?}");
        // Each invalid byte in a title becomes a 3-byte replacement character, which can make the
        // title too long for a second pass. How many bells pass depends on the time.
        if shown.len() < 4096 && shown.matches('\x07').count() < 8 {
            assert_eq!(TerminalFilter::default().filter(shown.as_bytes()), shown);
        }
    }
    assert!(!printable(&*String::from_utf8_lossy(bytes)).contains(char::is_control));
    Ok(())
}
