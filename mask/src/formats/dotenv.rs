//! Parses `.env` files, and scripts with assignments in them.
//!
//! The dotenv libraries disagree on details, and none gives positions. This parser accepts what
//! Python's, Node's or a shell would, and where they disagree it takes the longest value.

use super::{Entries, Entry, Unparsable, rest_of_line, split_comment, start_of};
use crate::{Span, pattern, scan, slice, trim};

/// Adds the entries of a `.env` file. Fails at a line that is no statement, since nothing says
/// which part of it is secret.
pub(super) fn parse(text: &[u8], entries: &mut Entries) -> Result<(), Unparsable> {
    // `--mask` also takes a file that is one bare key.
    if pattern!(r"\A\s*[^\s=#]*[a-z][^\s=]*={0,2}\s*\z").is_match(text) && !is_empty_setting(text) {
        return entries.push(Entry::new(
            "",
            b"token",
            trim(text, start_of(text)..text.len()),
        ));
    }
    let harmless = pattern!(
        r"^(?:(?:export\s+)?[A-Z_][A-Z0-9_]*|\[[\w .-]*\]|set\s+[+-][a-z ]+|(?:export|source|unset|\.)\s+[^=]+)\s*(?:#.*)?$"
    );
    for_each_statement(text, false, entries, |line| {
        if harmless.is_match(slice(text, line)) {
            Ok(())
        } else {
            Err(Unparsable::at(text, line.start))
        }
    })
}

/// Returns whether `text` is `name=`, and not a key that ends in Base64's padding.
fn is_empty_setting(text: &[u8]) -> bool {
    pattern!(r"\A\s*[A-Za-z_.-]{1,32}=\s*\z").is_match(text)
}

/// Adds the entries of a script. A line that is no assignment is text without a key.
pub(super) fn parse_script(text: &[u8], entries: &mut Entries) -> Result<(), Unparsable> {
    for_each_statement(text, true, entries, |_| Ok(()))
}

/// Adds each assignment and comment. Any other line is given to `check_other`, and then added as
/// text without a key.
fn for_each_statement(
    text: &[u8],
    is_script: bool,
    entries: &mut Entries,
    check_other: impl Fn(&Span) -> Result<(), Unparsable>,
) -> Result<(), Unparsable> {
    let assignment = pattern!(
        r#"^(?:(?:export|local|readonly|declare|typeset|const|let|var|set)[ \t]+(?:-\w+[ \t]+)?)?['"]?([\w.:/@\x80-\xff-]+?)['"]?(?:[ \t]*=|:[ \t])"#
    );
    let mut private_keys = scan::private_keys(text).peekable();
    let mut offset = start_of(text);
    while offset < text.len() {
        let whole_line = rest_of_line(text, offset);
        offset = whole_line.end + 1;
        let line = trim(text, whole_line);
        let bytes = slice(text, &line);

        // People paste a key without quotes. The scan for private keys masks its lines.
        while private_keys.next_if(|key| key.end < line.start).is_some() {}
        let is_in_key = private_keys
            .peek()
            .is_some_and(|key| key.start <= line.start);
        if bytes.is_empty() || is_in_key {
            continue;
        }
        if bytes.starts_with(b"#") || bytes.starts_with(b";") || bytes.starts_with(b"//") {
            entries.push_comment(text, line)?;
        } else if let Some(found) = assignment.captures(bytes) {
            let name = found.get(1).map_or(&[][..], |name| name.as_bytes());
            let after = line.start + found.get_match().end()..line.end;
            let (value, rest) = parse_value(text, after, is_script)?;
            let quote = value.start.checked_sub(1).and_then(|at| text.get(at));
            entries.push(Entry {
                has_escapes: quote == Some(&b'"'),
                ..Entry::new("", name, value)
            })?;
            offset = offset.max(rest.end + 1);
            entries.push(Entry::without_key(trim(text, rest)))?;
        } else {
            if !bytes.starts_with(b"-----") {
                check_other(&line)?;
            }
            entries.push(Entry::without_key(line))?;
        }
    }
    Ok(())
}

/// Parses the value in `after`, the rest of a line after `=`. Returns the value, which may go on
/// over further lines, and the rest of its last line.
fn parse_value(text: &[u8], after: Span, is_script: bool) -> Result<(Span, Span), Unparsable> {
    let start = trim(text, after.clone()).start;
    let line = slice(text, &(start..after.end));
    let Some(&quote) = line.first().filter(|byte| b"\"'`".contains(byte)) else {
        let (value, comment) = split_comment(text, after.clone());
        // In a script another word can follow, as in `export A=1 B=2`.
        let word = pattern!(r#"^(?:[^\s\\;"'(]|\\.)*[\s;]"#).find(slice(text, &value));
        return Ok(match word.filter(|_| is_script) {
            Some(word) => {
                let end = value.start + word.end() - 1;
                (value.start..end, end..after.end)
            }
            None => (value, comment),
        });
    };

    let ends_statement = |close: &usize| {
        let rest = slice(text, &rest_of_line(text, close + 1));
        let is_next_word = is_script && rest.first().is_some_and(|byte| b" \t;,".contains(byte));
        is_next_word || rest.trim_ascii().first().is_none_or(|&byte| byte == b'#')
    };
    if let Some(close) = closing_quote(text, start, quote).filter(ends_statement) {
        return Ok((start + 1..close, rest_of_line(text, close + 1)));
    }
    // The quotes do not pair up, as in `"a"b"` or `'a\'`. Node then takes the whole line.
    let last_quote = line.iter().rposition(|&byte| byte == quote);
    match last_quote.filter(|&at| at > 0).map(|at| start + at) {
        Some(close) if ends_statement(&close) => Ok((start + 1..close, close + 1..after.end)),
        Some(_) => Ok((start..after.end, after.end..after.end)),
        None => Err(Unparsable::at(text, start)),
    }
}

/// Returns the offset of the first `quote` after `open` that has no backslash before it.
fn closing_quote(text: &[u8], open: usize, quote: u8) -> Option<usize> {
    let mut bytes = text.iter().enumerate().skip(open + 1);
    while let Some((offset, &byte)) = bytes.next() {
        if byte == quote {
            return Some(offset);
        }
        if byte == b'\\' {
            bytes.next();
        }
    }
    None
}
