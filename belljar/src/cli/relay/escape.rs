//! Finds the commands for belljar itself in the keys that the user types for a guest.
//!
//! As in `ssh`, such an *escape sequence* is a tilde at the start of a line, and one more key: `~.`
//! disconnects, `~?` shows the guest's requests, and `~~` types one tilde. These have nothing to do
//! with a terminal's ANSI escape codes.

/// The meaning of a chunk of terminal input.
#[derive(Debug, PartialEq, Eq)]
pub enum Input {
    /// Ordinary keys, for the guest.
    Keys(Vec<u8>),
    /// Enter, `~`, `.`: disconnect from the process.
    Disconnect,
    /// Enter, `~`, `?`: show the guest's pending requests to open a URL or to copy text, so that
    /// the user can answer them.
    ShowRequests,
}

/// The position in the current line. It is kept between chunks, because an escape sequence can span
/// two of them.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum EscapeParser {
    #[default]
    LineStart,
    /// The line so far is one tilde, which has not been passed on yet.
    Tilde,
    MidLine,
}

impl EscapeParser {
    /// Returns the keys of `typed` to pass on to the guest. A tilde at the start of a line is
    /// withheld until the next key shows whether it begins an escape sequence.
    ///
    /// If `typed` completes `~.` or `~?`, returns only that command. All other keys in `typed`,
    /// before and after the command, are dropped.
    pub fn parse(&mut self, typed: &[u8]) -> Input {
        let mut passed = Vec::with_capacity(typed.len());
        for &key in typed {
            match (*self, key) {
                (Self::Tilde, b'.') => return Input::Disconnect,
                (Self::Tilde, b'?') => {
                    *self = Self::LineStart;
                    return Input::ShowRequests;
                }
                (Self::LineStart, b'~') => {
                    *self = Self::Tilde;
                    continue;
                }
                (Self::Tilde, other) if other != b'~' => passed.push(b'~'),
                _ => {}
            }
            passed.push(key);
            *self = if matches!(key, b'\r' | b'\n') {
                Self::LineStart
            } else {
                Self::MidLine
            };
        }
        Input::Keys(passed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Parses `keys` one at a time, and shows each escape sequence as `<Name>`.
    fn typed(keys: &str) -> String {
        let mut parser = EscapeParser::default();
        let inputs = keys.bytes().map(|key| match parser.parse(&[key]) {
            Input::Keys(keys) => String::from_utf8(keys).unwrap(),
            other => format!("<{other:?}>"),
        });
        inputs.collect()
    }

    #[test]
    fn tilde_escapes_only_at_line_start() {
        assert_eq!(typed("ls\r~."), "ls\r<Disconnect>");
        assert_eq!(typed("~?a~?"), "<ShowRequests>a~?");
        assert_eq!(typed("ls ~.\r~/bin/x\r"), "ls ~.\r~/bin/x\r");
        assert_eq!(typed("\r~~."), "\r~.");
    }
}
