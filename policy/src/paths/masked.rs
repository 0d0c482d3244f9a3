//! Decides which files are masked: the guest reads them with a placeholder for each secret value.
//!
//! Masking is about what the guest reads, so it adds to a path's disposition. A read-only, local or
//! held file can be masked too. A masked file that would otherwise be shared has the disposition
//! `mask`.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use super::pattern::{PatternError, Patterns};
use super::secret_files::{self, Format};
use super::{Disposition, FileRule, Kind};
use crate::Layer;

/// The compiled `mask` and `unmask` rules. Each source file has a group of its own, so that a `!`
/// pattern negates only the rules of its own file.
#[derive(Clone, Debug, Default)]
pub(super) struct MaskRules {
    /// The `mask` rules of the system policy, which no `unmask` rule lifts.
    system: Vec<Patterns>,
    mask: Vec<Patterns>,
    unmask: Vec<Patterns>,
    /// The files that masked symlinks lead to.
    pub(super) link_targets: HashMap<PathBuf, Format>,
    /// The name of the directory that the rules are for, such as `.docker`.
    top: PathBuf,
    is_top_in_git_dir: bool,
}

/// The result of matching the `mask` and `unmask` rules against a path and its parents.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct MaskScope {
    /// The index of the `mask` rule that applies.
    pub(super) rule: Option<usize>,
    is_system_rule: bool,
    pub(super) is_lifted: bool,
    /// The file's format, if the path is masked.
    pub(super) format: Option<Format>,
}

impl MaskRules {
    /// Compiles the `mask` and `unmask` rules among `rules`.
    pub(super) fn new(rules: &[FileRule]) -> Result<Self, PatternError> {
        let compile = |is_wanted: &dyn Fn(&FileRule) -> bool| {
            let wanted = || rules.iter().enumerate().filter(|(_, rule)| is_wanted(rule));
            let source = |rule: &FileRule| (rule.origin.layer, rule.origin.file.clone());
            let sources: BTreeSet<_> = wanted().map(|(_, rule)| source(rule)).collect();
            let groups = sources.into_iter().map(|group| {
                let members = wanted().filter(|(_, rule)| source(rule) == group);
                Patterns::new(members.map(|(index, rule)| (index, rule.pattern.as_str())))
            });
            groups.collect::<Result<Vec<_>, _>>()
        };
        let masks = |rule: &FileRule| rule.disposition == Disposition::Mask;
        Ok(Self {
            system: compile(&|rule| masks(rule) && rule.origin.layer == Layer::Machine)?,
            mask: compile(&|rule| masks(rule) && rule.origin.layer != Layer::Machine)?,
            unmask: compile(&|rule| rule.disposition == Disposition::Unmask)?,
            ..Self::default()
        })
    }

    /// Sets the absolute path of the directory that the rules are for.
    pub(super) fn set_top(&mut self, dir: &Path) {
        self.top = dir.file_name().unwrap_or_default().into();
        self.is_top_in_git_dir = dir.iter().any(|name| name == ".git");
    }

    /// Computes the scope of `path` from that of its parent directory.
    pub(super) fn step(
        &self,
        parent: MaskScope,
        path: &Path,
        kind: Kind,
        in_git_dir: bool,
    ) -> MaskScope {
        let matching = |groups: &[Patterns]| {
            let mut groups = groups.iter();
            groups.find_map(|group| group.matching(path, kind != Kind::File))
        };
        let system_rule = matching(&self.system);
        let mut scope = MaskScope {
            rule: system_rule.or(parent.rule).or_else(|| matching(&self.mask)),
            is_system_rule: parent.is_system_rule || system_rule.is_some(),
            is_lifted: parent.is_lifted || matching(&self.unmask).is_some(),
            format: None,
        };
        if kind == Kind::Directory || (scope.is_lifted && !scope.is_system_rule) {
            return scope;
        }
        let in_git_dir = in_git_dir || self.is_top_in_git_dir;
        // Users choose the names of branches, and git's objects are not text. The default names
        // count elsewhere in a git directory, or making a directory into one would lift the mask.
        let is_beneath = |dir: &str| in_git_dir && path.iter().any(|name| name == dir);
        let by_name = in_git_dir.then(|| secret_files::in_git_dir(path)).flatten();
        let by_name = by_name
            .or_else(|| secret_files::by_default(&self.top, path).filter(|_| !is_beneath("refs")))
            .or_else(|| {
                let by_rule = scope.rule.filter(|_| !is_beneath(".git"));
                by_rule.map(|_| secret_files::by_extension(path))
            });
        // Through such a link, the host would write its secrets to a name that is not masked.
        let is_detour = kind == Kind::Symlink
            && (secret_files::is_secret_dir(path, in_git_dir)
                || secret_files::is_secret_template(path));
        scope.format = by_name
            .or_else(|| self.link_targets.get(path).copied())
            .or(is_detour.then_some(Format::Opaque));
        scope
    }
}
