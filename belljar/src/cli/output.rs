//! How commands print. A closed pipe is an error here, where `println!` would panic.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::LazyLock;
use std::sync::mpsc::{Sender, SyncSender, channel, sync_channel};
use std::time::Duration;

use anyhow::Result;
use comfy_table::{Table, presets};
use serde::Serialize;

use crate::terminal;

/// Says something to the user, on standard error.
pub fn say(text: &str) {
    let line = format!("belljar: {text}\n");
    // A raw terminal does not return the carriage by itself.
    let line = if terminal::errors_are_raw() {
        line.replace('\n', "\r\n")
    } else {
        line
    };
    // There is nowhere left to report a failure.
    let _ = io::stderr().write_all(line.as_bytes());
}

/// As [`say`], but a guest that has filled a stalled pipe cannot hold the caller up.
///
/// The line is still written once there is room, unless too many others wait before it.
pub fn say_briefly(text: &str) {
    const PATIENCE: Duration = Duration::from_millis(500);
    static WRITER: LazyLock<SyncSender<(String, Sender<()>)>> = LazyLock::new(|| {
        let (sender, lines) = sync_channel::<(String, Sender<()>)>(64);
        std::thread::spawn(move || {
            lines
                .into_iter()
                .for_each(|(text, _written_when_dropped)| say(&text))
        });
        sender
    });
    let (written, done) = channel();
    if WRITER.try_send((text.into(), written)).is_ok() {
        let _ = done.recv_timeout(PATIENCE);
    }
}

/// Prints a line of a command's result.
pub fn line(text: impl Display) -> Result<()> {
    Ok(writeln!(io::stdout(), "{text}")?)
}

/// Prints a command's result as JSON.
pub fn json(value: &impl Serialize) -> Result<()> {
    let mut stdout = Ascii(io::BufWriter::new(io::stdout()));
    serde_json::to_writer_pretty(&mut stdout, value).map_err(io::Error::from)?;
    Ok(writeln!(stdout).and_then(|()| stdout.flush())?)
}

/// Prints JSON on one line.
pub fn json_line(value: &impl Serialize) -> Result<()> {
    Ok(writeln!(
        Ascii(io::stdout().lock()),
        "{}",
        serde_json::to_string(value)?
    )?)
}

/// Escapes what JSON may leave raw, since a terminal acts on some of that. Each write is whole text.
struct Ascii<W>(W);

impl<W: Write> Write for Ascii<W> {
    fn write(&mut self, text: &[u8]) -> io::Result<usize> {
        let mut ascii = Vec::with_capacity(text.len());
        for unit in String::from_utf8_lossy(text).encode_utf16() {
            match u8::try_from(unit) {
                Ok(byte @ ..=b'~') => ascii.push(byte),
                _ => write!(ascii, "\\u{unit:04x}")?,
            }
        }
        self.0.write_all(&ascii).map(|()| text.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// Prints aligned columns. Every cell is escaped.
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

#[test]
fn json_holds_no_character_that_a_terminal_acts_on_and_reads_back_the_same() {
    let (text, mut printed) = (
        "\u{9d}52;c;x\u{9c}\u{7f}\u{202e}\x1b é 🫙",
        Ascii(Vec::new()),
    );
    serde_json::to_writer_pretty(&mut printed, text).unwrap();
    assert!(printed.0.iter().all(|byte| (b' '..=b'~').contains(byte)));
    assert_eq!(serde_json::from_slice::<String>(&printed.0).unwrap(), text);
}
