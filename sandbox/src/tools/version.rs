//! Versions, and the requirements that projects and users put on them.
//!
//! One grammar covers npm's ranges, Python's specifiers and the version managers' names.

use std::collections::BTreeMap;

use semver::{Version, VersionReq};

const MAX_REQUIREMENT_BYTES: usize = 200;

/// What a version must be.
#[derive(Clone, Debug)]
pub(crate) struct Requirement {
    /// As it was written.
    pub text: String,
    /// One of these must match. A name such as `nightly` has none.
    ranges: Vec<Range>,
}

#[derive(Clone, Debug, Default)]
struct Range {
    all: Vec<VersionReq>,
    except: Vec<VersionReq>,
}

impl Requirement {
    /// Returns `None` if `text` is neither a range nor a name, as a path is not.
    pub fn parse(text: &str, aliases: &BTreeMap<String, String>) -> Option<Self> {
        let lower = text.to_lowercase();
        let meaning = match aliases.get(&lower) {
            Some(range) => range,
            None if ["latest", "system"].contains(&lower.as_str()) => "*",
            None => &lower,
        };
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || " .,*^~<>=!|+-_@".contains(c);
        if meaning.len() > MAX_REQUIREMENT_BYTES || !meaning.chars().all(is_allowed) {
            return None;
        }

        let is_name = meaning.starts_with(char::is_alphabetic) && !meaning.contains(' ');
        let ranges = match meaning.split("||").map(Range::parse).collect() {
            Some(ranges) => ranges,
            // A vendor may come first, as in `temurin-17.0.9`.
            None if is_name => {
                let rest = meaning.split_once(['-', '@']).map(|(_, rest)| rest);
                Vec::from_iter(rest.and_then(Range::parse))
            }
            None => return None,
        };
        Some(Self {
            text: text.into(),
            ranges,
        })
    }

    /// Whether the version that `text` starts with is acceptable. Missing numbers count as 0.
    pub fn matches(&self, text: &str) -> bool {
        parse_version(text).is_some_and(|it| self.ranges.iter().any(|range| range.matches(&it)))
    }

    /// Like [`matches`](Self::matches), but `1.19` may stand for any of its patch releases.
    pub fn may_match(&self, text: &str) -> bool {
        let known = numbers(text);
        let exact = self.exact().map(numbers).unwrap_or_default();
        let latest = format!("{}.999.999", join(&known));
        self.matches(text) || self.matches(&latest) || exact.starts_with(&known)
    }

    /// Whether a manager's directory `name` is the one that is meant. rustup adds the platform.
    pub fn names(&self, name: &str) -> bool {
        name.strip_prefix(&self.text)
            .is_some_and(|rest| rest.is_empty() || rest.starts_with("-x86_64"))
    }

    /// Whether this is the managers' word for an installation that is none of theirs.
    pub fn is_system(&self) -> bool {
        self.text.eq_ignore_ascii_case("system")
    }

    /// Returns the requirement if it is only numbers and dots.
    pub fn exact(&self) -> Option<&str> {
        let text = self.text.strip_prefix('v').unwrap_or(&self.text);
        (join(&numbers(text)) == text).then_some(text)
    }
}

impl Range {
    /// Parses comparisons that must all hold, such as `>= 3.9, != 3.9.7` or `18 - 20`.
    fn parse(text: &str) -> Option<Self> {
        let text = match text.split_once(" - ") {
            Some((low, high)) => format!(">={low} <={high}"),
            None => text.replace(',', " "),
        };
        let mut range = Self::default();
        let mut words = text.split_whitespace().peekable();
        words.peek()?;
        while let Some(word) = words.next() {
            let version = word.trim_start_matches(['<', '>', '=', '!', '~', '^']);
            let operator = word.strip_suffix(version)?;
            let version = if version.is_empty() {
                words.next()?
            } else {
                version
            };
            if !["*", "x"].contains(&version) {
                range.add(operator, &numbers(version))?;
            }
        }
        Some(range)
    }

    fn add(&mut self, operator: &str, version: &[u64]) -> Option<()> {
        let compare = |operator, it| VersionReq::parse(&format!("{operator}{}", join(it))).ok();
        match operator {
            "" | "==" | "===" => self.all.push(compare("=", version)?),
            "!=" => self.except.push(compare("=", version)?),
            "~=" => {
                self.all.push(compare(">=", version)?);
                self.all.push(compare("=", version.split_last()?.1)?);
            }
            _ => self.all.push(compare(operator, version)?),
        }
        Some(())
    }

