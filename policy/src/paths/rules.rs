//! Combines the policy's file rules, the defaults, and the paths that guarded files refer to.
//!
//! A path's disposition says what happens to the guest's reads and writes of it. A guarded file is
//! one that a host program might run, such as a git hook. The defaults hold writes to it, which
//! means that they reach the host only through `belljar apply`. A followed path is one that a
//! guarded file refers to, such as a symlink's target, and it is protected in the same way.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::defaults::{self, DirContext, Reason, SCRATCH_PREFIX};
use super::fold::{Fold, is_short_name};
use super::masked::{MaskRules, MaskScope};
use super::names::FullPath;
use super::pattern::{self, PatternError, Patterns};
use super::{Disposition, FileRule, Format, Kind};
use crate::Layer;

/// Decides the disposition of every path beneath one directory.
///
/// A rule applies to the paths that it matches and to everything beneath them. If several rules
/// apply, the strictest wins, in this order: `hide`, `readonly`, `local`, `hold`. A `share` rule
/// overrides only the defaults.
#[derive(Clone, Debug, Default)]
pub struct PathRules {
    rules: Vec<FileRule>,
    /// One group for each disposition and source file, with the strictest last. So a `!` pattern
    /// negates only rules from its own file.
    groups: Vec<Patterns>,
    /// The parent directories of the rules' patterns. A symlink there would bypass a rule.
    rule_parents: Option<Patterns>,
    masks: MaskRules,
    /// Whether belljar's defaults apply. False only for [`PathRules::default`].
    use_defaults: bool,
    /// Whether every path that would be shared is held instead.
    review: bool,
    /// The paths that were added as [`Followed::Target`].
    followed: HashSet<PathBuf>,
    /// Every path given to [`PathRules::follow`], and all of its ancestors.
    followed_ancestors: HashSet<PathBuf>,
    /// The paths that were added as [`Followed::GitDir`].
    git_dirs: HashSet<PathBuf>,
    /// The directories that are local because of a marker in them, such as `pyvenv.cfg`.
    environments: BTreeSet<PathBuf>,
    /// Whether git tracks a path that has a local name. One that is missing here is like its parent.
    tracked: BTreeMap<PathBuf, bool>,
    followed_bytes: usize,
    /// Which spellings are one name. The compiled patterns and the sets of paths are folded.
    fold: Fold,
    /// The directory that the rules are for, if it is known.
    top: PathBuf,
}

/// The role of a path that a guarded file refers to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[doc(hidden)]
pub enum Followed {
    /// The host runs or reads the path as it would the guarded file.
    Target,
    /// The host resolves another path through this one, so it must not become a symlink.
    Way,
    /// The path is a git directory, whatever its name.
    GitDir,
    /// A masked symlink leads to the path, which is masked in its place.
    Masked(Format),
}

/// A path's disposition, with the rule or default that caused it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PathDecision<'a> {
    /// The disposition.
    pub disposition: Disposition,
    /// The rule that set the disposition, if a rule did.
    pub rule: Option<&'a FileRule>,
    /// The default that set the disposition, if a default did.
    pub reason: Option<Reason>,
}

/// The state that a path's children inherit from it. With a directory's scope, each entry is
/// decided in one [`PathRules::step`], without a walk from the workspace's root.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[doc(hidden)]
pub struct Scope {
    context: DirContext,
    /// Why the defaults hold the path.
    held: Option<Reason>,
    /// Whether the path is, or is beneath, the target of a guarded file.
    followed: bool,
    /// Why the defaults make the path local.
    local: Option<Reason>,
    /// Whether the path is held instead of local, because git tracks it or the files around it.
    is_tracked: bool,
    /// Why the defaults hide the path, whatever the rules say.
    hidden: Option<Reason>,
    /// The index of the strictest rule that applies.
    rule: Option<usize>,
    mask: MaskScope,
}

impl Scope {
    /// Returns the file's format if the path is masked, whatever its disposition.
    pub fn mask(&self) -> Option<Format> {
        self.mask.format
    }

    /// Returns whether an `unmask` rule covers the path.
    pub fn is_unmasked(&self) -> bool {
        self.mask.is_lifted
    }

    /// Returns whether the path is a git directory or is inside one.
    pub fn in_git_dir(&self) -> bool {
        self.context.in_git()
    }

    /// Returns whether the defaults make the path local, or would if git did not track it.
    pub fn has_local_name(&self) -> bool {
        self.local.is_some()
    }

