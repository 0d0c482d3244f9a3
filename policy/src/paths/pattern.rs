//! Validates and compiles gitignore patterns.

use std::path::{Path, PathBuf};

use ignore::Match;
use ignore::gitignore::{Gitignore, GitignoreBuilder};

const MAX_PATTERN_BYTES: usize = 1024;

/// A pattern that is malformed, or that could never match.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("bad file pattern {pattern:?}: {problem}")]
pub struct PatternError {
    /// The pattern as it was written.
    pub pattern: String,
    /// What is wrong with the pattern, and what to write instead.
    pub problem: String,
}

impl PatternError {
    /// Returns a stable code that names the problem.
    pub fn code(&self) -> &'static str {
        "file_pattern_invalid"
    }
}

/// Fails unless `pattern` is a gitignore pattern that can match something in a workspace.
///
/// Git skips a line that it cannot use. Doing so here would leave a file unprotected, so such a
/// pattern is an error.
pub fn check_pattern(pattern: &str) -> Result<(), PatternError> {
    // Only classes, alternatives and escapes can be malformed, and parsing a glob is slow.
    if pattern.contains(['[', ']', '{', '}', '\\']) {
        return add_pattern(&mut builder(), 0, pattern);
    }
    normalize(pattern)
        .map(drop)
        .map_err(|problem| pattern_error(pattern, problem.into()))
}

/// Splits `list` at each comma that is not escaped, or inside `[...]` or `{...}`. Leaves out empty
/// parts, and the spaces around each.
pub fn split_list(list: &str) -> Vec<&str> {
    let mut depth = 0usize;
    let mut is_escaped = false;
    let is_separator = |c: char| {
        match c {
            _ if std::mem::take(&mut is_escaped) => {}
            '\\' => is_escaped = true,
            '[' | '{' => depth += 1,
            ']' | '}' => depth = depth.saturating_sub(1),
            ',' => return depth == 0,
            _ => {}
        }
        false
    };
    let parts: Vec<&str> = list.split(is_separator).collect();
    if parts.len() == 1 {
        return parts;
    }
    let trimmed = parts.into_iter().map(str::trim);
    trimmed.filter(|part| !part.is_empty()).collect()
}

/// Returns a builder that treats an unclosed `[` as an error, and not as a plain character.
fn builder() -> GitignoreBuilder {
    let mut builder = GitignoreBuilder::new(".");
    builder.allow_unclosed_class(false);
    builder
}

/// Normalises `pattern` and adds it to `builder`. The `ignore` crate reports which file a matching
/// pattern came from, so `id` is stored as that file's name.
fn add_pattern(
    builder: &mut GitignoreBuilder,
    id: usize,
    pattern: &str,
) -> Result<(), PatternError> {
    let line = normalize(pattern).map_err(|problem| pattern_error(pattern, problem.into()))?;
    let added = builder.add_line(Some(PathBuf::from(id.to_string())), &line);
    added
        .map(drop)
        .map_err(|cause| pattern_error(pattern, glob_error_text(cause)))
}

/// Creates an error, with the pattern truncated if it is very long.
fn pattern_error(pattern: &str, problem: String) -> PatternError {
    let pattern = pattern.chars().take(MAX_PATTERN_BYTES).collect();
    PatternError { pattern, problem }
}

/// Patterns that act together, as the lines of one gitignore file do.
#[derive(Clone, Debug)]
pub(super) struct Patterns(Gitignore);

impl Patterns {
    /// Compiles patterns. Each comes with the id that [`Self::matching`] returns for it.
    pub(super) fn new<'a>(
        patterns: impl IntoIterator<Item = (usize, &'a str)>,
    ) -> Result<Self, PatternError> {
        let mut builder = builder();
        let mut last = "";
        for (id, pattern) in patterns {
            add_pattern(&mut builder, id, pattern)?;
            last = pattern;
        }
        let compiled = builder.build();
        compiled
            .map(Self)
            .map_err(|cause| pattern_error(last, glob_error_text(cause)))
    }

    /// Returns the id of the last pattern that matches `path` itself. Returns `None` if there is
    /// none, or if that pattern is a `!` negation. The parent directories of `path` are not tested.
    pub(super) fn matching(&self, path: &Path, is_dir: bool) -> Option<usize> {
        match self.0.matched(path, is_dir) {
            Match::Ignore(glob) => glob.from()?.to_str()?.parse().ok(),
            Match::Whitelist(_) | Match::None => None,
        }
    }
}

/// Returns patterns for the parent directories of what `pattern` matches: `/a` and `/a/b` for
/// `a/b/c`. Returns none for a negated or an invalid pattern.
pub(super) fn parent_patterns(pattern: &str) -> Vec<String> {
    let Ok(line) = normalize(pattern) else {
        return Vec::new();
    };
    if line.starts_with('!') {
        return Vec::new();
    }
    let line = line.trim_matches('/');
    line.match_indices('/')
        .map(|(end, _)| format!("/{}", &line[..end]))
        // A slash inside `[...]` or `{...}` does not end a directory's name.
        .filter(|parent| parent != "/**" && check_pattern(parent).is_ok())
        .collect()
}

/// Returns `pattern` as a gitignore line, or the reason why it could never match.
fn normalize(pattern: &str) -> Result<String, &'static str> {
    if pattern.len() > MAX_PATTERN_BYTES {
        return Err("it is longer than 1024 bytes");
    }
    if pattern.contains(['\0', '\n', '\r']) {
        return Err("it contains a line break or a NUL. Give each pattern on its own");
    }
    if pattern.starts_with('#') {
        return Err("a leading # starts a comment. Write \\# for a name that starts with one");
    }
    if pattern.starts_with(char::is_whitespace) {
        return Err("it starts with a space. Remove it, or put \\ before it if the name has one");
    }
    let (negation, body) = match pattern.strip_prefix('!') {
        Some(body) => ("!", body),
        None => ("", pattern),
    };
    // Shells complete names to `./name`, which git would never match.
    let (anchor, body) = match body.strip_prefix("./").or(body.strip_prefix('/')) {
        Some(body) => ("/", body),
        None => ("", body),
    };
    if matches!(body.trim_end(), "" | ".") {
        return Err("it names no file. Write * for everything in the workspace");
    }
    let mut names = body.strip_suffix('/').unwrap_or(body).split('/');
    if body.starts_with("~/") || names.any(|name| matches!(name, "" | "." | "..")) {
        return Err("patterns are relative to the workspace, without ~, //, . or .. in them");
    }
    Ok(format!("{negation}{anchor}{body}"))
}

/// Returns the cause of `error`, without the pattern that the `ignore` crate repeats in it.
fn glob_error_text(error: ignore::Error) -> String {
    match error {
        ignore::Error::Glob { err, .. } => err,
        other => other.to_string(),
    }
}
