//! Parses `.dockerignore` files and Docker's wildcard patterns.

use std::path::{Component, Path, PathBuf};

use globset::{Glob, GlobBuilder, GlobSet};

use super::Mistake;

const MAX_PATTERNS: usize = 10_000;
const MAX_PATTERN_BYTES: usize = 4096;

/// The rules of a `.dockerignore`. The last pattern that matches a path, or a parent of it,
/// decides.
#[derive(Default)]
pub(super) struct Ignore {
    patterns: GlobSet,
    /// Whether each pattern starts with `!`.
    is_exception: Vec<bool>,
    /// The leading path components of each `!` pattern, up to its first wildcard.
    exception_prefixes: Vec<PathBuf>,
}

impl Ignore {
    /// Parses an ignore file. Fails if a pattern is invalid, or there are too many.
    pub fn parse(text: &str) -> Result<Self, Mistake> {
        let mut ignore = Self::default();
        let mut globs = Vec::new();
        for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
            let exception = line.trim().strip_prefix('!');
            let pattern = normalize(exception.unwrap_or(line).trim());
            if line.starts_with('#') || pattern.as_os_str().is_empty() {
                continue;
            }
            if globs.len() == MAX_PATTERNS {
                return Err(Mistake::new(
                    number,
                    format!("there are over {MAX_PATTERNS} patterns"),
                ));
            }

            let mut text = pattern.to_string_lossy().into_owned();
            // In Docker, `**.log` matches at any depth too.
            if let Some(rest) = text
                .strip_prefix("**")
                .filter(|rest| !rest.starts_with('/'))
            {
                text = format!("**/*{rest}");
            }
            globs.push(glob(&text).map_err(|reason| Mistake::new(number, reason))?);
            ignore.is_exception.push(exception.is_some());
            if exception.is_some() {
                let prefix = pattern
                    .iter()
                    .take_while(|name| !has_wildcard(&name.to_string_lossy()));
                ignore.exception_prefixes.push(prefix.collect());
            }
        }

        ignore.patterns = GlobSet::new(globs).map_err(|_| {
            Mistake::new(
                1,
                "the patterns are too complex together. Use fewer wildcards",
            )
        })?;
        Ok(ignore)
    }

    /// Whether `path`, relative to the context, is left out of the build.
    pub fn excludes(&self, path: &Path) -> bool {
        let ancestors = path
            .ancestors()
            .filter(|ancestor| !ancestor.as_os_str().is_empty());
        let last = ancestors
            .flat_map(|ancestor| self.patterns.matches(ancestor))
            .max();
        last.is_some_and(|last| !self.is_exception[last])
    }

    /// Whether a `!` pattern could match something in `directory`.
    pub fn may_have_exception_in(&self, directory: &Path) -> bool {
        let overlaps =
            |start: &PathBuf| start.starts_with(directory) || directory.starts_with(start);
        self.exception_prefixes.iter().any(overlaps)
    }
}

/// Whether `text` has a character that is special in a pattern, which includes the backslash.
pub(super) fn has_wildcard(text: &str) -> bool {
    text.contains(['*', '?', '[', '\\'])
}

/// Compiles one of Docker's patterns, in which braces are ordinary characters.
pub(super) fn glob(pattern: &str) -> Result<Glob, String> {
    if pattern.len() > MAX_PATTERN_BYTES {
        return Err(format!("a pattern is over {MAX_PATTERN_BYTES} bytes"));
    }
    let escaped = pattern.replace('{', "[{]").replace('}', "[}]");
    let glob = GlobBuilder::new(&escaped).literal_separator(true).build();
    glob.map_err(|error| {
        format!(
            "`{}` is not a valid pattern: {}",
            super::abridged(pattern),
            error.kind()
        )
    })
}

/// Returns `path` without a leading `/`, and with `.` and `..` resolved as text. A `..` at the top
/// is dropped, so the result cannot lead out of the directory that it is joined to.
pub(super) fn normalize(path: impl AsRef<Path>) -> PathBuf {
    let mut clean = PathBuf::new();
    for part in path.as_ref().components() {
        match part {
            Component::Normal(name) => clean.push(name),
            Component::ParentDir => {
                clean.pop();
            }
            _ => {}
        }
    }
    clean
}
