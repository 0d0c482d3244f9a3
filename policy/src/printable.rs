//! Escapes untrusted text before it is printed.

use std::fmt::{self, Write};

/// Displays text from a file or a guest with its control characters escaped, so that the text
/// cannot send commands to a terminal or start a new line.
pub(crate) struct Printable<'a>(pub &'a str);

impl Printable<'_> {
    /// Returns whether `c` is printed without an escape.
    pub fn is_safe(c: char) -> bool {
        "\\\"'".contains(c) || c.escape_debug().len() == 1
    }
}

impl fmt::Display for Printable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for c in self.0.chars() {
            if Self::is_safe(c) {
                f.write_char(c)?;
            } else {
                write!(f, "{}", c.escape_debug())?;
            }
        }
        Ok(())
    }
}