    /// Returns why the defaults hold the path, whether or not a rule overrides them.
    pub fn guard(&self) -> Option<Reason> {
        self.held
            .or(self.followed.then_some(Reason::Followed))
            .or(self.is_tracked.then_some(Reason::Tracked))
    }
}

impl PathRules {
    /// Compiles `rules` on top of the defaults. With `review`, every path that would be shared is
    /// held instead.
    ///
    /// [`PathRules::default`] has neither rules nor defaults, so it shares everything.
    pub fn new(rules: &[FileRule], review: bool) -> Result<Self, PatternError> {
        Self::compile(rules, review, Fold::default())
    }

    fn compile(written: &[FileRule], review: bool, fold: Fold) -> Result<Self, PatternError> {
        let folded = written.iter().map(|rule| FileRule {
            pattern: fold.text(&rule.pattern).into(),
            ..rule.clone()
        });
        let rules = &folded.collect::<Vec<_>>();
        let group_key = |rule: &FileRule| {
            (
                rule.disposition.strictness(),
                rule.origin.layer,
                rule.origin.file.clone(),
            )
        };
        let is_about_writes =
            |rule: &FileRule| !matches!(rule.disposition, Disposition::Mask | Disposition::Unmask);
        let keys: BTreeSet<_> = rules.iter().map(group_key).collect();
        let mut groups = Vec::new();
        for key in keys {
            let members = rules
                .iter()
                .enumerate()
                .filter(|(_, rule)| is_about_writes(rule) && group_key(rule) == key);
            groups.push(Patterns::new(
                members.map(|(index, rule)| (index, rule.pattern.as_str())),
            )?);
        }

        let parents: BTreeSet<String> = rules
            .iter()
            .filter(|rule| !matches!(rule.disposition, Disposition::Share | Disposition::Unmask))
            .flat_map(|rule| pattern::parent_patterns(&rule.pattern))
            .collect();
        let rule_parents = if parents.is_empty() {
            None
        } else {
            Some(Patterns::new(
                parents.iter().map(|parent| (0, parent.as_str())),
            )?)
        };

        Ok(Self {
            rules: written.to_vec(),
            groups,
            rule_parents,
            masks: MaskRules::new(rules)?,
            use_defaults: true,
            review,
            fold,
            ..Self::default()
        })
    }

    /// Says which directory the rules are for, so that `.github/hooks` is held in `.github` too.
    pub fn set_top(&mut self, dir: &Path) {
        self.top = dir.into();
        self.masks.set_top(dir);
    }

    /// Returns whether [`Self::ignore_case`] has been called.
    pub fn ignores_case(&self) -> bool {
        self.fold == Fold::Case
    }

    /// Makes every rule match all the spellings that a case-insensitive file system takes for one
    /// name. Does nothing to [`PathRules::default`].
    pub fn ignore_case(&mut self) -> Result<(), PatternError> {
        if !self.use_defaults {
            return Ok(());
        }
        let fold = |path: &PathBuf| Fold::Case.path(path).into_owned();
        let link_targets = std::mem::take(&mut self.masks.link_targets);
        *self = Self {
            followed: self.followed.iter().map(fold).collect(),
            followed_ancestors: self.followed_ancestors.iter().map(fold).collect(),
            git_dirs: self.git_dirs.iter().map(fold).collect(),
            environments: self.environments.iter().map(fold).collect(),
            tracked: self
                .tracked
                .iter()
                .map(|(path, &is)| (fold(path), is))
                .collect(),
            followed_bytes: self.followed_bytes,
            top: self.top.clone(),
            ..Self::compile(&self.rules, self.review, Fold::Case)?
        };
        self.masks.set_top(&self.top);
        self.masks.link_targets = link_targets
            .iter()
            .map(|(path, &format)| (fold(path), format))
            .collect();
        Ok(())
    }

    /// Says whether the directory `path` is an environment, which is local by default.
    pub fn set_environment(&mut self, path: &Path, is_environment: bool) {
        let path = self.fold.path(path);
        let bytes = size_of::<PathBuf>() + path.as_os_str().len();
        if is_environment && self.environments.insert(path.to_path_buf()) {
            self.followed_bytes += bytes;
        } else if !is_environment && self.environments.remove(&*path) {
            self.followed_bytes = self.followed_bytes.saturating_sub(bytes);
        }
    }

