//! Keeps a guest's output from acting on the host through the user's terminal.
//!
//! The output is parsed and written again in a canonical form, so the terminal never sees a
//! sequence that it might parse differently. A CSI sequence passes unless it is known to act on the
//! host. Any other sequence passes only if it is known to be harmless.
//!
//! CSI sequences (`ESC [`) move the cursor and set colours and modes. OSC sequences (`ESC ]`) carry
//! a string, such as a title or the text for the clipboard.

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

use crate::desktop::MAX_CLIPBOARD_BYTES;
use crate::notifications::Notifications;

/// The limit on an OSC string, such as a title or a link. A longer string is dropped.
const MAX_OSC_BYTES: usize = 4096;
/// The size of the parser's OSC buffer. It holds more than the longest clipboard text in Base64, so
/// a text that the parser has truncated is still over the limit, and is dropped.
const OSC_BUFFER_BYTES: usize = MAX_CLIPBOARD_BYTES / 2 * 3;

/// Removes dangerous escape sequences from a guest's output.
///
/// It passes text, colours, cursor movement, titles, links, and the mouse, paste and key modes. It
/// passes bells and the text of desktop notifications too, at a limited rate.
///
/// It drops the clipboard, file transfer, printing, window control, passing through to an outer
/// terminal, and every query whose answer would type text of the guest's choosing.
pub struct TerminalFilter {
    parser: Box<Parser<OSC_BUFFER_BYTES>>,
    copied: Option<String>,
    notifications: Notifications,
}

impl Default for TerminalFilter {
    fn default() -> Self {
        Self {
            parser: Box::new(Parser::new_with_size()),
            copied: None,
            notifications: Notifications::default(),
        }
    }
}

impl TerminalFilter {
    /// Returns the safe part of `output`. A sequence may be split over any number of calls. Text
    /// that the output tries to put on the clipboard is saved for
    /// [`take_copied`](Self::take_copied).
    pub fn filter(&mut self, output: &[u8]) -> String {
        let mut writer = SafeWriter {
            safe_output: String::with_capacity(output.len()),
            copied: &mut self.copied,
            notifications: &mut self.notifications,
        };
        self.parser.advance(&mut writer, output);
        writer.safe_output
    }

    /// Returns the last text that the output has tried to put on the clipboard since the previous
    /// call.
    pub fn take_copied(&mut self) -> Option<String> {
        self.copied.take()
    }
}

/// Receives the parser's callbacks, and writes the harmless sequences to `safe_output`.
struct SafeWriter<'a> {
    safe_output: String,
    copied: &'a mut Option<String>,
    notifications: &'a mut Notifications,
}

impl SafeWriter<'_> {
    /// Appends `bytes` without checking them.
    fn push_ascii(&mut self, bytes: impl IntoIterator<Item = u8>) {
        self.safe_output.extend(bytes.into_iter().map(char::from));
    }

    /// Writes CSI parameters, with `;` between parameters and `:` between subparameters.
    fn push_params(&mut self, params: &Params) {
        for (index, param) in params.iter().enumerate() {
            if index > 0 {
                self.safe_output.push(';');
            }
            for (position, number) in param.iter().enumerate() {
                if position > 0 {
                    self.safe_output.push(':');
                }
                // Writing to a `String` cannot fail.
                let _ = write!(self.safe_output, "{number}");
            }
        }
    }
}

