//! Parses files of `name = value` or `name: value` lines: INI in its dialects, git's config, and
//! the plain YAML of credential files. A line that is neither is text without a key.

use super::{Entries, Entry, Unparsable, join_key, lines, split_comment};
use crate::{Span, pattern, slice, trim};

/// The last setting, which deeper lines may continue.
struct Previous {
    name: Span,
    indent: usize,
    /// Whether it starts one of YAML's blocks, in which every line belongs to the value.
    is_block: bool,
}

/// Adds the entries of `text`.
pub(super) fn parse(text: &[u8], entries: &mut Entries) -> Result<(), Unparsable> {
    let mut section = String::new();
    let mut previous: Option<Previous> = None;
    for whole_line in lines(text) {
        let mut line = trim(text, whole_line.clone());
        let indent = line.start - whole_line.start;
        let parent = previous.as_ref().filter(|it| indent > it.indent);
        let is_in_block = parent.is_some_and(|it| it.is_block);

        if !is_in_block && let Some(header) = pattern!(r"^\[[^\]]*\]+").find(slice(text, &line)) {
            let name = String::from_utf8_lossy(header.as_bytes());
            section = join_key("", name.trim_matches(['[', ']']));
            // Git allows a setting on the line of its header.
            line = trim(text, line.start + header.end()..line.end);
        }
        let bytes = slice(text, &line);
        if bytes.is_empty() {
            continue;
        }
        if !is_in_block && (bytes.starts_with(b"#") || bytes.starts_with(b";")) {
            entries.push_comment(text, line)?;
            continue;
        }

        match (split_setting(text, &line).filter(|_| !is_in_block), parent) {
            (Some((name, after)), _) => {
                let (value, comment) = split_value(text, after);
                let is_block = pattern!(r"^[|>][+-]?\d?$").is_match(slice(text, &value));
                entries.push(Entry::new(&section, slice(text, &name), value))?;
                entries.push(Entry::without_key(trim(text, comment)))?;
                previous = Some(Previous {
                    name,
                    indent,
                    is_block,
                });
            }
            (None, Some(parent)) => {
                let item = pattern!(r"^-\s+").find(bytes).map_or(0, |dash| dash.end());
                let (value, _) = split_value(text, line.start + item..line.end);
                entries.push(Entry::new(&section, slice(text, &parent.name), value))?;
            }
            (None, None) => entries.push(Entry::without_key(line))?,
        }
    }
    Ok(())
}

/// Splits a line into its name and the text after the separator. npm's names contain colons, as in
/// `//host/:_authToken=value`.
fn split_setting(text: &[u8], line: &Span) -> Option<(Span, Span)> {
    let setting =
        pattern!(r#"^(?:-\s+)?["']?(?:([^\s="']+?)["']?(?:\s*=|\s*:(?:\s|$))|([\w.-]+):)"#);
    let bytes = slice(text, line);
    // A line of Base64 can end in `=`, and a URL has a colon.
    if pattern!(r"^(?:[\w+/]{32,}=+$|[\w+.-]+://)").is_match(bytes) {
        return None;
    }
    // `password:a=b` is the value `a=b`.
    let plain = pattern!(r"^([\w.-]+):").captures(bytes);
    let is_npm = |name: &[u8]| bytes.get(name.len() + 1) == Some(&b'_');
    let plain = plain.filter(|it| it.get(1).is_some_and(|name| !is_npm(name.as_bytes())));
    let found = plain.or_else(|| setting.captures(bytes))?;
    let name = found.get(1).or(found.get(2))?;
    Some((
        line.start + name.start()..line.start + name.end(),
        line.start + found.get_match().end()..line.end,
    ))
}

/// Splits the text after a separator into the value, without its quotes, and any comment.
fn split_value(text: &[u8], after: Span) -> (Span, Span) {
    let after = trim(text, after);
    let quoted = pattern!(r#"^(?:"((?:[^"\\]|\\.)*)"|'((?:[^']|'')*)'),?\s*(?:$|[#;])"#);
    let found = quoted.captures(slice(text, &after));
    match found.and_then(|found| found.get(1).or(found.get(2))) {
        Some(value) => {
            let end = after.start + value.end();
            (after.start + value.start()..end, end + 1..after.end)
        }
        None => split_comment(text, after),
    }
}
