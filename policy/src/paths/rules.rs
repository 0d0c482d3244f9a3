//! Combines the user's rules, the defaults and what guarded files point at into one decision.

use std::collections::{BTreeSet, HashSet};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::defaults::{self, Place, Reason, SCRATCH_PREFIX};
use super::pattern::{self, PatternError, Patterns};
use super::{Disposition, FileRule, Kind};
use crate::Layer;

/// Decides the disposition of every path beneath one directory.
///
/// A rule covers all that is beneath what it matches. Of the rules that cover a path the strictest
/// wins: `hide`, `readonly`, `local`, `hold`. `share` only lifts the defaults.
#[derive(Clone, Debug, Default)]
pub struct PathRules {
    rules: Vec<FileRule>,
    /// One for each disposition and source, so that a `!` takes back only its own source's rules.
    groups: Vec<Patterns>,
    /// Where a symlink would lead round a rule.
    detours: Option<Patterns>,
    defaults: bool,
    review: bool,
    followed: HashSet<PathBuf>,
    followed_ways: HashSet<PathBuf>,
    git_dirs: HashSet<PathBuf>,
    followed_bytes: usize,
}

/// What reading a guarded file shows about another path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[doc(hidden)]
pub enum Followed {
    /// The host runs or reads it as it would the guarded file.
    Target,
    /// The host passes through it, so it must not become a symlink.
    Way,
    /// It is a git directory, whatever its name.
    GitDir,
}

/// A path's disposition, and where that comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PathDecision<'a> {
    /// The disposition.
    pub disposition: Disposition,
    /// The rule that gave it, if one did.
    pub rule: Option<&'a FileRule>,
    /// The default that gave it, if one did.
    pub reason: Option<Reason>,
}

/// All that a path passes on to its children, so that a listing decides each in one step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[doc(hidden)]
pub struct Scope {
    place: Place,
    held: Option<Reason>,
    followed: bool,
    packages: bool,
    scratch: bool,
    rule: Option<usize>,
}

impl Scope {
    /// Whether the path is a git directory or lies in one.
    pub fn in_git_dir(&self) -> bool {
        self.place.in_git()
    }

    /// Why the defaults hold the path, whether or not a rule overrides them.
    pub fn guard(&self) -> Option<Reason> {
        self.held.or(self.followed.then_some(Reason::Followed))
    }
}

impl PathRules {
    /// Compiles `rules` on top of the defaults. With `review`, what would be shared is held.
    ///
    /// [`PathRules::default`] has no defaults either: it shares everything.
    pub fn new(rules: &[FileRule], review: bool) -> Result<Self, PatternError> {
        let key = |rule: &FileRule| {
            (
                rule.disposition.strictness(),
                rule.origin.layer,
                rule.origin.file.clone(),
            )
        };
        let keys: BTreeSet<_> = rules.iter().map(key).collect();
        let groups = keys.into_iter().map(|wanted| {
            let members = rules.iter().enumerate().filter(|(_, r)| key(r) == wanted);
            Patterns::new(members.map(|(index, rule)| (index, rule.pattern.as_str())))
        });
        let groups = groups.collect::<Result<_, _>>()?;
        let ways: BTreeSet<String> = rules
            .iter()
            .filter(|rule| rule.disposition != Disposition::Share)
            .flat_map(|rule| pattern::ways_to(&rule.pattern))
            .collect();
        let detours = (!ways.is_empty())
            .then(|| Patterns::new(ways.iter().map(|way| (0, way.as_str()))))
            .transpose()?;
        Ok(Self {
            rules: rules.to_vec(),
            groups,
            detours,
            defaults: true,
            review,
            ..Self::default()
        })
    }

    /// Extends the defaults to a path that a guarded file points at. Nothing takes that back.
    pub fn follow(&mut self, path: &Path, what: Followed) {
        match what {
            Followed::Target => self.followed.insert(path.into()),
            Followed::GitDir => self.git_dirs.insert(path.into()),
            Followed::Way => false,
        };
        for way in path.ancestors() {
            if !self.followed_ways.insert(way.into()) {
                break;
            }
            self.followed_bytes += size_of::<PathBuf>() + way.as_os_str().len();
        }
    }

    /// About how much memory the followed paths take.
    pub fn followed_bytes(&self) -> usize {
        self.followed_bytes
    }

    /// Whether `path` is followed, or lies on the way to one that is.
    pub fn leads_to_followed(&self, path: &Path) -> bool {
        self.followed_ways.contains(path)
    }

