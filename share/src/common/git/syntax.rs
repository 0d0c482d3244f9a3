//! The parser for git config files (git-config(1), "Syntax"). Tests compare it with git itself.

use std::ops::Range;

use super::config::{Section, Value};

/// The length limit of a section header. Every key stores a copy of its section's name, so without
/// this limit memory use would be quadratic.
const MAX_HEADER_BYTES: usize = 1024;
const MAX_ITEMS: usize = 50_000;

/// One element of a config file. Its range includes the blanks before it, and a newline directly
/// after it.
pub(super) enum Item {
    Header(Section, Range<usize>),
    Setting(String, Value, Range<usize>),
    Comment(Vec<u8>),
}

/// Splits a config file into items. Returns `None` if the syntax is invalid or a limit is exceeded.
pub(super) fn parse(text: &[u8]) -> Option<Vec<Item>> {
    if text.contains(&0) {
        return None;
    }

    let mut parser = Parser {
        text,
        offset: 0,
        items: Vec::new(),
    };
    let byte_order_mark = "\u{feff}".as_bytes();
    if text.starts_with(byte_order_mark) {
        parser.offset = byte_order_mark.len();
    }
    while parser.offset < text.len() {
        let start = parser.offset;
        match parser.next_non_blank() {
            b'\n' => {}
            b'#' | b';' => parser.parse_comment(),
            b'[' => {
                let section = parser.parse_header()?;
                if parser.offset - start > MAX_HEADER_BYTES {
                    return None;
                }
                if text.get(parser.offset) == Some(&b'\n') {
                    parser.offset += 1;
                }
                parser
                    .items
                    .push(Item::Header(section, start..parser.offset));
            }
            first if first.is_ascii_alphabetic() => {
                let (name, value) = parser.parse_setting(first)?;
                let span = start..parser.offset;
                parser.items.push(Item::Setting(name, value, span));
            }
            _ => return None,
        }
        if parser.items.len() > MAX_ITEMS {
            return None;
        }
    }
    Some(parser.items)
}

fn is_blank(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t' | b'\r')
}

fn is_name_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'-'
}

struct Parser<'a> {
    text: &'a [u8],
    offset: usize,
    items: Vec<Item>,
}

impl Parser<'_> {
    /// Consumes and returns the next byte. Both CR LF and the end of the text read as LF.
    fn next(&mut self) -> u8 {
        let (byte, length) = match self.text.get(self.offset..) {
            Some([b'\r', b'\n', ..]) => (b'\n', 2),
            Some([byte, ..]) => (*byte, 1),
            _ => (b'\n', 0),
        };
        self.offset += length;
        byte
    }

    /// Skips blanks, then consumes and returns the next byte.
    fn next_non_blank(&mut self) -> u8 {
        loop {
            let byte = self.next();
            if !is_blank(byte) {
                return byte;
            }
        }
    }

    /// Consumes the rest of the line, including its newline, and records the text as a comment.
    fn parse_comment(&mut self) {
        let line = std::iter::repeat_with(|| self.next()).take_while(|&byte| byte != b'\n');
        let comment = line.collect();
        self.items.push(Item::Comment(comment));
    }

    /// Parses a section header, after its `[`.
    fn parse_header(&mut self) -> Option<Section> {
        let mut full_name = Vec::new();
        loop {
            match self.next() {
                b']' if !full_name.is_empty() => break,
                byte if is_name_byte(byte) || byte == b'.' => {
                    full_name.push(byte.to_ascii_lowercase())
                }
                byte if is_blank(byte) && self.next_non_blank() == b'"' => {
                    full_name.push(b'.');
                    self.parse_subsection(&mut full_name)?;
                    break;
                }
                _ => return None,
            }
        }
        // Git treats `[a.b]` and `[a "b"]` alike, so split the name at its first dot.
        let mut parts = full_name.splitn(2, |&byte| byte == b'.');
        Some(Section {
            name: String::from_utf8(parts.next()?.to_vec()).ok()?,
            sub: parts.next().map(<[u8]>::to_vec),
        })
    }

    /// Parses a quoted subsection and the closing `]`, after the opening quote. Appends the
    /// subsection to `out`.
    fn parse_subsection(&mut self, out: &mut Vec<u8>) -> Option<()> {
        loop {
            let byte = match self.next() {
                b'"' => return (self.next() == b']').then_some(()),
                b'\\' => self.next(),
                byte => byte,
            };
            if byte == b'\n' {
                return None;
            }
            out.push(byte);
        }
    }

    /// Parses `name` or `name = value`. `byte` is the first byte of the name, which is already
    /// consumed.
    fn parse_setting(&mut self, mut byte: u8) -> Option<(String, Value)> {
        let mut name = String::new();
        while is_name_byte(byte) {
            name.push(byte.to_ascii_lowercase().into());
            byte = self.next();
        }
        while matches!(byte, b' ' | b'\t') {
            byte = self.next();
        }
        match byte {
            b'\n' => Some((name, None)),
            b'=' => Some((name, Some(self.parse_value()?))),
            _ => None,
        }
    }

    /// Parses a value up to the end of the line, after its `=`. Removes quotes, escapes and the
    /// blanks around the value, joins continued lines, and records a trailing comment as an item.
    fn parse_value(&mut self) -> Option<Vec<u8>> {
        let mut value = Vec::new();
        // The length of the value without its trailing blanks.
        let mut trimmed_len = 0;
        let mut quoted = false;
        loop {
            match self.next() {
                b'\n' if quoted => return None,
                b'\n' => break,
                b'#' | b';' if !quoted => {
                    self.parse_comment();
                    break;
                }
                byte if is_blank(byte) && !quoted => {
                    if !value.is_empty() {
                        value.push(byte);
                    }
                    continue;
                }
                b'"' => quoted = !quoted,
                b'\\' => match self.next() {
                    b'\n' => {}
                    b't' => value.push(b'\t'),
                    // 8 is the backspace character.
                    b'b' => value.push(8),
                    b'n' => value.push(b'\n'),
                    byte @ (b'\\' | b'"') => value.push(byte),
                    _ => return None,
                },
                byte => value.push(byte),
            }
            trimmed_len = value.len();
        }
        value.truncate(trimmed_len);
        Some(value)
    }
}
