//! Decides what happens when the guest reads or writes each workspace path. That is the path's
//! [`Disposition`], and it comes from the policy's file rules and from belljar's defaults.

mod defaults;
mod fold;
mod git_sequence;
mod masked;
mod names;
mod pattern;
mod rebase;
mod rules;
#[cfg(test)]
mod rules_test;
mod secret_files;
mod sqlite;

use std::fmt;

use serde::{Deserialize, Serialize};

pub use self::defaults::{Reason, SCRATCH_PREFIX};
pub use self::git_sequence::GIT_SEQUENCE_DIRS;
pub use self::names::{
    Mention, guarded_beneath, guarded_names, held_by_name, is_cache_by_name, is_local_by_name,
    may_be_guarded, mention,
};
pub use self::pattern::{PatternError, check_pattern, split_list};
pub use self::rules::{Followed, PathDecision, PathRules, Scope};
pub use self::secret_files::{Format, is_secret_template};
pub use self::sqlite::{SIDE_FILE_SUFFIXES, database_of};
use crate::Origin;

/// What happens to the guest's reads and writes of a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Disposition {
    /// The guest uses the host's file, and every write reaches the host at once.
    Share,
    /// Writes are kept for the next run in this directory, and never reach the host.
    Local,
    /// Writes wait for `belljar apply`.
    Hold,
    /// The guest reads the host's file, and writes fail.
    Readonly,
    /// The path is not visible, and cannot be created.
    Hide,
    /// The guest reads the file with placeholders for its secret values. Writes wait for
    /// `belljar apply`, unless the host's file has no such value.
    Mask,
    /// Lifts `mask`. Only a rule has this value, and never a path.
    Unmask,
}

impl Disposition {
    /// Returns the disposition's rank. Where rules overlap, the highest rank wins.
    fn strictness(self) -> u8 {
        match self {
            Self::Share | Self::Mask | Self::Unmask => 0,
            Self::Hold => 1,
            Self::Local => 2,
            Self::Readonly => 3,
            Self::Hide => 4,
        }
    }
}

impl fmt::Display for Disposition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Share => "share",
            Self::Local => "local",
            Self::Hold => "hold",
            Self::Readonly => "readonly",
            Self::Hide => "hide",
            Self::Mask => "mask",
            Self::Unmask => "unmask",
        })
    }
}

/// A gitignore pattern, and the disposition of the paths that it matches.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileRule {
    /// The pattern, relative to the workspace.
    pub pattern: String,
    /// The disposition of the matching paths.
    pub disposition: Disposition,
    /// Where the rule was written.
    pub origin: Origin,
}

impl FileRule {
    /// Returns the rule of a project in the directory `dir`, as a rule of the directory that `dir`
    /// is relative to.
    pub fn beneath(self, dir: &std::path::Path) -> Self {
        let escape = |c: char| match c {
            '\\' | '*' | '?' | '[' | ']' | '{' | '}' => format!("\\{c}"),
            char::REPLACEMENT_CHARACTER => "*".into(),
            _ => c.into(),
        };
        let dir: String = dir.to_string_lossy().chars().map(escape).collect();
        let (negation, body) = match self.pattern.strip_prefix('!') {
            Some(body) => ("!", body),
            None => ("", &*self.pattern),
        };
        let is_anchored = body.trim_end_matches('/').contains('/');
        let body = body.trim_start_matches("./").trim_start_matches('/');
        let depth = if is_anchored { "" } else { "**/" };
        let pattern = format!("{negation}/{dir}/{depth}{body}");
        Self { pattern, ..self }
    }

    /// Returns whether the rule also applies in volumes outside the workspace. That is so if its
    /// pattern matches at any depth, unless it restricts everything, which means the workspace.
    pub fn applies_to_volumes(&self) -> bool {
        let pattern = self.pattern.trim_start_matches('!').trim_end_matches('/');
        let is_anchored = pattern.contains('/') && !pattern.starts_with("**/");
        let is_everything = pattern.chars().all(|c| c == '*' || c == '/');
        !is_anchored && (!is_everything || self.disposition == Disposition::Share)
    }
}

/// The file type of a path, in as much detail as the rules need.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// A regular file, or anything else that is not a directory or a symlink.
    File,
    /// A directory.
    Directory,
    /// A symbolic link. It can point at a directory, so rules for directories match it too.
    Symlink,
}
