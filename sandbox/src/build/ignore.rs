//! `.dockerignore`, and Docker's wildcards.

use std::path::{Component, Path, PathBuf};

use globset::{Glob, GlobBuilder, GlobSet};

use super::Mistake;

const MOST_PATTERNS: usize = 10_000;
const MOST_PATTERN_BYTES: usize = 4096;

/// The rules of a `.dockerignore`. The last pattern that matches a path, or a parent of it, decides.
#[derive(Default)]
pub(super) struct Ignore {
    patterns: GlobSet,
    is_exception: Vec<bool>,
    /// Of each exception, the leading names that have no wildcard.
    spared: Vec<PathBuf>,
}

impl Ignore {
    pub fn parse(text: &str) -> Result<Self, Mistake> {
        let (mut ignore, mut globs) = (Self::default(), Vec::new());
        for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
            let exception = line.trim().strip_prefix('!');
            let pattern = cleaned(exception.unwrap_or(line).trim());
            if line.starts_with('#') || pattern.as_os_str().is_empty() {
                continue;
            }
            if globs.len() == MOST_PATTERNS {
                return Err(Mistake::new(
                    number,
                    format!("there are over {MOST_PATTERNS} patterns"),
                ));
            }
            let mut text = pattern.to_string_lossy().into_owned();
            // To Docker, `**.log` is any depth too.
            if let Some(rest) = text
                .strip_prefix("**")
                .filter(|rest| !rest.starts_with('/'))
            {
                text = format!("**/*{rest}");
            }
            globs.push(glob(&text).map_err(|reason| Mistake::new(number, reason))?);
            ignore.is_exception.push(exception.is_some());
            let plain = pattern
                .iter()
                .take_while(|name| !has_wildcard(&name.to_string_lossy()));
            ignore.spared.extend(exception.map(|_| plain.collect()));
        }
        ignore.patterns = GlobSet::new(globs).map_err(|_| {
            Mistake::new(
                1,
                "the patterns are too complex together. Use fewer wildcards",
            )
        })?;
        Ok(ignore)
    }

    pub fn excludes(&self, path: &Path) -> bool {
        let steps = path.ancestors().filter(|step| !step.as_os_str().is_empty());
        let last = steps.flat_map(|step| self.patterns.matches(step)).max();
        last.is_some_and(|last| !self.is_exception[last])
    }

    pub fn may_spare_in(&self, directory: &Path) -> bool {
        let overlaps =
            |start: &PathBuf| start.starts_with(directory) || directory.starts_with(start);
        self.spared.iter().any(overlaps)
    }
}

pub(super) fn has_wildcard(text: &str) -> bool {
    text.contains(['*', '?', '[', '\\'])
}

/// A pattern of Docker's, in which braces are ordinary characters.
pub(super) fn glob(pattern: &str) -> Result<Glob, String> {
    if pattern.len() > MOST_PATTERN_BYTES {
        return Err(format!("a pattern is over {MOST_PATTERN_BYTES} bytes"));
    }
    let escaped = pattern.replace('{', "[{]").replace('}', "[}]");
    let glob = GlobBuilder::new(&escaped).literal_separator(true).build();
    glob.map_err(|error| {
        format!(
            "`{}` is no pattern: {}",
            super::abridged(pattern),
            error.kind()
        )
    })
}

/// `path` relative to the root, with no `.` or `..` in it.
pub(super) fn cleaned(path: impl AsRef<Path>) -> PathBuf {
    let mut clean = PathBuf::new();
    for part in path.as_ref().components() {
        match part {
            Component::Normal(name) => clean.push(name),
            Component::ParentDir => drop(clean.pop()),
            _ => {}
        }
    }
    clean
}
