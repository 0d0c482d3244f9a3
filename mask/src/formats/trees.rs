//! Lists the strings in JSON and TOML documents, each under the path of its key.

use jsonc_parser::{CollectOptions, ParseOptions, ast, parse_to_ast};
use toml::de::{DeTable, DeValue};

use super::{Entries, Entry, Unparsable, join_key, start_of};
use crate::{Span, pattern, slice};

/// Where a value is in its document.
#[derive(Clone, Default)]
struct Place {
    key: String,
    name: String,
}

impl Place {
    fn child(&self, name: &str) -> Self {
        // In a table of passwords, the keys are the users' names.
        let is_secret_table = ["secrets", "passwords"].contains(&&*self.name.to_ascii_lowercase());
        Self {
            key: join_key(&self.key, name),
            name: join_key("", if is_secret_table { &self.name } else { name }),
        }
    }

    fn entry(&self, value: Span, has_escapes: bool) -> Entry {
        Entry {
            key: self.key.clone(),
            name: self.name.clone(),
            value,
            has_escapes,
            is_active: true,
        }
    }
}

/// Returns the text after any byte order mark, and its offset.
fn decode(text: &[u8]) -> Result<(&str, usize), Unparsable> {
    let start = start_of(text);
    let source = str::from_utf8(slice(text, &(start..text.len())));
    Ok((source.map_err(|_| Unparsable::NotText)?, start))
}

/// Adds the strings of a JSON document, which may have comments.
pub(super) fn parse_json(text: &[u8], entries: &mut Entries) -> Result<(), Unparsable> {
    let (source, start) = decode(text)?;
    let parsed = parse_to_ast(source, &CollectOptions::default(), &ParseOptions::default())
        .map_err(|error| Unparsable::at(text, start + error.range().start))?;
    let mut pending = Vec::from_iter(parsed.value.iter().map(|value| (Place::default(), value)));
    while let Some((place, value)) = pending.pop() {
        match value {
            ast::Value::StringLit(string) => {
                let inner = start + string.range.start + 1..start + string.range.end - 1;
                entries.push(place.entry(inner, true))?;
            }
            ast::Value::Object(object) => {
                let properties = object.properties.iter();
                pending.extend(properties.map(|it| (place.child(it.name.as_str()), &it.value)));
            }
            ast::Value::Array(array) => {
                // In a command's arguments, a flag names the value after it.
                let mut flag = None;
                for item in &array.elements {
                    let word = item.as_string_lit().map(|string| &*string.value);
                    let next_flag = word.filter(|word| word.starts_with("--"));
                    let name = flag.filter(|_| next_flag.is_none());
                    pending.push((name.map_or(place.clone(), |it| place.child(it)), item));
                    flag = next_flag.filter(|word| !word.contains(['=', ' ']));
                }
            }
            _ => {}
        }
        if pending.len() > super::MAX_ENTRIES {
            return Err(Unparsable::TooLarge);
        }
    }
    add_comment_lines(text, entries)
}

/// Adds the strings of a TOML document.
pub(super) fn parse_toml(text: &[u8], entries: &mut Entries) -> Result<(), Unparsable> {
    let (source, start) = decode(text)?;
    let table = DeTable::parse(source)
        .map_err(|error| Unparsable::at(text, start + error.span().unwrap_or_default().start))?;
    let top = table.get_ref().iter();
    let mut pending =
        Vec::from_iter(top.map(|(name, value)| (Place::default().child(name.get_ref()), value)));
    while let Some((place, value)) = pending.pop() {
        match value.get_ref() {
            DeValue::String(_) => {
                let whole = start + value.span().start..start + value.span().end;
                let written = slice(text, &whole);
                let is_multiline = written.starts_with(b"\"\"\"") || written.starts_with(b"'''");
                let quotes = if is_multiline { 3 } else { 1 };
                let inner = whole.start + quotes..whole.end - quotes;
                entries.push(place.entry(inner, written.starts_with(b"\"")))?;
            }
            DeValue::Table(table) => {
                pending.extend(
                    table
                        .iter()
                        .map(|(name, it)| (place.child(name.get_ref()), it)),
                );
            }
            DeValue::Array(items) => pending.extend(items.iter().map(|it| (place.clone(), it))),
            _ => {}
        }
        if pending.len() > super::MAX_ENTRIES {
            return Err(Unparsable::TooLarge);
        }
    }
    add_comment_lines(text, entries)
}

/// Adds the lines that are comments.
fn add_comment_lines(text: &[u8], entries: &mut Entries) -> Result<(), Unparsable> {
    for comment in pattern!(r"(?m)^[ \t]*(?:#|//)[^\r\n]*").find_iter(text) {
        entries.push_comment(text, comment.range())?;
    }
    Ok(())
}
