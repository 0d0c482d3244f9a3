//! The grammar of git's config files (git-config(1), "Syntax"). Tests hold it against git itself.

use std::ops::Range;

use super::config::{Section, Value};

/// Every key carries its section's name, so without a limit memory would be quadratic.
const MAX_HEADER_BYTES: usize = 1024;
const MAX_ITEMS: usize = 50_000;

/// A range takes in the blanks before an item, and the line break that follows it directly.
pub(super) enum Item {
    Header(Section, Range<usize>),
    Setting(String, Value, Range<usize>),
    Comment(Vec<u8>),
}

pub(super) fn parse(text: &[u8]) -> Option<Vec<Item>> {
    if text.contains(&0) {
        return None;
    }
    let mark = "\u{feff}".as_bytes();
    let mut parser = Parser {
        text,
        at: if text.starts_with(mark) {
            mark.len()
        } else {
            0
        },
        items: Vec::new(),
    };
    while parser.at < text.len() {
        let start = parser.at;
        match parser.after_blanks() {
            b'\n' => {}
            b'#' | b';' => parser.comment(),
            b'[' => {
                let section = parser.header()?;
                if parser.at - start > MAX_HEADER_BYTES {
                    return None;
                }
                parser.at += usize::from(text.get(parser.at) == Some(&b'\n'));
                parser.items.push(Item::Header(section, start..parser.at));
            }
            first if first.is_ascii_alphabetic() => {
                let (name, value) = parser.setting(first)?;
                let span = start..parser.at;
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

fn is_name(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'-'
}

struct Parser<'a> {
    text: &'a [u8],
    at: usize,
    items: Vec<Item>,
}

impl Parser<'_> {
    /// The next byte. Both CR LF and the end of the text read as LF.
    fn next(&mut self) -> u8 {
        let (byte, length) = match self.text.get(self.at..) {
            Some([b'\r', b'\n', ..]) => (b'\n', 2),
            Some([byte, ..]) => (*byte, 1),
            _ => (b'\n', 0),
        };
        self.at += length;
        byte
    }

    fn after_blanks(&mut self) -> u8 {
        loop {
            let byte = self.next();
            if !is_blank(byte) {
                return byte;
            }
        }
    }

    fn comment(&mut self) {
        let line = std::iter::repeat_with(|| self.next()).take_while(|&byte| byte != b'\n');
        let comment = line.collect();
        self.items.push(Item::Comment(comment));
    }

    fn header(&mut self) -> Option<Section> {
        let mut full = Vec::new();
        loop {
            match self.next() {
                b']' if !full.is_empty() => break,
                byte if is_name(byte) || byte == b'.' => full.push(byte.to_ascii_lowercase()),
                byte if is_blank(byte) && self.after_blanks() == b'"' => {
                    full.push(b'.');
                    self.subsection(&mut full)?;
                    break;
                }
                _ => return None,
            }
        }
        // To git a key is one dotted string, however the header spelt it.
        let mut parts = full.splitn(2, |&byte| byte == b'.');
        Some(Section {
            name: String::from_utf8(parts.next()?.to_vec()).ok()?,
            sub: parts.next().map(<[u8]>::to_vec),
        })
    }

    fn subsection(&mut self, out: &mut Vec<u8>) -> Option<()> {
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

    fn setting(&mut self, mut byte: u8) -> Option<(String, Value)> {
        let mut name = String::new();
        while is_name(byte) {
            name.push(byte.to_ascii_lowercase().into());
            byte = self.next();
        }
        while matches!(byte, b' ' | b'\t') {
            byte = self.next();
        }
        match byte {
            b'\n' => Some((name, None)),
            b'=' => Some((name, Some(self.value()?))),
            _ => None,
        }
    }

    fn value(&mut self) -> Option<Vec<u8>> {
        // `kept` is the length without the blanks at the end.
        let (mut value, mut kept, mut quoted) = (Vec::new(), 0, false);
        loop {
            match self.next() {
                b'\n' if quoted => return None,
                b'\n' => break,
                b'#' | b';' if !quoted => {
                    self.comment();
                    break;
                }
                byte if is_blank(byte) && !quoted => {
                    value.extend((!value.is_empty()).then_some(byte));
                    continue;
                }
                b'"' => quoted = !quoted,
                b'\\' => match self.next() {
                    b'\n' => {}
                    b't' => value.push(b'\t'),
                    b'b' => value.push(8),
                    b'n' => value.push(b'\n'),
                    byte @ (b'\\' | b'"') => value.push(byte),
                    _ => return None,
                },
                byte => value.push(byte),
            }
            kept = value.len();
        }
        value.truncate(kept);
        Some(value)
    }
}
