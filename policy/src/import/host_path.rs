//! Parses host paths and globs as other sandbox tools write them, and converts them to gitignore
//! patterns that are relative to the workspace.

use std::path::{Component, Path, PathBuf};

/// An absolute path on the host, split before its first component that has a wildcard.
#[derive(Clone, Debug)]
pub(super) struct HostPath {
    /// The components before the first one that has a wildcard.
    pub literal: PathBuf,
    /// The remaining components. Empty if the path has no wildcard.
    pub glob: Vec<String>,
}

impl HostPath {
    /// Creates a path without wildcards, and resolves `.` and `..` in it lexically.
    pub fn literal(path: impl AsRef<Path>) -> Self {
        let mut literal = PathBuf::from("/");
        for part in path.as_ref().components() {
            match part {
                Component::Normal(name) => literal.push(name),
                Component::ParentDir => drop(literal.pop()),
                _ => {}
            }
        }
        Self {
            literal,
            glob: Vec::new(),
        }
    }

    /// Parses a path that may start with `~`, be relative to `base`, and contain wildcards. A
    /// trailing `/**` is dropped.
    pub fn parse(text: &str, base: &Path, home: &Path) -> Self {
        let (start, rest) = match text.strip_prefix('~') {
            Some(rest) if rest.is_empty() || rest.starts_with('/') => (home, rest),
            _ if text.starts_with('/') => (Path::new("/"), text),
            _ => (base, text),
        };
        let mut names: Vec<&str> = rest
            .split('/')
            .filter(|name| !["", "."].contains(name))
            .collect();
        // A trailing `**` is redundant, because a rule applies to everything beneath its path.
        while names.pop_if(|last| *last == "**").is_some() {}

        let has_class = |name: &str| {
            name.split_once('[')
                .is_some_and(|(_, rest)| rest.contains(']'))
        };
        let literal_count = names
            .iter()
            .take_while(|name| !name.contains(['*', '?']) && !has_class(name))
            .count();
        let glob = names
            .split_off(literal_count)
            .into_iter()
            .map(str::to_owned)
            .collect();
        Self {
            glob,
            ..Self::literal(start.join(names.join("/")))
        }
    }

    /// Returns the path, if it has no wildcards.
    pub fn as_literal(&self) -> Option<&Path> {
        self.glob.is_empty().then_some(&self.literal)
    }

    /// Returns the gitignore patterns that match the same paths in `workspace` as this glob does.
    /// The list is empty if the glob cannot match there, and has `/*` if the glob matches the whole
    /// workspace.
    pub fn glob_patterns(&self, workspace: &Path) -> Vec<String> {
        // Braces and backslashes are plain characters in the other tools.
        let to_pattern = |names: &[String]| -> String {
            let names = names.iter().map(|name| {
                name.replace('\\', "\\\\")
                    .replace('{', "\\{")
                    .replace('}', "\\}")
            });
            names.map(|name| format!("/{name}")).collect()
        };
        if let Ok(inside) = self.literal.strip_prefix(workspace) {
            return vec![exact_pattern(inside) + &to_pattern(&self.glob)];
        }
        let Ok(path_to_workspace) = workspace.strip_prefix(&self.literal) else {
            return Vec::new();
        };

        // The glob starts above the workspace, so match it against each directory on the path down.
        // `reached[n]` is true if the directories so far can consume the glob's first `n`
        // components.
        let mut reached = vec![false; self.glob.len() + 1];
        reached[0] = true;
        for directory in path_to_workspace {
            let mut next = vec![false; reached.len()];
            next[self.glob.len()] = reached[self.glob.len()];
            for (consumed, name) in self.glob.iter().enumerate() {
                if reached[consumed] && name == "**" {
                    // `**` either matches this directory, or matches nothing.
                    next[consumed] = true;
                    reached[consumed + 1] = true;
                } else if reached[consumed] {
                    let name = to_pattern(std::slice::from_ref(name)).replacen("/!", "/\\!", 1);
                    next[consumed + 1] |=
                        fast_glob::glob_match(&name[1..], directory.as_encoded_bytes());
                }
            }
            reached = next;
        }

        let mut patterns = Vec::new();
        for consumed in (0..reached.len()).filter(|&consumed| reached[consumed]) {
            match &self.glob[consumed..] {
                [] => patterns.push("/*".to_owned()),
                rest => patterns.push(to_pattern(rest)),
            }
        }
        patterns
    }

    /// Returns equivalent globs in which every `**` is a whole component. In the other tools `a**b`
    /// also crosses directories, which takes two globs here: `a*b` and `a*/**/*b`. Returns `None`
    /// if the glob has more than one such `**`.
    pub fn expand_double_stars(&self) -> Option<Vec<Self>> {
        let has_inner_double_star = |name: &String| name.contains("**") && name != "**";
        let Some(at) = self.glob.iter().position(has_inner_double_star) else {
            return Some(vec![self.clone()]);
        };
        let (before, after) = self.glob[at].split_once("**")?;
        if after.contains("**") || self.glob[at + 1..].iter().any(has_inner_double_star) {
            return None;
        }
        let replacements = [
            vec![format!("{before}*{after}")],
            vec![format!("{before}*"), "**".into(), format!("*{after}")],
        ];
        let replace_component = |replacement: Vec<String>| Self {
            literal: self.literal.clone(),
            glob: [&self.glob[..at], &replacement, &self.glob[at + 1..]].concat(),
        };
        Some(replacements.map(replace_component).into())
    }
}

/// Returns the anchored gitignore pattern that matches exactly this relative path. For the root it
/// returns the empty string.
pub fn exact_pattern(path: &Path) -> String {
    let mut pattern = String::new();
    for name in path {
        pattern.push('/');
        for c in name.to_string_lossy().chars() {
            if "\\*?[]{} ".contains(c) {
                pattern.push('\\');
            }
            pattern.push(c);
        }
    }
    pattern
}
