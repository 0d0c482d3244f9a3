//! Rewrites a project's file rules for a workspace that is one of the project's subdirectories.

use std::path::Path;

use super::FileRule;
use super::pattern::{PatternError, Patterns};

impl FileRule {
    /// Returns whether the pattern starts at the top of the workspace, and not at any depth.
    pub fn is_anchored(&self) -> bool {
        self.pattern.trim_end_matches('/').contains('/')
    }

    /// Returns the rules that have the same effect inside `dir` as `rules`, which are from one file
    /// and start at the directory that `dir` is relative to.
    pub fn within(rules: &[Self], dir: &Path) -> Result<Vec<Self>, PatternError> {
        let mut result = Vec::new();
        for rule in rules {
            let patterns = rule.patterns_within(dir)?.into_iter();
            result.extend(patterns.map(|pattern| Self {
                pattern,
                ..rule.clone()
            }));
        }

        // A rule for `dir` or a parent covers everything, whatever is negated beneath it.
        let mut seen = Vec::new();
        for rule in rules {
            if seen.contains(&rule.disposition) {
                continue;
            }
            seen.push(rule.disposition);
            let alike = rules.iter().enumerate();
            let alike = alike.filter(|(_, it)| it.disposition == rule.disposition);
            let patterns = Patterns::new(alike.map(|(index, it)| (index, it.pattern.as_str())))?;
            let mut dirs = dir.ancestors().filter(|it| it.file_name().is_some());
            let covering = dirs.find_map(|it| rules.get(patterns.matching(it, true)?));
            result.extend(covering.map(|rule| Self {
                pattern: "*".into(),
                ..rule.clone()
            }));
        }
        Ok(result)
    }

    /// Returns what is left of the pattern after it has matched the names in `dir`. With `**` there
    /// can be several ways to do that.
    fn patterns_within(&self, dir: &Path) -> Result<Vec<String>, PatternError> {
        if !self.is_anchored() {
            return Ok(vec![self.pattern.clone()]);
        }
        let (negation, body) = match self.pattern.strip_prefix('!') {
            Some(body) => ("!", body),
            None => ("", &*self.pattern),
        };
        let mut rests = vec![body.trim_start_matches("./").trim_start_matches('/')];
        for name in dir {
            let mut next = Vec::new();
            while let Some(rest) = rests.pop() {
                let (first, after) = rest.split_once('/').unwrap_or((rest, ""));
                if first == "**" {
                    next.push(rest);
                    rests.extend(Some(after).filter(|it| !it.is_empty()));
                } else if !after.is_empty() {
                    let first = format!("/{first}");
                    let matched = Patterns::new([(0, &*first)])?.matching(name.as_ref(), true);
                    next.extend(matched.map(|_| after));
                }
            }
            next.sort_unstable();
            next.dedup();
            rests = next;
        }
        let anchored = rests.into_iter().map(|rest| format!("{negation}/{rest}"));
        Ok(anchored.collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Layer;
    use crate::paths::{Disposition, PathRules};

    /// Each file in `a/b` gets the same answer from the rewritten rules as from the project's.
    #[test]
    fn same_decisions_from_inside() {
        let dir = Path::new("a/b");
        for patterns in [
            &["key"][..],
            &["/key"],
            &["a/b/key", "./a/b/c/"],
            &["a/"],
            &["b"],
            &["*/b/c/key"],
            &["**/b/key"],
            &["a/**/key"],
            &["a/**"],
            &["a/[a-c]/*", "!a/b/c"],
            &["/*", "!/a"],
            &["/a/b/key", "!/a"],
            &["a/b", "!key"],
            &["other/b/key"],
        ] {
            let rule = |pattern: &&str| FileRule {
                pattern: (*pattern).into(),
                disposition: Disposition::Hide,
                origin: Layer::Project.into(),
            };
            let rules: Vec<_> = patterns.iter().map(rule).collect();
            let outside = PathRules::new(&rules, false).unwrap();
            let inside = PathRules::new(&FileRule::within(&rules, dir).unwrap(), false).unwrap();
            for file in ["key", "other", "c/key", "c/other", "b/key", "a/b/key"] {
                assert_eq!(
                    inside.decide(Path::new(file), false).disposition,
                    outside.decide(&dir.join(file), false).disposition,
                    "{patterns:?}: {file}"
                );
            }
        }
    }
}
