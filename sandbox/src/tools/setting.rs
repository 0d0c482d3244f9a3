//! Reads one string, such as a version, out of a file.

use std::fs::File;
use std::io;
use std::path::Path;

use regex::Regex;
use serde_json::Value;

use super::definition::Setting;
use crate::files;

const MAX_FILE_BYTES: u64 = 4 << 20;

/// Returns the value of `setting` in `file`, whose name is `path`. The error is a cause for the
/// user, and quotes nothing of the file.
pub(super) fn read(setting: &Setting, path: &Path, file: File) -> Result<Option<String>, String> {
    let text = read_text(file).map_err(|error| error.to_string())?;
    let value = match (&setting.key, &setting.pattern) {
        (Some(key), _) => look_up(&parse(path, &text)?, key),
        (None, Some(_)) => Some(text),
        (None, None) => first_word(&text),
    };
    let value = match (value, &setting.pattern) {
        (Some(text), Some(pattern)) => capture(pattern, &text)?,
        (value, _) => value,
    };
    Ok(value
        .map(|value| value.trim().to_owned())
        .filter(|value| !value.is_empty()))
}

/// Reads a regular file of limited size as text, with its line endings made `\n`.
pub(super) fn read_text(file: File) -> io::Result<String> {
    let bytes = files::read_with_limit(files::require_regular(file)?, MAX_FILE_BYTES)?;
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    if text.contains('\0') {
        return Err(io::Error::other("it is not text. Save it as UTF-8"));
    }
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// Parses a file that is named `*.json` as JSON, and any other as TOML.
pub(crate) fn parse(path: &Path, text: &str) -> Result<Value, String> {
    if path.extension().is_some_and(|end| end == "json") {
        let invalid = |error: serde_json::Error| format!("line {} is not valid JSON", error.line());
        return serde_json::from_str(text).map_err(invalid);
    }
    toml::from_str(text).map_err(|error| {
        let start = error.span().map_or(0, |span| span.start);
        let line = text.bytes().take(start).filter(|&b| b == b'\n').count() + 1;
        format!("line {line} is not valid TOML")
    })
}

/// Returns the string at a dotted key. As in mise, a list stands for its first item, and a table
/// for its `version`.
fn look_up(document: &Value, key: &str) -> Option<String> {
    let value = key.split('.').try_fold(document, |it, part| it.get(part))?;
    let value = value.get(0).unwrap_or(value);
    match value.get("version").unwrap_or(value) {
        Value::String(text) => Some(text.clone()),
        Value::Number(number) => Some(number.to_string()),
        _ => None,
    }
}

/// Returns the first word that is not in a comment.
fn first_word(text: &str) -> Option<String> {
    let mut lines = text.lines().filter_map(|line| line.split('#').next());
    lines.find_map(|line| Some(line.split_whitespace().next()?.to_owned()))
}

/// Returns the groups of the first match, joined by dots.
fn capture(pattern: &str, text: &str) -> Result<Option<String>, String> {
    let regex = Regex::new(pattern).map_err(|_| format!("`{pattern}` is not a valid pattern"))?;
    Ok(regex.captures(text).map(|groups| {
        let parts = groups.iter().skip(1).flatten().map(|it| it.as_str());
        parts.collect::<Vec<_>>().join(".")
    }))
}
