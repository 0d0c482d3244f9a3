//! Loads `names.toml`, the list of the names that are held, local or named by default, and looks
//! paths up in it.

use std::borrow::Cow;
use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::LazyLock;

use serde::Deserialize;

use super::fold::Fold;
use super::{Kind, Reason};

/// Why the summary names a file that has reached the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[doc(hidden)]
pub enum Mention {
    /// Coding agents follow it.
    Instructions,
    /// It changes what git runs or shows.
    GitView,
    /// An everyday command runs it.
    RunByTools,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    hold: Vec<Entry<Reason>>,
    local: Vec<Entry<Reason>>,
    name: Vec<Entry<Mention>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry<R> {
    reason: R,
    #[expect(dead_code, reason = "it is for the list's readers, and must be there")]
    why: String,
    names: Vec<String>,
}

struct Pattern<R> {
    /// The names of the pattern's path, last first.
    names: Vec<String>,
    matches_files: bool,
    reason: R,
}

/// Patterns, indexed by their last name.
struct Table<R> {
    by_name: HashMap<Vec<u8>, Vec<Pattern<R>>>,
    /// The patterns whose last name has a `*`.
    globs: Vec<Pattern<R>>,
}

struct Tables {
    hold: Table<Reason>,
    local: Table<Reason>,
    /// The directories on the way to a `hold` or `local` pattern: `a` and `a/b` for `a/b/c`.
    parents: Table<()>,
    name: Table<Mention>,
}

static TABLES: LazyLock<Tables> = LazyLock::new(|| {
    let file: File = toml::from_str(include_str!("names.toml")).expect("the tests load this list");
    let mut parents = Table::new(&[]);
    for pattern in file.hold.iter().chain(&file.local).flat_map(|it| &it.names) {
        for (end, _) in pattern.trim_end_matches('/').match_indices('/') {
            parents.add(&pattern[..end], ());
        }
    }
    Tables {
        hold: Table::new(&file.hold),
        local: Table::new(&file.local),
        parents,
        name: Table::new(&file.name),
    }
});

/// Returns whether `name` matches `glob`, in which `*` is the only special character.
fn is_match(glob: &str, name: &[u8]) -> bool {
    // Nearly every name fails at one of its ends, and this runs for each name in each request.
    let may_match = |of_glob: Option<&u8>, of_name| of_glob == Some(&b'*') || of_glob == of_name;
    may_match(glob.as_bytes().first(), name.first())
        && may_match(glob.as_bytes().last(), name.last())
        && fast_glob::glob_match(glob, name)
}

impl<R: Copy> Table<R> {
    fn new(entries: &[Entry<R>]) -> Self {
        let mut table = Self {
            by_name: HashMap::new(),
            globs: Vec::new(),
        };
        for entry in entries {
            for pattern in &entry.names {
                table.add(pattern, entry.reason);
            }
        }
        table
    }

    fn add(&mut self, pattern: &str, reason: R) {
        let names = pattern.trim_end_matches('/').rsplit('/');
        let pattern = Pattern {
            names: names.map(String::from).collect(),
            matches_files: !pattern.ends_with('/'),
            reason,
        };
        let last = &pattern.names[0];
        if last.contains('*') {
            self.globs.push(pattern);
        } else {
            let same_name = self.by_name.entry(last.clone().into()).or_default();
            same_name.push(pattern);
        }
    }

    /// Returns the patterns whose last name matches `name`, which is folded.
    fn ending_in<'a>(&'a self, name: &'a [u8]) -> impl Iterator<Item = &'a Pattern<R>> {
        let globs = self.globs.iter().filter(|it| is_match(&it.names[0], name));
        self.by_name.get(name).into_iter().flatten().chain(globs)
    }

    /// Returns the reason of a pattern that matches the end of `path`.
    fn find(&self, path: FullPath, kind: Kind, fold: Fold) -> Option<R> {
        let name = fold.name(path.relative.file_name()?.as_bytes());
        let found = self.ending_in(&name).find(|pattern| {
            let mut parents = path.names_upwards(fold).skip(1);
            let mut wanted = pattern.names.iter().skip(1);
            (pattern.matches_files || kind != Kind::File)
                && wanted.all(|glob| parents.next().is_some_and(|name| is_match(glob, &name)))
        });
        found.map(|pattern| pattern.reason)
    }
}

/// A path in a shared directory. A pattern such as `.github/hooks` may start above that directory.
#[derive(Clone, Copy)]
pub(super) struct FullPath<'a> {
    /// The shared directory, or the empty path if it is unknown.
    pub(super) top: &'a Path,
    pub(super) relative: &'a Path,
}

impl<'a> FullPath<'a> {
    fn new(relative: &'a Path) -> Self {
        let top = Path::new("");
        Self { top, relative }
    }

