//! Reads `--env-file`: the `.env` files that shells, Docker and dotenv libraries share.
//!
//! Nothing is expanded. A file that could say `A=$SECRET` would bring in host variables that the
//! user never named, and that is what the dotenv crates do.

use crate::Error;
use crate::error::ErrorKind;
use crate::syntax::Source;

/// The variables in `text`, in order. A name alone gives `None`: take the host's value.
///
/// An error gives the place but never quotes the file, which may hold secrets.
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
            let (variable, after) = assignment(rest).map_err(|(remaining, message)| {
                error_at(source.text.len() - remaining.len(), message)
            })?;
            variables.push(variable);
            rest = after;
        }
        rest = rest.trim_start();
    }
    Ok(variables)
}

/// The text from the mistake on, and what is wrong.
type Mistake<'a> = (&'a str, &'static str);
/// A value, and the text after it.
type Parsed<'a, T> = Result<(T, &'a str), Mistake<'a>>;

const BLANKS: [char; 2] = [' ', '\t'];

fn split_line(text: &str) -> (&str, &str) {
    text.split_at(text.find('\n').unwrap_or(text.len()))
}

fn assignment(text: &str) -> Parsed<'_, (String, Option<String>)> {
    let text = match text.strip_prefix("export") {
        Some(rest) if rest.starts_with(BLANKS) => rest.trim_start_matches(BLANKS),
        _ => text,
    };
    let in_name = |c: char| c.is_ascii_alphanumeric() || "_.-".contains(c);
    let (name, rest) = text.split_at(text.find(|c| !in_name(c)).unwrap_or(text.len()));
    if !name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_') {
        return Err((
            text,
            "expected NAME=VALUE, with a name that starts with a letter or `_`",
        ));
    }
    match rest.trim_start_matches(BLANKS).strip_prefix('=') {
        Some(rest) => value(rest).map(|(value, rest)| ((name.to_owned(), Some(value)), rest)),
        None => Ok((
            (name.to_owned(), None),
            end_of_line(rest, "expected `=` after the name")?,
        )),
    }
}

fn value(text: &str) -> Parsed<'_, String> {
    let start = text.trim_start_matches(BLANKS);
    if start.starts_with(['"', '\'']) {
        let (value, rest) = quoted(start)?;
        return Ok((
            value,
            end_of_line(rest, "expected the line to end after the closing quote")?,
        ));
    }
    let (line, rest) = split_line(text);
    let comment = line
        .match_indices('#')
        .find(|&(at, _)| line[..at].ends_with(BLANKS));
    let value = comment.map_or(line, |(at, _)| &line[..at]);
    Ok((value.trim_ascii().to_owned(), rest))
}

/// Reads from an opening quote to its closing one, which may be on a later line.
fn quoted(text: &str) -> Parsed<'_, String> {
    let mut chars = text.chars();
    let quote = chars.next();
    let mut value = String::new();
    while let Some(c) = chars.next() {
        match c {
            _ if Some(c) == quote => return Ok((value, chars.as_str())),
            '\r' if chars.as_str().starts_with('\n') => {}
            '\\' if quote == Some('"') => {
                let meaning = match chars.clone().next() {
                    Some('n') => Some('\n'),
                    Some('r') => Some('\r'),
                    Some('t') => Some('\t'),
                    next => next.filter(|&c| "\"\\$`".contains(c)),
                };
                if meaning.is_some() {
                    chars.next();
                }
                value.push(meaning.unwrap_or('\\'));
            }
            _ => value.push(c),
        }
    }
    Err((text, "this quote is never closed"))
}

fn end_of_line<'a>(text: &'a str, message: &'static str) -> Result<&'a str, Mistake<'a>> {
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
    fn values_are_read_as_a_shell_user_expects() {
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
    fn a_mistake_is_placed_but_not_quoted() {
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
