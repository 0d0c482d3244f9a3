//! Finds escape sequences in what the user types, as `ssh` does. `~~` types one tilde.

/// The meaning of a chunk of terminal input.
#[derive(Debug, PartialEq, Eq)]
pub enum Input {
    /// Ordinary keys, for the guest.
    Keys(Vec<u8>),
    /// Enter, `~`, `.`: disconnect from the process.
    Leave,
    /// Enter, `~`, `?`: show the pending desktop requests.
    Requests,
}

/// The state that the keys so far have led to.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum EscapeParser {
    #[default]
    LineStart,
    /// The line so far is one tilde, which has not been passed on yet.
    Tilde,
    MidLine,
}

impl EscapeParser {
    /// Returns the first escape sequence in `typed`, or else the keys to pass on.
    pub fn parse(&mut self, typed: &[u8]) -> Input {
        let mut passed = Vec::with_capacity(typed.len());
        for &key in typed {
            match (*self, key) {
                (Self::Tilde, b'.') => return Input::Leave,
                (Self::Tilde, b'?') => {
                    *self = Self::LineStart;
                    return Input::Requests;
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
        assert_eq!(typed("ls\r~."), "ls\r<Leave>");
        assert_eq!(typed("~?a~?"), "<Requests>a~?");
        assert_eq!(typed("ls ~.\r~/bin/x\r"), "ls ~.\r~/bin/x\r");
        assert_eq!(typed("\r~~."), "\r~.");
    }
}
