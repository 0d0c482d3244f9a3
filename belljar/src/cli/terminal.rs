//! The caller's terminal: whether to use it, its size, raw mode, and the escape sequence.

use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use belljar::{Terminal, WindowSize};
use rustix::termios::{self, LocalModes, OptionalActions, Termios};

static RAW: AtomicBool = AtomicBool::new(false);

/// The terminal to give a process, if the caller's input and output are one.
pub fn wanted() -> Option<Terminal> {
    let interactive = io::stdin().is_terminal() && io::stdout().is_terminal() && !in_background();
    interactive.then(|| Terminal {
        size: size(),
        shows_errors: io::stderr().is_terminal(),
    })
}

/// Whether reading standard input would stop this process, as it does a shell's background job.
pub fn in_background() -> bool {
    termios::tcgetpgrp(io::stdin()).is_ok_and(|foreground| foreground != rustix::process::getpgrp())
}

/// The caller's window, or the customary size where it has none.
pub fn size() -> WindowSize {
    match termios::tcgetwinsize(io::stdout()) {
        Ok(size) if size.ws_row > 0 && size.ws_col > 0 => WindowSize {
            rows: size.ws_row,
            columns: size.ws_col,
        },
        _ => WindowSize {
            rows: 24,
            columns: 80,
        },
    }
}

/// Whether standard error is a terminal in raw mode.
pub fn errors_are_raw() -> bool {
    RAW.load(Ordering::Relaxed) && io::stderr().is_terminal()
}

/// Undoes what a full-screen program sets up, for when it is left without a chance to.
pub fn reset_modes() {
    // Saving the cursor first keeps it in place where there is no alternate screen to leave.
    const MAIN_SCREEN: &str = "\x1b7\x1b[r\x1b[?1049l\x1b8";
    const PLAIN_INPUT: &str = "\x1b[?1;1000;1002;1003;1004;1006;2004l\x1b>\x1b[<99u\x1b[>4m";
    const PLAIN_OUTPUT: &str = "\x1b[m\x1b[?25h\r\n";
    // Fails only for a terminal that has been closed.
    let _ = io::stdout().write_all([MAIN_SCREEN, PLAIN_INPUT, PLAIN_OUTPUT].concat().as_bytes());
}

/// While this lives, every key goes to the guest, Ctrl-C and Ctrl-Z too.
pub struct RawMode(Termios);

impl RawMode {
    pub fn enter() -> io::Result<Self> {
        let before = termios::tcgetattr(io::stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        RAW.store(true, Ordering::Relaxed);
        Ok(Self(before))
    }

    /// Lets the user type lines to belljar itself, until the result is dropped.
    pub fn suspend(&self) -> io::Result<Suspended> {
        let raw = termios::tcgetattr(io::stdin())?;
        let mut lines = self.0.clone();
        // Ctrl-C at a question must not stop the command.
        lines.local_modes.remove(LocalModes::ISIG);
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &lines)?;
        // The guest may have keys sent as escape sequences. The terminal keeps a stack of such modes.
        io::stderr().write_all(b"\x1b[>0u\n")?;
        Ok(Suspended(raw))
    }
}

/// A pause in [`RawMode`].
pub struct Suspended(Termios);

impl Drop for Suspended {
    fn drop(&mut self) {
        // These fail only for a terminal that has been closed.
        let _ = io::stderr().write_all(b"\x1b[<u");
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        // Fails only for a terminal that has been closed.
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
        RAW.store(false, Ordering::Relaxed);
    }
}

/// What the user meant by some keys.
#[derive(Debug, PartialEq, Eq)]
pub enum Typed {
    Keys(Vec<u8>),
    /// Enter, `~`, `.`
    Leave,
    /// Enter, `~`, `?`
    Requests,
}

/// Finds escape sequences in what the user types, as `ssh` does. `~~` types one tilde.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Escape {
    #[default]
    LineStart,
    Tilde,
    MidLine,
}

impl Escape {
    pub fn filter(&mut self, typed: &[u8]) -> Typed {
        let mut passed = Vec::with_capacity(typed.len());
        for &key in typed {
            match (*self, key) {
                (Self::Tilde, b'.') => return Typed::Leave,
                (Self::Tilde, b'?') => {
                    *self = Self::LineStart;
                    return Typed::Requests;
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
        Typed::Keys(passed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn typed(keys: &str) -> String {
        let mut escape = Escape::default();
        let meant = keys.bytes().map(|key| match escape.filter(&[key]) {
            Typed::Keys(keys) => String::from_utf8(keys).unwrap(),
            other => format!("<{other:?}>"),
        });
        meant.collect()
    }

    #[test]
    fn only_a_tilde_at_the_start_of_a_line_escapes() {
        assert_eq!(typed("ls\r~."), "ls\r<Leave>");
        assert_eq!(typed("~?a~?"), "<Requests>a~?");
        assert_eq!(typed("ls ~.\r~/bin/x\r"), "ls ~.\r~/bin/x\r");
        assert_eq!(typed("\r~~."), "\r~.");
    }
}