    fn names_upwards(self, fold: Fold) -> impl Iterator<Item = Cow<'a, [u8]>> {
        let names = self.relative.iter().rev().chain(self.top.iter().rev());
        names.map(move |name| fold.name(name.as_bytes()))
    }

    /// Returns why the list holds this path itself.
    pub(super) fn held(self, kind: Kind) -> Option<Reason> {
        TABLES.hold.find(self, kind, Fold::Case)
    }

    /// Returns why the list makes this path itself local. A wrong match would keep the guest's work
    /// from the host without a word, so names are folded no further than `fold`.
    pub(super) fn local(self, kind: Kind, fold: Fold) -> Option<Reason> {
        TABLES.local.find(self, kind, fold)
    }

    /// Returns whether a held or local pattern has this path as a parent directory.
    pub(super) fn is_parent_of_listed(self) -> bool {
        let found = TABLES.parents.find(self, Kind::Directory, Fold::Case);
        found.is_some()
    }
}

/// Returns why a file at `path` is held by name, apart from git's own files. Its parents' names are
/// not looked up.
#[doc(hidden)]
pub fn held_by_name(path: &Path) -> Option<Reason> {
    FullPath::new(path).held(Kind::File)
}

/// Returns whether a directory at `path` is local by name. Its parents' names are not looked up.
#[doc(hidden)]
pub fn is_local_by_name(path: &Path) -> bool {
    let found = FullPath::new(path).local(Kind::Directory, Fold::Normalization);
    found.is_some()
}

/// Like [`is_local_by_name`], for caches of compiled code alone.
#[doc(hidden)]
pub fn is_cache_by_name(path: &Path) -> bool {
    FullPath::new(path).local(Kind::Directory, Fold::Normalization) == Some(Reason::Cache)
}

/// Returns whether, in some directory, an entry called `name` is held or is the parent of a listed
/// path.
#[doc(hidden)]
pub fn may_be_guarded(name: &OsStr) -> bool {
    let name = Fold::Case.name(name.as_bytes());
    TABLES.hold.ending_in(&name).next().is_some()
        || TABLES.parents.ending_in(&name).next().is_some()
}

/// Returns every name without a `*` for which [`may_be_guarded`] is true.
#[doc(hidden)]
pub fn guarded_names() -> impl Iterator<Item = &'static OsStr> {
    let parents = TABLES.parents.by_name.keys();
    let names = TABLES.hold.by_name.keys().chain(parents);
    names.map(|name| OsStr::from_bytes(name))
}

/// Returns the held paths beneath a directory called `name`, such as `hooks` for `.github`. Leaves
/// out those with a `*`.
#[doc(hidden)]
pub fn guarded_beneath(name: &OsStr) -> Vec<String> {
    let name = Fold::Case.name(name.as_bytes());
    let mut paths = Vec::new();
    for pattern in TABLES.hold.by_name.values().flatten() {
        if let [rest @ .., first] = &pattern.names[..]
            && first.as_bytes() == &*name
            && !rest.is_empty()
        {
            let names: Vec<&str> = rest.iter().rev().map(String::as_str).collect();
            paths.push(names.join("/"));
        }
    }
    paths
}

/// Returns why the summary names the file at `path`, and the path to name, which may be a parent.
#[doc(hidden)]
pub fn mention(path: &Path) -> Option<(Mention, &Path)> {
    path.ancestors().find_map(|ancestor| {
        let found = TABLES
            .name
            .find(FullPath::new(ancestor), Kind::File, Fold::Case)?;
        Some((found, ancestor))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::paths::{Disposition, PathRules};

    /// Each name is written so that it can match, and has the effect of its table at any depth.
    #[test]
    fn every_entry_applies() {
        let file: File = toml::from_str(include_str!("names.toml")).unwrap();
        let rules = PathRules::new(&[], false).unwrap();
        let example = |pattern: &String| {
            assert_eq!(Fold::Case.text(pattern), *pattern);
            assert!(!pattern.contains(['?', '[', '{', '!', '\\']), "{pattern}");
            Path::new("a").join(pattern.trim_end_matches('/').replace('*', "x"))
        };
        for (entries, disposition) in [
            (&file.hold, Disposition::Hold),
            (&file.local, Disposition::Local),
        ] {
            for entry in entries {
                for pattern in &entry.names {
                    let found = rules.decide(&example(pattern), pattern.ends_with('/'));
                    let expected = (disposition, Some(entry.reason));
                    assert_eq!((found.disposition, found.reason), expected, "{pattern}");
                }
            }
        }
        for entry in &file.name {
            for path in entry.names.iter().map(example) {
                assert_eq!(mention(&path), Some((entry.reason, &*path)));
                assert_eq!(rules.scope(&path, Kind::File).guard(), None, "{path:?}");
            }
        }
    }
}