    /// Decides for a file or directory, given by its path from the workspace.
    pub fn decide(&self, path: &Path, is_dir: bool) -> PathDecision<'_> {
        let kind = if is_dir { Kind::Directory } else { Kind::File };
        self.decision(self.scope(path, kind))
    }

    /// The scope of `path`, from the workspace down.
    pub fn scope(&self, path: &Path, kind: Kind) -> Scope {
        let mut so_far = PathBuf::new();
        let mut scope = Scope {
            followed: self.followed.contains(&so_far),
            ..Scope::default()
        };
        if self.git_dirs.contains(&so_far) {
            scope.place = Place::GitTop;
        }
        let mut names = path.iter().filter(|name| *name != ".").peekable();
        while let Some(name) = names.next() {
            so_far.push(name);
            let last = names.peek().is_none();
            scope = self.step(scope, &so_far, if last { kind } else { Kind::Directory });
        }
        scope
    }

    /// The scope of `path`, given that of its directory.
    pub fn step(&self, parent: Scope, path: &Path, kind: Kind) -> Scope {
        let mut scope = parent;
        let matched = self
            .groups
            .iter()
            .rev()
            .find_map(|group| group.matching(path, kind != Kind::File));
        if self.strictness(matched) > self.strictness(parent.rule) {
            scope.rule = matched;
        }
        if !self.defaults {
            return scope;
        }

        let name = path.file_name().unwrap_or_default().as_bytes();
        (scope.place, scope.held) = defaults::step(parent.place, parent.held, name, kind);
        if kind == Kind::Directory && !scope.in_git_dir() && self.git_dirs.contains(path) {
            scope.place = Place::GitTop;
        }
        scope.followed |= self.followed.contains(path);
        if kind == Kind::Symlink && scope.held.is_none() && self.is_on_a_way(path) {
            scope.held = Some(Reason::Detour);
        }
        scope.packages |= defaults::is_packages(name, kind)
            && !scope.in_git_dir()
            && !self.lifts_packages(path, matched);
        scope.scratch |= name
            .get(..SCRATCH_PREFIX.len())
            .is_some_and(|start| start.eq_ignore_ascii_case(SCRATCH_PREFIX.as_bytes()));
        scope
    }

    /// Decides for the path that `scope` belongs to.
    pub fn decision(&self, scope: Scope) -> PathDecision<'_> {
        let rule = scope.rule.and_then(|index| self.rules.get(index));
        let by_default = |disposition, reason| PathDecision {
            disposition,
            rule: None,
            reason: Some(reason),
        };
        let by_rule = |disposition| PathDecision {
            disposition,
            rule,
            reason: None,
        };
        let ruled = rule.map(|rule| rule.disposition);
        match (ruled, scope.guard()) {
            _ if scope.scratch => by_default(Disposition::Hide, Reason::Scratch),
            (
                Some(strict @ (Disposition::Hide | Disposition::Readonly | Disposition::Local)),
                _,
            ) => by_rule(strict),
            _ if scope.packages => by_default(Disposition::Local, Reason::Packages),
            (Some(Disposition::Hold), _) => by_rule(Disposition::Hold),
            // A detour leads round a rule, and `share` lifts no rule.
            (None, Some(reason)) | (_, Some(reason @ Reason::Detour)) => {
                by_default(Disposition::Hold, reason)
            }
            _ if self.review => by_default(Disposition::Hold, Reason::Review),
            _ => by_rule(Disposition::Share),
        }
    }

    fn strictness(&self, rule: Option<usize>) -> Option<u8> {
        Some(self.rules.get(rule?)?.disposition.strictness())
    }

    /// A project's `hold` may be untrusted, and would let an `apply` land what otherwise never does.
    fn lifts_packages(&self, path: &Path, matched: Option<usize>) -> bool {
        let rule = |index: Option<usize>| self.rules.get(index?);
        let is_shared = |dir: &Path| {
            let mut rules = self
                .groups
                .iter()
                .filter_map(|group| rule(group.matching(dir, true)));
            dir.file_name().is_some() && rules.any(|rule| rule.disposition == Disposition::Share)
        };
        rule(matched).is_some_and(|rule| rule.origin.layer != Layer::Project)
            || path.ancestors().any(is_shared)
    }

    fn is_on_a_way(&self, path: &Path) -> bool {
        let ruled = |ways: &Patterns| ways.matching(path, true).is_some();
        self.followed_ways.contains(path) || self.detours.as_ref().is_some_and(ruled)
    }
}