    /// Returns the environments at and beneath `dir`, relative to it.
    pub fn environments_in(&self, dir: &Path) -> Vec<PathBuf> {
        let dir = self.fold.path(dir);
        let from_dir = self.environments.range(dir.to_path_buf()..);
        let inside = from_dir.map_while(|path| path.strip_prefix(&dir).ok());
        inside.map(PathBuf::from).collect()
    }

    /// Says whether git tracks `path`, which is then held where it would be local by default. With
    /// `None`, it is like its parent. Returns the previous setting.
    pub fn set_tracked(&mut self, path: &Path, is_tracked: Option<bool>) -> Option<bool> {
        let path = self.fold.path(path);
        match is_tracked {
            Some(is_tracked) => self.tracked.insert(path.into_owned(), is_tracked),
            None => self.tracked.remove(&*path),
        }
    }

    /// Keeps `path` local in a tracked directory, unless it is set as tracked itself.
    pub fn keep_local(&mut self, path: &Path) {
        let path = self.fold.path(path).into_owned();
        self.tracked.entry(path).or_insert(false);
    }

    /// Returns the settings of [`Self::set_tracked`] at and beneath `dir`, relative to it.
    pub fn tracked_in(&self, dir: &Path) -> Vec<(PathBuf, bool)> {
        let dir = self.fold.path(dir);
        let from_dir = self.tracked.range(dir.to_path_buf()..);
        from_dir
            .map_while(|(path, &is)| Some((path.strip_prefix(&dir).ok()?.into(), is)))
            .collect()
    }

    /// Extends the defaults to a path that a guarded file refers to. This cannot be undone. The
    /// path's ancestors are recorded too, so that a symlink in place of one is held.
    pub fn follow(&mut self, path: &Path, role: Followed) {
        let path = &*self.fold.path(path);
        match role {
            Followed::Target => self.followed.insert(path.into()),
            Followed::GitDir => self.git_dirs.insert(path.into()),
            Followed::Way => false,
            Followed::Masked(format) => self
                .masks
                .link_targets
                .insert(path.into(), format)
                .is_none(),
        };
        for ancestor in path.ancestors() {
            if !self.followed_ancestors.insert(ancestor.into()) {
                break;
            }
            self.followed_bytes += size_of::<PathBuf>() + ancestor.as_os_str().len();
        }
    }

    /// Returns roughly how much memory the paths given to [`Self::follow`] use.
    pub fn followed_bytes(&self) -> usize {
        self.followed_bytes
    }

    /// Returns whether `path` was given to [`Self::follow`], or is an ancestor of such a path.
    pub fn leads_to_followed(&self, path: &Path) -> bool {
        self.followed_ancestors.contains(&*self.fold.path(path))
    }

