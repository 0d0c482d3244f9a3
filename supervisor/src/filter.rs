//! Keeps a guest's output from acting on the host through the user's terminal.
//!
//! The output is parsed, and only what is known to draw is written again, in one canonical
//! spelling. So the terminal never sees a sequence that it might read differently than we did.

#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic
)]

use std::fmt::Write;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use vte::{Params, Parser, Perform};

use crate::desktop::LONGEST_TEXT;

/// The longest title or link, in bytes. One that is longer is dropped.
const LONGEST_STRING: usize = 4096;
/// More than the longest copy takes in Base64, so that one which is cut short is still too long.
const BUFFER: usize = LONGEST_TEXT / 2 * 3;

/// Passes text, colours, cursor movement, titles, links, and the mouse, paste and key modes.
///
/// It drops the clipboard, file transfer, printing, window control, notifications, passing through
/// to an outer terminal, and every query whose answer would type text of the guest's choosing.
pub struct TerminalFilter {
    parser: Box<Parser<BUFFER>>,
    copied: Option<String>,
}

impl Default for TerminalFilter {
    fn default() -> Self {
        Self {
            parser: Box::new(Parser::new_with_size()),
            copied: None,
        }
    }
}

impl TerminalFilter {
    /// What to show for the next bytes of output. A sequence may be split over any number of calls.
    pub fn filter(&mut self, output: &[u8]) -> String {
        let mut safe = Safe {
            shown: String::with_capacity(output.len()),
            copied: &mut self.copied,
        };
        self.parser.advance(&mut safe, output);
        safe.shown
    }

    /// The text that the output last tried to put on the clipboard, if it has since the last call.
    pub fn take_copied(&mut self) -> Option<String> {
        self.copied.take()
    }
}

struct Safe<'a> {
    shown: String,
    copied: &'a mut Option<String>,
}

impl Safe<'_> {
    fn push_ascii(&mut self, bytes: impl IntoIterator<Item = u8>) {
        self.shown.extend(bytes.into_iter().map(char::from));
    }
}

impl Perform for Safe<'_> {
    fn print(&mut self, character: char) {
        if !character.is_control() {
            self.shown.push(character);
        }
    }

    fn execute(&mut self, byte: u8) {
        // From the bell to the character set shifts. Of the others, ENQ would ask for the answerback.
        if (0x07..=0x0f).contains(&byte) {
            self.push_ascii([byte]);
        }
    }

    fn esc_dispatch(&mut self, intermediates: &[u8], ignore: bool, last: u8) {
        let draws = matches!(
            (intermediates, last),
            (
                [],
                b'7' | b'8' | b'=' | b'>' | b'D' | b'E' | b'H' | b'M' | b'c'
            ) | ([b'(' | b')'], b'0' | b'A' | b'B')
                | ([b'#'], b'3'..=b'6' | b'8')
        );
        if draws && !ignore {
            self.shown.push('\x1b');
            self.push_ascii(intermediates.iter().copied().chain([last]));
        }
    }

    fn csi_dispatch(&mut self, params: &Params, intermediates: &[u8], ignore: bool, action: char) {
        let first = params.iter().flatten().next().copied().unwrap_or_default();
        let acts_on_host = match action {
            // Of the window operations only sizes, and the stack of titles, are harmless.
            't' => !(intermediates.is_empty() && matches!(first, 14 | 16 | 18 | 22 | 23)),
            // The printer, and a checksum that reads back what is on the screen.
            'i' | 'y' => true,
            _ => false,
        };
        if acts_on_host || ignore {
            return;
        }
        let is_marker = |byte: &u8| (b'<'..=b'?').contains(byte);
        self.shown.push_str("\x1b[");
        self.push_ascii(intermediates.iter().copied().filter(is_marker));
        // The parser gives no parameter as a single 0, which means the same to a terminal.
        if params.len() > 1 || first != 0 {
            for (index, param) in params.iter().enumerate() {
                for (position, number) in param.iter().enumerate() {
                    let separator = if position > 0 {
                        ":"
                    } else if index > 0 {
                        ";"
                    } else {
                        ""
                    };
                    let _ = write!(self.shown, "{separator}{number}");
                }
            }
        }
        self.push_ascii(
            intermediates
                .iter()
                .copied()
                .filter(|byte| !is_marker(byte)),
        );
        self.shown.push(action);
    }

    fn osc_dispatch(&mut self, params: &[&[u8]], bell_terminated: bool) {
        if let [b"52", _, encoded] = params
            && let Ok(text) = STANDARD.decode(encoded)
            && (1..=LONGEST_TEXT).contains(&text.len())
        {
            *self.copied = String::from_utf8(text).ok();
        }
        let harmless = match params {
            // Titles, the end of a link, and the marks of a shell's prompt.
            [b"0" | b"1" | b"2", _, ..] | [b"8", _, b""] | [b"133", ..] => true,
            // Any other scheme would start a program of the host's at a click.
            [b"8", _, uri, ..] => uri.starts_with(b"https://") || uri.starts_with(b"http://"),
            // Programs ask for these colours to choose a theme. The answer is a colour.
            [b"10" | b"11" | b"12", b"?"] => true,
            // A progress bar.
            [b"9", b"4", rest @ ..] => rest
                .iter()
                .all(|number| number.iter().all(u8::is_ascii_digit)),
            _ => false,
        };
        let whole = params.iter().map(|param| param.len()).sum::<usize>() < LONGEST_STRING;
        if harmless && whole {
            self.shown.push_str("\x1b]");
            self.shown.extend(
                String::from_utf8_lossy(&params.join(&b';'))
                    .chars()
                    .filter(|character| !character.is_control()),
            );
            self.shown
                .push_str(if bell_terminated { "\x07" } else { "\x1b\\" });
        }
    }
}

#[cfg(test)]
#[path = "filter_test.rs"]
mod tests;
