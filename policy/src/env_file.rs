//! Parses `--env-file`: the `.env` format that shells, Docker and dotenv libraries share.
//!
//! Variables are not expanded. The dotenv crates do expand them, which would let `A=$SECRET` copy
//! host variables into the guest that the user never named.

use crate::Error;
use crate::error::ErrorKind;
use crate::syntax::Source;

/// Returns the variables in `text`, in order. The value is `None` for a name without `=`, which
/// means that the host's value should be used.
///
/// An error has a location but never quotes the file, which may contain secrets.
pub fn parse(file_name: &str, text: &str) -> Result<Vec<(String, Option<String>)>, Error> {
    let source = Source::new(file_name, text)?;
    let error_at = |offset: usize, message: &str| {
        source.error_without_excerpt(ErrorKind::InvalidEnvFile, offset, message)
    };
    if let Some(offset) = source.text.find('\0') {
        return Err(error_at(
            offset,
            "a variable cannot contain a NUL: save the file as UTF-8",
        ));
    }
    for (offset, _) in source.text.match_indices('\r') {
        if !source.text[offset..].starts_with("\r\n") {
            return Err(error_at(
                offset,
                "a line ends in CR alone: save the file with LF or CRLF",
            ));
        }
    }

    let mut variables = Vec::new();
    let mut rest = source.text.trim_start();
    while !rest.is_empty() {
        if rest.starts_with('#') {
            rest = split_line(rest).1;
        } else {
            let (variable, after) = parse_assignment(rest).map_err(|(remaining, message)| {
                error_at(source.text.len() - remaining.len(), message)
            })?;
            variables.push(variable);
            rest = after;
        }
        rest = rest.trim_start();
    }
    Ok(variables)
}

/// The text that remains at the position of the error, and the error message.
type ParseError<'a> = (&'a str, &'static str);
/// A parsed value, and the text that follows it.
type Parsed<'a, T> = Result<(T, &'a str), ParseError<'a>>;

const BLANKS: [char; 2] = [' ', '\t'];

/// Splits `text` before its first newline.
fn split_line(text: &str) -> (&str, &str) {
    text.split_at(text.find('\n').unwrap_or(text.len()))
}

/// Parses `[export] NAME[=VALUE]`, up to the end of the line. A quoted value may span several
/// lines.
fn parse_assignment(text: &str) -> Parsed<'_, (String, Option<String>)> {
    let text = match text.strip_prefix("export") {
        Some(rest) if rest.starts_with(BLANKS) => rest.trim_start_matches(BLANKS),
        _ => text,
    };
    let is_name_char = |c: char| c.is_ascii_alphanumeric() || "_.-".contains(c);
    let (name, rest) = text.split_at(text.find(|c| !is_name_char(c)).unwrap_or(text.len()));
    if !name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_') {
        return Err((
            text,
            "expected NAME=VALUE, with a name that starts with a letter or `_`",
        ));
    }
    if let Some(rest) = rest.trim_start_matches(BLANKS).strip_prefix('=') {
        let (value, rest) = parse_value(rest)?;
        Ok(((name.to_owned(), Some(value)), rest))
    } else {
        let rest = expect_end_of_line(rest, "expected `=` after the name")?;
        Ok(((name.to_owned(), None), rest))
    }
}

/// Parses the text after `=`: a quoted value, or else the rest of the line, trimmed and without its
/// comment. A `#` starts a comment only after a space or a tab.
fn parse_value(text: &str) -> Parsed<'_, String> {
    let start = text.trim_start_matches(BLANKS);
    if start.starts_with(['"', '\'']) {
        let (value, rest) = parse_quoted(start)?;
        return Ok((
            value,
            expect_end_of_line(rest, "expected the line to end after the closing quote")?,
        ));
    }
    let (line, rest) = split_line(text);
    let comment = line
        .match_indices('#')
        .find(|&(at, _)| line[..at].ends_with(BLANKS));
    let value = comment.map_or(line, |(at, _)| &line[..at]);
    Ok((value.trim_ascii().to_owned(), rest))
}

/// Parses from an opening quote to its closing quote, which may be on a later line. CRLF becomes
/// LF. Backslash escapes work only in double quotes, and an unknown escape keeps its backslash.
fn parse_quoted(text: &str) -> Parsed<'_, String> {
    let mut chars = text.chars();
    let quote = chars.next();
    let mut value = String::new();
    while let Some(c) = chars.next() {
        match c {
            _ if Some(c) == quote => return Ok((value, chars.as_str())),
            '\r' if chars.as_str().starts_with('\n') => {}
            '\\' if quote == Some('"') => {
                let unescaped = match chars.clone().next() {
                    Some('n') => Some('\n'),
                    Some('r') => Some('\r'),
                    Some('t') => Some('\t'),
                    next => next.filter(|&c| "\"\\$`".contains(c)),
                };
                if unescaped.is_some() {
                    chars.next();
                }
                value.push(unescaped.unwrap_or('\\'));
            }
            _ => value.push(c),
        }
    }
    Err((text, "this quote is never closed"))
}

/// Returns the text from the end of the current line on. Fails with `message` if the rest of the
/// line has anything but blanks or a comment.
fn expect_end_of_line<'a>(text: &'a str, message: &'static str) -> Result<&'a str, ParseError<'a>> {
    let text = text.trim_start_matches(BLANKS);
    let (line, rest) = split_line(text);
    if line.trim().is_empty() || line.starts_with('#') {
        Ok(rest)
    } else {
        Err((text, message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn value_syntax() {
        for (line, value) in [
            ("A=b c", Some("b c")),
            ("export A=b", Some("b")),
            ("  export\tA = b  # why", Some("b")),
            ("A=b#c=d", Some("b#c=d")),
            ("A=", Some("")),
            ("A= # nothing", Some("")),
            ("A='b \\n # \"c\"' # why", Some("b \\n # \"c\"")),
            (r#"A="b\n\"c\" \$ \d""#, Some("b\n\"c\" $ \\d")),
            ("A=\"one\ntwo\"", Some("one\ntwo")),
            ("A=$HOME", Some("$HOME")),
            ("A=it's", Some("it's")),
            ("A", None),
            ("export A # the host's", None),
        ] {
            let expected = [
                ("A".to_owned(), value.map(str::to_owned)),
                ("exported".to_owned(), Some("1".to_owned())),
            ];
            let clean = format!("# first\n\n{line}\nexported=1");
            let from_windows = format!("\u{feff}{}\r\n", clean.replace('\n', "\r\n"));
            assert_eq!(parse(".env", &clean).unwrap(), expected, "{line}");
            assert_eq!(parse(".env", &from_windows).unwrap(), expected, "{line}");
        }
    }

    #[test]
    fn errors_do_not_quote_the_file() {
        for (line, column) in [
            ("B=\"canary", 3),
            ("B='a' canary", 7),
            ("B canary", 3),
            ("=canary", 1),
            ("#\rB=canary", 2),
            ("B=canary\0", 9),
        ] {
            let message = parse(".env", &format!("A=1\n{line}\n"))
                .unwrap_err()
                .to_string();
            assert!(
                message.starts_with(&format!(".env:2:{column}: ")),
                "{message}"
            );
            assert!(!message.contains("canary"), "{message}");
        }
    }
}
