//! Prints results on standard output, and messages on standard error.
//!
//! If standard output is a closed pipe, these functions return an error, where `println!` would
//! panic. A failure to write to standard error is ignored.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::LazyLock;
use std::sync::mpsc::{Sender, SyncSender, channel, sync_channel};
use std::time::Duration;

use anyhow::{Context, Result};
use comfy_table::{Table, presets};
use serde::Serialize;

use crate::command_error::CommandError;
use crate::terminal;

/// The error code for a failed write to standard output.
pub const STDOUT_WRITE_FAILED: &str = "stdout_write_failed";

/// Prints a message for the user on standard error, with the prefix `belljar: `.
pub fn message(text: &str) {
    let mut line = format!("belljar: {text}\n");
    // A terminal in raw mode does not add the carriage return.
    if terminal::stderr_is_raw() {
        line = line.replace('\n', "\r\n");
    }
    // There is nowhere left to report a failure.
    _ = io::stderr().write_all(line.as_bytes());
}

/// Like [`message`], but stops waiting after a short time, so that a guest that has filled a
/// stalled pipe cannot block the caller.
///
/// The message is still written once the pipe has room, unless too many others are queued.
pub fn message_with_timeout(text: &str) {
    const TIMEOUT: Duration = Duration::from_millis(500);
    const MAX_QUEUED: usize = 64;
    /// A message, and a sender that is dropped once the message is written.
    type Queued = (String, Sender<()>);
    static QUEUE: LazyLock<SyncSender<Queued>> = LazyLock::new(|| {
        let (sender, receiver) = sync_channel::<Queued>(MAX_QUEUED);
        std::thread::spawn(move || {
            for (text, done) in receiver {
                message(&text);
                drop(done);
            }
        });
        sender
    });

    // A full queue or a timeout is not logged, because the log may go to the same stalled pipe.
    let (done, written) = channel();
    if QUEUE.try_send((text.into(), done)).is_ok() {
        _ = written.recv_timeout(TIMEOUT);
    }
}

/// Prints a line of a command's result.
pub fn line(text: impl Display) -> Result<()> {
    writeln!(io::stdout(), "{text}").with_context(write_failed)
}

/// Prints a command's result as indented JSON. If `value` cannot be serialized, fails without
/// printing anything.
pub fn json(value: &impl Serialize) -> Result<()> {
    print_serialized(serde_json::to_string_pretty(value))
}

/// Like [`json`], but prints one line.
pub fn json_line(value: &impl Serialize) -> Result<()> {
    print_serialized(serde_json::to_string(value))
}

/// Like [`json`], but prints while serializing, for a value that may not fit in memory.
///
/// Serializing `value` must not fail, because that would leave half a document.
pub fn stream_json(value: &impl Serialize) -> Result<()> {
    let mut stdout = AsciiJsonWriter(io::BufWriter::new(io::stdout()));
    let mut write = || {
        serde_json::to_writer_pretty(&mut stdout, value)?;
        writeln!(stdout)?;
        stdout.flush()
    };
    write().with_context(write_failed)
}

/// Prints a serializer's result in ASCII with a newline, or returns the serializer's error.
fn print_serialized(json: serde_json::Result<String>) -> Result<()> {
    let json = json.with_context(|| {
        CommandError::new("json_encoding_failed", "cannot encode the result as JSON")
    })?;
    writeln!(AsciiJsonWriter(io::stdout().lock()), "{json}").with_context(write_failed)
}

fn write_failed() -> CommandError {
    CommandError::new(STDOUT_WRITE_FAILED, "cannot write to standard output")
}

/// Replaces each character above `~` with its `\uXXXX` escape. JSON allows these characters raw,
/// but a terminal acts on some of them. Each write must hold whole UTF-8 characters.
struct AsciiJsonWriter<W>(W);

impl<W: Write> Write for AsciiJsonWriter<W> {
    fn write(&mut self, text: &[u8]) -> io::Result<usize> {
        let mut ascii = Vec::with_capacity(text.len());
        for unit in String::from_utf8_lossy(text).encode_utf16() {
            match u8::try_from(unit) {
                Ok(byte @ ..=b'~') => ascii.push(byte),
                _ => write!(ascii, "\\u{unit:04x}")?,
            }
        }
        self.0.write_all(&ascii)?;
        Ok(text.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// Prints aligned columns. Control characters in the rows are escaped.
pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Result<()> {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_header(header);
    table.add_rows(rows.into_iter().map(|row| row.map(belljar::printable)));
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    line(table.trim_fmt())
}

/// Returns a count with its noun, such as "1 file" or "2 files".
pub fn pluralize(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Formats `lines` indented under `heading`. A long list is cut short, with a count of the rest.
pub fn format_list(heading: &str, mut lines: Vec<String>) -> String {
    const MAX_LISTED: usize = 20;

    if lines.len() > MAX_LISTED {
        let more = lines.split_off(MAX_LISTED - 1).len();
        lines.push(format!("and {more} more"));
    }
    format!("{heading}\n  {}", lines.join("\n  "))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// JSON holds no character that a terminal acts on, and still parses to the same value.
    #[test]
    fn json_is_printable_ascii() {
        let text = "\u{9d}52;c;x\u{9c}\u{7f}\u{202e}\x1b é 🫙";
        let mut printed = AsciiJsonWriter(Vec::new());
        serde_json::to_writer_pretty(&mut printed, text).unwrap();
        assert!(printed.0.iter().all(|byte| (b' '..=b'~').contains(byte)));
        assert_eq!(serde_json::from_slice::<String>(&printed.0).unwrap(), text);
    }
}
