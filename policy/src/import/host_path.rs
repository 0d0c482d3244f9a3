//! A path or glob on the host, as other tools write it, and what it matches in the workspace.

use std::path::{Component, Path, PathBuf};

/// An absolute path on the host: the names that are spelled out, then any that hold wildcards.
#[derive(Clone, Debug)]
pub(super) struct HostPath {
    pub literal: PathBuf,
    pub glob: Vec<String>,
}

impl HostPath {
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

    /// Reads a path that may start with `~`, be relative to `base`, and hold wildcards.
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
        // A rule covers what is beneath its path anyway.
        while names.pop_if(|last| *last == "**").is_some() {}
        let has_class = |name: &str| {
            name.split_once('[')
                .is_some_and(|(_, rest)| rest.contains(']'))
        };
        let plain = names
            .iter()
            .take_while(|name| !name.contains(['*', '?']) && !has_class(name))
            .count();
        let glob = names
            .split_off(plain)
            .into_iter()
            .map(str::to_owned)
            .collect();
        Self {
            glob,
            ..Self::literal(start.join(names.join("/")))
        }
    }

    pub fn as_literal(&self) -> Option<&Path> {
        self.glob.is_empty().then_some(&self.literal)
    }

    /// The patterns that match in `workspace` what this glob matches on the host.
    pub fn glob_patterns(&self, workspace: &Path) -> Vec<String> {
        // Braces and backslashes are plain characters in the other tools.
        let spell = |names: &[String]| -> String {
            let names = names.iter().map(|name| {
                name.replace('\\', "\\\\")
                    .replace('{', "\\{")
                    .replace('}', "\\}")
            });
            names.map(|name| format!("/{name}")).collect()
        };
        if let Ok(inside) = self.literal.strip_prefix(workspace) {
            return vec![exact_pattern(inside) + &spell(&self.glob)];
        }
        let Ok(way_down) = workspace.strip_prefix(&self.literal) else {
            return Vec::new();
        };
        // How much of the glob can have been used up by the time it reaches the workspace.
        let mut reached = vec![false; self.glob.len() + 1];
        reached[0] = true;
        for directory in way_down {
            let mut next = vec![false; reached.len()];
            next[self.glob.len()] = reached[self.glob.len()];
            for (used, name) in self.glob.iter().enumerate() {
                if reached[used] && name == "**" {
                    (next[used], reached[used + 1]) = (true, true);
                } else if reached[used] {
                    let name = spell(std::slice::from_ref(name)).replacen("/!", "/\\!", 1);
                    next[used + 1] |=
                        fast_glob::glob_match(&name[1..], directory.as_encoded_bytes());
                }
            }
            reached = next;
        }
        let rests = (0..reached.len())
            .filter(|&used| reached[used])
            .map(|used| &self.glob[used..]);
        rests
            .map(|rest| {
                if rest.is_empty() {
                    "/*".to_owned()
                } else {
                    spell(rest)
                }
            })
            .collect()
    }

    /// A `**` inside a name crosses directories in the other tools, which takes two globs here.
    pub fn spelled_out(&self) -> Option<Vec<Self>> {
        let crosses = |name: &String| name.contains("**") && name != "**";
        let Some(at) = self.glob.iter().position(crosses) else {
            return Some(vec![self.clone()]);
        };
        let (before, after) = self.glob[at].split_once("**")?;
        if after.contains("**") || self.glob[at + 1..].iter().any(crosses) {
            return None;
        }
        let forms = [
            vec![format!("{before}*{after}")],
            vec![format!("{before}*"), "**".into(), format!("*{after}")],
        ];
        let with = |form: Vec<String>| Self {
            literal: self.literal.clone(),
            glob: [&self.glob[..at], &form, &self.glob[at + 1..]].concat(),
        };
        Some(forms.map(with).into())
    }
}

/// The anchored gitignore pattern for exactly this relative path. The root is the empty string.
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
