//! Splits a file's text into entries, according to its format.

mod dotenv;
mod keys;
mod logins;
mod settings;
mod trees;

use belljar_policy::paths::Format;

use crate::{Span, pattern, slice, trim};

const MAX_ENTRIES: usize = 100_000;
/// A longer key is cut. Keys repeat their parents' names, so memory use would be quadratic.
const MAX_KEY_BYTES: usize = 256;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Why a text cannot be masked. The message never quotes the text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what its variant means")]
pub enum Unparsable {
    #[error("it is not text in UTF-8")]
    NotText,
    #[error("it is too large")]
    TooLarge,
    #[error("line {0} is malformed")]
    Line(usize),
}

impl Unparsable {
    /// Returns the error for the line of `text` that has the byte at `offset`.
    fn at(text: &[u8], offset: usize) -> Self {
        let before = text.iter().take(offset);
        Self::Line(before.filter(|&&byte| byte == b'\n').count() + 1)
    }
}

/// Returns the size of the largest text of this format that is masked.
fn max_bytes(format: Format) -> u64 {
    match format {
        Format::GitLog | Format::Key | Format::Pem | Format::Opaque => 64 << 20,
        _ => 8 << 20,
    }
}

/// A value, or a piece of text that has no key, such as a comment.
#[derive(Debug)]
pub(crate) struct Entry {
    /// The full name, with any section or parents. It is empty for text without a key.
    pub key: String,
    /// The part of the key that says whether the value is a secret.
    pub name: String,
    /// The value as it is written, without its quotes.
    pub value: Span,
    /// Whether a backslash starts an escape in the value.
    pub has_escapes: bool,
    /// False for an entry that is commented out, and for text without a key.
    pub is_active: bool,
}

impl Entry {
    fn new(parent: &str, name: &[u8], value: Span) -> Self {
        let name = String::from_utf8_lossy(name.get(..MAX_KEY_BYTES).unwrap_or(name));
        Self {
            key: join_key(parent, &name),
            name: name.into(),
            value,
            has_escapes: false,
            is_active: true,
        }
    }

    fn without_key(value: Span) -> Self {
        Self {
            is_active: false,
            ..Self::new("", b"", value)
        }
    }
}

/// Returns the end of `parent.name`, up to [`MAX_KEY_BYTES`]. Keys appear in messages, so a name
/// that is a URL loses its credentials.
fn join_key(parent: &str, name: &str) -> String {
    let name = match name.split_once("://").zip(name.rsplit_once('@')) {
        Some((_, (_, host))) => host,
        None => name,
    };
    let mut key = if parent.is_empty() {
        name.to_owned()
    } else {
        format!("{parent}.{name}")
    };
    key.split_off(key.ceil_char_boundary(key.len().saturating_sub(MAX_KEY_BYTES)))
}

/// A bounded list of entries.
#[derive(Default)]
struct Entries(Vec<Entry>);

impl Entries {
    /// Adds `entry`, unless it has neither a key nor any text.
    fn push(&mut self, entry: Entry) -> Result<(), Unparsable> {
        if self.0.len() == MAX_ENTRIES {
            return Err(Unparsable::TooLarge);
        }
        if !entry.key.is_empty() || !entry.value.is_empty() {
            self.0.push(entry);
        }
        Ok(())
    }

    /// Adds the comment that starts at the marker in `span`. People keep old and spare keys in
    /// comments, so `# NAME=value` is an entry too.
    fn push_comment(&mut self, text: &[u8], span: Span) -> Result<(), Unparsable> {
        let assignment = pattern!(
            r#"^[#;/\s]*(?:export\s+)?([\w./:@-]+)\s*=\s*(?:"(.*)"|'(.*)'|(.*?))(\s+#.*)?\s*$"#
        );
        let Some(found) = assignment.captures(slice(text, &span)) else {
            return self.push(Entry::without_key(trim(text, span)));
        };
        let group = |index| {
            let group = found.get(index)?;
            Some(span.start + group.start()..span.start + group.end())
        };
        let name = slice(text, &group(1).unwrap_or_default());
        self.push(Entry {
            is_active: false,
            ..Entry::new("", name, (2..=4).find_map(group).unwrap_or_default())
        })?;
        self.push(Entry::without_key(group(5).unwrap_or_default()))
    }
}

/// Returns the entries of `text`, in order. Formats that have no keys give none.
pub(crate) fn parse(format: Format, text: &[u8]) -> Result<Vec<Entry>, Unparsable> {
    if text.len() as u64 > max_bytes(format) {
        return Err(Unparsable::TooLarge);
    }
    let mut entries = Entries::default();
    match format {
        _ if text.trim_ascii().is_empty() => {}
        Format::GitLog => {}
        // Keynote's documents end in `.key` too, and are zip archives.
        Format::Key if text.starts_with(b"PK\x03\x04") => {}
        _ if text.contains(&0) => return Err(Unparsable::NotText),
        Format::Opaque => return Err(Unparsable::NotText),
        Format::Pem => {}
        Format::Key => keys::parse(text, &mut entries)?,
        Format::Dotenv => dotenv::parse(text, &mut entries)?,
        Format::Script => dotenv::parse_script(text, &mut entries)?,
        Format::Settings | Format::GitConfig => settings::parse(text, &mut entries)?,
        Format::Json => trees::parse_json(text, &mut entries)?,
        Format::Toml => trees::parse_toml(text, &mut entries)?,
        Format::Netrc => logins::parse_netrc(text, &mut entries)?,
        Format::Pgpass => logins::parse_pgpass(text, &mut entries)?,
    }
    entries.0.sort_by_key(|entry| entry.value.start);
    Ok(entries.0)
}

/// Returns the offset of the text after any byte order mark.
fn start_of(text: &[u8]) -> usize {
    if text.starts_with(BYTE_ORDER_MARK) {
        BYTE_ORDER_MARK.len()
    } else {
        0
    }
}

/// Returns the span from `start` to the end of its line. A CR ends a line too.
fn rest_of_line(text: &[u8], start: usize) -> Span {
    let rest = text.get(start..).unwrap_or_default();
    let length = rest.iter().position(|byte| b"\r\n".contains(byte));
    start..start + length.unwrap_or(rest.len())
}

/// Returns the span of each line, without its line ending.
fn lines(text: &[u8]) -> impl Iterator<Item = Span> {
    let first = rest_of_line(text, start_of(text));
    std::iter::successors(Some(first), |line| {
        (line.end < text.len()).then(|| rest_of_line(text, line.end + 1))
    })
}

/// Splits an unquoted value before its comment, which starts at a `#` after a blank.
fn split_comment(text: &[u8], span: Span) -> (Span, Span) {
    let comment = pattern!(r"[ \t]#").find(slice(text, &span));
    let end = comment.map_or(span.end, |found| span.start + found.start());
    (trim(text, span.start..end), end..span.end)
}
