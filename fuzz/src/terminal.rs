//! The terminal filter.

use arbitrary::{Result, Unstructured};
use belljar_sandbox::{TerminalFilter, printable};

/// Any output. What passes has no string for a device, no clipboard and no 8-bit control, however
/// it was cut into pieces, and a second filter has nothing more to take.
pub fn terminal(input: &mut Unstructured<'_>) -> Result<()> {
    let step = input.int_in_range(1..=16)?;
    let bytes = input.bytes(input.len())?;
    let mut filter = TerminalFilter::default();
    let in_pieces: String = bytes
        .chunks(step)
        .map(|piece| filter.filter(piece))
        .collect();
    for shown in [TerminalFilter::default().filter(bytes), in_pieces] {
        for acting in [
            "\x1bP", "\x1bX", "\x1b^", "\x1b_", "\x1b]52", "\x1b]4", "\x1b]7",
        ] {
            assert!(!shown.contains(acting), "{shown:?}");
        }
        let is_allowed = |c: char| !c.is_control() || matches!(c, '\x07'..='\x0f' | '\x1b');
        assert!(shown.chars().all(is_allowed), "{shown:?}");
        // Each bad byte of a title has become three, which can take that past its limit.
        if shown.len() < 4096 {
            assert_eq!(TerminalFilter::default().filter(shown.as_bytes()), shown);
        }
    }
    assert!(!printable(&*String::from_utf8_lossy(bytes)).contains(char::is_control));
    Ok(())
}
