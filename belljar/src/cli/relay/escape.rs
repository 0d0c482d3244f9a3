//! Finds the commands for belljar itself in the keys that the user types for a guest.
//!
//! As in `ssh`, such an *escape sequence* is a tilde at the start of a line, and one more key: `~.`
//! disconnects, `~?` shows the guest's requests, and `~~` types one tilde. These have nothing to do
//! with a terminal's ANSI escape codes.

/// A part of the terminal input.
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
    /// Splits `typed` into the keys for the guest and the commands for belljar, in order. A tilde at
    /// the start of a line is withheld until the next key shows whether it begins a command.
    pub fn parse(&mut self, typed: &[u8]) -> Vec<Input> {
        let mut inputs = Vec::new();
        let mut passed = Vec::with_capacity(typed.len());
        for &key in typed {
            match (*self, key) {
                (Self::Tilde, b'.' | b'?') => {
                    *self = Self::LineStart;
                    inputs.push(Input::Keys(std::mem::take(&mut passed)));
                    inputs.push(if key == b'.' {
                        Input::Disconnect
                    } else {
                        Input::ShowRequests
                    });
                    continue;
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
        inputs.push(Input::Keys(passed));
        inputs.retain(|input| *input != Input::Keys(Vec::new()));
        inputs
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Parses `keys`, and shows each escape sequence as `<Name>`. The result must be the same
    /// whether the keys arrive one at a time or all at once.
    fn typed(keys: &str) -> String {
        let [singly, at_once] = [1, keys.len()].map(|chunk_size| {
            let mut parser = EscapeParser::default();
            let chunks = keys.as_bytes().chunks(chunk_size);
            let inputs = chunks.flat_map(|chunk| parser.parse(chunk));
            let shown = inputs.map(|input| match input {
                Input::Keys(keys) => String::from_utf8(keys).unwrap(),
                other => format!("<{other:?}>"),
            });
            shown.collect::<String>()
        });
        assert_eq!(singly, at_once);
        singly
    }

    #[test]
    fn tilde_escapes_only_at_line_start() {
        assert_eq!(typed("ls\r~."), "ls\r<Disconnect>");
        assert_eq!(typed("~?a~?"), "<ShowRequests>a~?");
        assert_eq!(typed("ls ~.\r~/bin/x\r"), "ls ~.\r~/bin/x\r");
        assert_eq!(typed("\r~~."), "\r~.");
    }
}
