//! The wildcard patterns of `${NAME#PATTERN}`, `${NAME%PATTERN}` and `${NAME/PATTERN/TEXT}`.

use regex::{NoExpand, Regex};

/// The time for a match grows with the product of this and the value's length.
const MAX_PATTERN_BYTES: usize = 256;

/// Returns `value` without the shortest or the longest prefix that matches `pattern`.
pub(super) fn trim_prefix(value: &str, pattern: &str, longest: bool) -> Result<String, String> {
    let regex = compile("^", pattern, longest, "")?;
    Ok(regex.replace(value, "").into())
}

/// Returns `value` without the shortest or the longest suffix that matches `pattern`.
pub(super) fn trim_suffix(value: &str, pattern: &str, longest: bool) -> Result<String, String> {
    let kept = if longest { "^(.*?)" } else { "^(.*)" };
    let regex = compile(kept, pattern, true, "$")?;
    Ok(regex.replace(value, "${1}").into())
}

/// Replaces the first match of `pattern` in `value` with `text`, or all matches. Fails if the result
/// would be over `max_bytes`.
pub(super) fn replace(
    value: &str,
    pattern: &str,
    text: &str,
    all: bool,
    max_bytes: usize,
) -> Result<String, String> {
    let regex = compile("", pattern, true, "")?;
    let count = if all {
        regex.find_iter(value).count()
    } else {
        1
    };
    if count.saturating_mul(text.len()) > max_bytes {
        return Err(format!("a word is over {} KiB", max_bytes >> 10));
    }
    Ok(regex.replacen(value, count, NoExpand(text)).into())
}

/// Compiles `pattern`, in which `*` and `?` are wildcards and a backslash escapes, between two pieces
/// of a regular expression.
fn compile(before: &str, pattern: &str, greedy: bool, after: &str) -> Result<Regex, String> {
    if pattern.len() > MAX_PATTERN_BYTES {
        return Err(format!("a pattern is over {MAX_PATTERN_BYTES} bytes"));
    }
    let mut text = format!("(?s){before}");
    let mut characters = pattern.chars();
    while let Some(character) = characters.next() {
        match character {
            '*' => text += if greedy { ".*" } else { ".*?" },
            '?' => text.push('.'),
            '\\' => text += &regex::escape(&String::from_iter(characters.next())),
            other => text += &regex::escape(&other.to_string()),
        }
    }
    Regex::new(&(text + after)).map_err(|_| "a pattern is too complex".into())
}