    /// Returns the decision for a file or directory. `path` is relative to the workspace. For a
    /// symlink, use [`Self::scope`] and [`Self::decision`] instead.
    pub fn decide(&self, path: &Path, is_dir: bool) -> PathDecision<'_> {
        let kind = if is_dir { Kind::Directory } else { Kind::File };
        self.decision(self.scope(path, kind))
    }

    /// Computes the scope of `path` by walking down from the workspace's root.
    pub fn scope(&self, path: &Path, kind: Kind) -> Scope {
        let mut prefix = PathBuf::new();
        let mut scope = Scope {
            followed: self.followed.contains(&prefix),
            ..Scope::default()
        };
        if self.git_dirs.contains(&prefix) {
            scope.context = DirContext::GitRoot;
        }
        let mut names = path.iter().filter(|name| *name != ".").peekable();
        while let Some(name) = names.next() {
            prefix.push(name);
            let last = names.peek().is_none();
            scope = self.step(scope, &prefix, if last { kind } else { Kind::Directory });
        }
        scope
    }

    /// Computes the scope of `path` from the scope of its parent directory. `path` is the whole
    /// path from the workspace's root, and not only the last name.
    pub fn step(&self, parent: Scope, path: &Path, kind: Kind) -> Scope {
        let path = &*self.fold.path(path);
        let mut scope = parent;
        let matched = self
            .groups
            .iter()
            .rev()
            .find_map(|group| group.matching(path, kind != Kind::File));
        if self.strictness(matched) > self.strictness(parent.rule) {
            scope.rule = matched;
        }
        if kind == Kind::File
            && let Some(inherited) = self.rule_of_database(path)
            && self.strictness(Some(inherited)) > self.strictness(scope.rule)
        {
            scope.rule = Some(inherited);
        }
        if !self.use_defaults {
            return scope;
        }

        let name = path.file_name().unwrap_or_default().as_bytes();
        let full_path = FullPath {
            top: &self.top,
            relative: path,
        };
        (scope.context, scope.held) =
            defaults::classify(parent.context, parent.held, full_path, kind, self.fold);
        if kind == Kind::Directory && !scope.in_git_dir() && self.git_dirs.contains(path) {
            scope.context = DirContext::GitRoot;
        }
        scope.mask = self
            .masks
            .step(parent.mask, path, kind, parent.in_git_dir());
        scope.followed |= self.followed.contains(path);
        if kind == Kind::Symlink
            && matches!(scope.held, None | Some(Reason::Redirect))
            && self.is_parent_of_protected_path(path)
        {
            scope.held = Some(Reason::SymlinkedParent);
        }
        if scope.local.is_none() && !scope.in_git_dir() {
            let is_environment = kind == Kind::Directory && self.environments.contains(path);
            scope.local = is_environment
                .then_some(Reason::Packages)
                .or_else(|| full_path.local(kind, self.fold))
                .filter(|_| !self.overrides_package_default(path, matched));
        }
        if scope.local.is_some() {
            // Python runs a new `.pyc` or `.pth` file although no tracked file refers to it.
            scope.is_tracked = self.tracked.get(path).copied().unwrap_or_else(|| {
                parent.is_tracked
                    && full_path.local(kind, self.fold) != Some(Reason::Cache)
                    && !name.ends_with(b".pth")
            });
        }
        let start = name.get(..SCRATCH_PREFIX.len());
        if start.is_some_and(|start| start.eq_ignore_ascii_case(SCRATCH_PREFIX.as_bytes())) {
            scope.hidden = Some(Reason::Scratch);
        } else if self.ignores_case() && is_short_name(name) {
            scope.hidden = Some(Reason::ShortName);
        }
        scope
    }

    /// Returns the decision for the path that `scope` belongs to.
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
        let from_rule = rule.map(|rule| rule.disposition);
        match (from_rule, scope.guard()) {
            _ if let Some(reason) = scope.hidden => by_default(Disposition::Hide, reason),
            (
                Some(strict @ (Disposition::Hide | Disposition::Readonly | Disposition::Local)),
                _,
            ) => by_rule(strict),
            _ if scope.is_tracked => by_default(Disposition::Hold, Reason::Tracked),
            _ if let Some(reason) = scope.local => by_default(Disposition::Local, reason),
            (Some(Disposition::Hold), _) => by_rule(Disposition::Hold),
            // A symlinked parent could bypass a rule, and `share` never overrides a rule.
            (None, Some(reason)) | (_, Some(reason @ Reason::SymlinkedParent)) => {
                by_default(Disposition::Hold, reason)
            }
            _ if self.review => by_default(Disposition::Hold, Reason::Review),
            _ if scope.mask().is_some() => PathDecision {
                disposition: Disposition::Mask,
                rule: scope.mask.rule.and_then(|index| self.rules.get(index)),
                reason: None,
            },
            _ => by_rule(Disposition::Share),
        }
    }

    /// If `path` is named like a side file of SQLite, returns the rule that restricts its database.
    fn rule_of_database(&self, path: &Path) -> Option<usize> {
        let database = super::database_of(path)?;
        let mut groups = self.groups.iter().rev();
        let index = groups.find_map(|group| group.matching(database, false))?;
        (self.rules.get(index)?.disposition != Disposition::Share).then_some(index)
    }

    /// Returns the strictness of the rule at index `rule`. No rule gives `None`, which compares
    /// below every rule.
    fn strictness(&self, rule: Option<usize>) -> Option<u8> {
        Some(self.rules.get(rule?)?.disposition.strictness())
    }

    /// Returns whether a rule overrides the `local` default of the package directory `path`, such
    /// as `node_modules`. That is so if `matched`, the rule for `path` itself, is not from the
    /// project's file, or if a `share` rule matches `path` or a parent.
    ///
    /// A project's `hold` rule does not override the default. The project may be untrusted, and
    /// `belljar apply` would then write files to the host that otherwise never reach it.
    fn overrides_package_default(&self, path: &Path, matched: Option<usize>) -> bool {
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

    /// Returns whether `path` is a parent directory of a followed path or of a rule's pattern.
    fn is_parent_of_protected_path(&self, path: &Path) -> bool {
        let matches = |parents: &Patterns| parents.matching(path, true).is_some();
        self.followed_ancestors.contains(path) || self.rule_parents.as_ref().is_some_and(matches)
    }
}