    fn matches(&self, version: &Version) -> bool {
        self.all.iter().all(|it| it.matches(version))
            && !self.except.iter().any(|it| it.matches(version))
    }
}

/// Returns the version that `text` starts with. Missing numbers count as 0.
pub(super) fn parse_version(text: &str) -> Option<Version> {
    let numbers = numbers(text);
    let part = |index| numbers.get(index).copied().unwrap_or(0);
    Some(Version::new(*numbers.first()?, part(1), part(2)))
}

/// Returns the first version in a program's output or a file's name, such as `1.22.1` in
/// `go version go1.22.1 linux/amd64`.
pub(super) fn find_version(text: &str) -> Option<String> {
    let words = text.split(|c: char| !c.is_ascii_digit() && c != '.');
    let mut versions = words.map(numbers).filter(|it| !it.is_empty());
    // A lone number may be a part of a name, or of an escape sequence.
    let dotted = versions.clone().find(|it| it.len() > 1);
    dotted.or_else(|| versions.next()).map(|it| join(&it))
}

/// Returns up to three dotted numbers from the start of `text`, after an optional `v`.
fn numbers(text: &str) -> Vec<u64> {
    let text = text.strip_prefix('v').unwrap_or(text);
    let mut parts = text.split(|c: char| !c.is_ascii_digit() && c != '.');
    let dotted = parts.next().unwrap_or_default().split('.');
    dotted.map_while(|it| it.parse().ok()).take(3).collect()
}

fn join(numbers: &[u64]) -> String {
    Vec::from_iter(numbers.iter().map(u64::to_string)).join(".")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Option<Requirement> {
        Requirement::parse(text, &[("lts/iron".into(), "20".into())].into())
    }

    /// Each row has a requirement, a version that meets it, and one that does not.
    #[test]
    fn ranges() {
        for (text, good, bad) in [
            ("20", "20.20.2", "22.0.0"),
            ("v20.1.0", "20.1.0", "20.1.1"),
            ("3.1", "3.1.4", "3.12.1"),
            ("20.x", "20.3.0", "21.0.0"),
            ("lts/Iron", "20.3.0", "22.0.0"),
            ("^18.17.0 || >= 20.5", "20.20.2", "19.0.0"),
            (">=18 <21", "20.1.0", "21.0.0"),
            ("18 - 20", "20.9.0", "21.0.0"),
            ("~1.2", "1.2.9", "1.3.0"),
            (">=3.9, !=3.9.7,<4", "3.9.8", "3.9.7"),
            ("~=3.10", "3.13.0", "3.9.1"),
            ("~=3.10.2", "3.10.13", "3.11.0"),
            ("==3.12.*", "3.12.1", "3.13.0"),
            ("17.0.9-tem", "17.0.9", "17.0.10"),
            ("temurin-21.0.2+13", "21.0.2", "17.0.2"),
            ("cpython@3.12", "3.12.1", "3.11.0"),
            ("latest", "1.0.0", "unknown"),
        ] {
            let requirement = parse(text).expect(text);
            assert!(requirement.matches(good), "{text} {good}");
            assert!(!requirement.matches(bad), "{text} {bad}");
        }
    }

    #[test]
    fn names_match_directories() {
        let nightly = parse("nightly").unwrap();
        assert!(nightly.names("nightly-x86_64-unknown-linux-gnu"));
        assert!(!nightly.names("nightly-2025-01-01-x86_64-unknown-linux-gnu"));
        assert!(!nightly.matches("1.97.0"));
    }

    #[test]
    fn package_versions_may_lack_a_patch() {
        for text in [">=1.19.4", "1.19.8", "1.19"] {
            assert!(parse(text).unwrap().may_match("1.19"), "{text}");
        }
        assert!(!parse(">=1.21").unwrap().may_match("1.19"));
        assert!(!parse("20").unwrap().may_match("18.19.0"));
    }

    #[test]
    fn paths_and_commands_are_refused() {
        for text in [
            "../../x", "/opt/x", "..", "path:x", "$(id)", "1;id", "", ">=", "a b",
        ] {
            assert!(parse(text).is_none(), "{text}");
        }
    }
}