impl Perform for SafeWriter<'_> {
    fn print(&mut self, character: char) {
        if !character.is_control() {
            self.safe_output.push(character);
        }
    }

    fn execute(&mut self, byte: u8) {
        // This is BEL, and then BS, HT, LF, VT, FF, CR, SO and SI. Among the other control
        // characters, ENQ would make the terminal type its answerback message.
        if (byte == 0x07 && self.notifications.allows_bell()) || (0x08..=0x0f).contains(&byte) {
            self.push_ascii([byte]);
        }
    }

    fn esc_dispatch(&mut self, intermediates: &[u8], ignore: bool, last: u8) {
        // These move, save or restore the cursor, set the keypad mode or a tab stop, reset the
        // terminal, choose a character set, or set the size of a line.
        let harmless = matches!(
            (intermediates, last),
            (
                [],
                b'7' | b'8' | b'=' | b'>' | b'D' | b'E' | b'H' | b'M' | b'c'
            ) | ([b'(' | b')'], b'0' | b'A' | b'B')
                | ([b'#'], b'3'..=b'6' | b'8')
        );
        if harmless && !ignore {
            self.safe_output.push('\x1b');
            self.push_ascii(intermediates.iter().copied().chain([last]));
        }
    }

    /// Writes a well-formed CSI sequence, unless it prints, reads the screen or controls the
    /// window.
    fn csi_dispatch(&mut self, params: &Params, intermediates: &[u8], ignore: bool, action: char) {
        let first = params.iter().flatten().next().copied().unwrap_or_default();
        let acts_on_host = match action {
            // The only harmless window operations report a size, or push or pop the title.
            't' => !(intermediates.is_empty() && matches!(first, 14 | 16 | 18 | 22 | 23)),
            // The printer, and a checksum that reads back what is on the screen.
            'i' | 'y' => true,
            // These resize the window: DECSCPP, DECSNLS, and DECCOLM's switch to 132 columns.
            '|' => matches!(intermediates, b"$" | b"*"),
            'h' => intermediates == b"?" && params.iter().any(|param| param == [3]),
            _ => false,
        };
        if acts_on_host || ignore {
            return;
        }

        // A private marker, such as `?`, goes before the parameters. Other intermediates follow
        // them.
        let is_marker = |byte: &u8| (b'<'..=b'?').contains(byte);
        self.safe_output.push_str("\x1b[");
        self.push_ascii(intermediates.iter().copied().filter(is_marker));
        // The parser reports "no parameters" as a single 0. Both mean the same to a terminal.
        if params.len() > 1 || first != 0 {
            self.push_params(params);
        }
        self.push_ascii(
            intermediates
                .iter()
                .copied()
                .filter(|byte| !is_marker(byte)),
        );
        self.safe_output.push(action);
    }

    fn osc_dispatch(&mut self, params: &[&[u8]], bell_terminated: bool) {
        // OSC 52 sets the clipboard. The text is kept for the user to confirm, if it is UTF-8.
        if let [b"52", _, encoded] = params
            && let Ok(text) = STANDARD.decode(encoded)
            && (1..=MAX_CLIPBOARD_BYTES).contains(&text.len())
            && let Ok(text) = String::from_utf8(text)
        {
            *self.copied = Some(text);
        }

        let harmless = match params {
            // Titles, the end of a link, and the marks of a shell's prompt.
            [b"0" | b"1" | b"2", _, ..] | [b"8", _, b""] | [b"133", ..] => true,
            // A link. With any other scheme, a click could start a program on the host.
            [b"8", _, uri, ..] => uri.starts_with(b"https://") || uri.starts_with(b"http://"),
            // Programs ask for these colours to choose a theme. The answer is a colour.
            [b"10" | b"11" | b"12", b"?"] => true,
            // A progress bar.
            [b"9", b"4", rest @ ..] => rest
                .iter()
                .all(|number| number.iter().all(u8::is_ascii_digit)),
            _ => false,
        };
        let within_limit = params.iter().map(|param| param.len()).sum::<usize>() < MAX_OSC_BYTES;
        let string = if harmless && within_limit {
            let string = String::from_utf8_lossy(&params.join(&b';')).into_owned();
            Some(string.replace(char::is_control, ""))
        } else {
            self.notifications.rewrite(params)
        };
        if let Some(string) = string {
            let terminator = if bell_terminated { "\x07" } else { "\x1b\\" };
            self.safe_output.extend(["\x1b]", &string, terminator]);
        }
    }
}

#[cfg(test)]
#[path = "filter_test.rs"]
mod tests;
