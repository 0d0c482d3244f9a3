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
    let mut stdout = io::BufWriter::new(io::stdout());
    serde_json::to_writer_pretty(&mut stdout, value).map_err(io::Error::from)?;
    Ok(writeln!(stdout).and_then(|()| stdout.flush())?)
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
