//! How commands print. A closed pipe is an error here, where `println!` would panic.

use std::fmt::Display;
use std::io::{self, Write};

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

/// Prints a line of a command's result.
pub fn line(text: impl Display) -> Result<()> {
    Ok(writeln!(io::stdout(), "{text}")?)
}

/// Prints a command's result as JSON.
pub fn json(value: &impl Serialize) -> Result<()> {
    line(serde_json::to_string_pretty(value)?)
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
