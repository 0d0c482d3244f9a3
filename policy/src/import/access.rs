//! Converts rules about host paths into gitignore patterns for the workspace.
//!
//! The sandbox tools whose files are imported list the paths that may be read and written, and let
//! a rule for a subdirectory override the rule for its parent. A path that may not be read becomes
//! a `hide` pattern, a path that may not be written becomes a `readonly` pattern, and an allowed
//! path inside a denied one becomes a `!pattern`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::Outcome;
use super::host_path::{HostPath, exact_pattern};
use super::reader::{Field, Reader};
use crate::paths::Disposition;
use crate::{At, Error};

/// The maximum number of components in a path. It exceeds any real path, and bounds the recursion.
const MAX_DEPTH: usize = 100;

/// Which rule wins when an allowed path is beneath a denied path.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Overlap {
    NarrowerWins,
    DenyWins,
}

/// The host paths on which one kind of access, reading or writing, is allowed and denied.
pub(super) struct AccessRules {
    /// The kind of file rule that a denied path gets: `Hide` for reads, and `Readonly` for writes.
    denied_as: Disposition,
    overlap: Overlap,
    /// Whether access is allowed where no rule matches, with the position of the key that says so.
    default: At<bool>,
    /// The rules for paths without wildcards, starting at `/`.
    root: PathTree,
    /// The denied patterns that have wildcards. No allow rule overrides them.
    denied_globs: Vec<At<String>>,
}

/// A trie of path components.
#[derive(Default)]
struct PathTree {
    /// The rule for exactly this path, if there is one.
    allowed: Option<At<bool>>,
    children: BTreeMap<PathBuf, PathTree>,
}

impl AccessRules {
    /// Creates empty rules for reading, in which a denied path is hidden.
    pub fn for_reads(default: At<bool>, overlap: Overlap) -> Self {
        Self {
            denied_as: Disposition::Hide,
            overlap,
            default,
            root: PathTree::default(),
            denied_globs: Vec::new(),
        }
    }

    /// Creates empty rules for writing, in which a denied path is read-only.
    pub fn for_writes(default: At<bool>, overlap: Overlap) -> Self {
        Self {
            denied_as: Disposition::Readonly,
            ..Self::for_reads(default, overlap)
        }
    }

    /// Returns the report's word for a path that is allowed or denied.
    fn describe(&self, allowed: bool) -> &'static str {
        match (self.denied_as, allowed) {
            (Disposition::Hide, true) => "visible",
            (Disposition::Hide, false) => "hidden",
            (_, true) => "writable",
            (_, false) => "read-only",
        }
    }

    /// Allows or denies the absolute `path`, and adds nothing to the import's report. If one path
    /// is both allowed and denied, the deny wins. Components beyond [`MAX_DEPTH`] are ignored.
    pub fn set(&mut self, path: &Path, allowed: At<bool>) {
        let names = path.iter().skip(1).take(MAX_DEPTH);
        let tree = names.fold(&mut self.root, |tree, name| {
            tree.children.entry(name.into()).or_default()
        });
        if tree.allowed.as_ref().is_none_or(|earlier| earlier.value) {
            tree.allowed = Some(allowed);
        }
    }

    /// Allows `path`, and adds the effect to the import's report. A path that has a wildcard or is
    /// too deep is not allowed, and is reported as dropped. Symlinks are not followed, because a
    /// guest may have created them.
    pub fn allow(&mut self, reader: &mut Reader<'_>, field: &Field<'_>, path: &HostPath) {
        let literal = path
            .as_literal()
            .filter(|path| path.iter().count() < MAX_DEPTH);
        let Some(path) = literal else {
            return reader.report_dropped(
                field,
                "a grant with a wildcard is not carried over: name its directory",
            );
        };

        let workspace = reader.context.workspace;
        let result = self.describe(true);
        self.set(path, field.at(true));
        if path.starts_with(workspace) {
            reader.report_carried_over(field, format!("{result} in the workspace"));
        } else if workspace.starts_with(path) {
            let result = format!(
                "the workspace is {result}; the rest of this path is outside the VM (share it with -v)"
            );
            reader.report_outcome(field, Outcome::CarriedOver, true, result);
        } else if ["/tmp", "/var/tmp"]
            .iter()
            .any(|temp_dir| path == Path::new(temp_dir))
        {
            reader.report_already_true(field, "the guest has its own");
        } else {
            reader.report_dropped(field, "this path is outside the VM: share it with -v");
        }
    }

    /// Denies `path`, both as written and with its symlinks resolved, and reports the result. Fails
    /// if the path is too deep or its wildcards cannot be converted.
    pub fn deny(
        &mut self,
        reader: &mut Reader<'_>,
        field: &Field<'_>,
        path: &HostPath,
    ) -> Result<(), Error> {
        let workspace = reader.context.workspace;
        if path.literal.iter().count() + path.glob.len() > MAX_DEPTH {
            return Err(reader.error(
                field,
                format_args!("the path is over {MAX_DEPTH} levels deep"),
            ));
        }
        let expansions = path
            .expand_double_stars()
            .ok_or_else(|| reader.unenforceable_error(field, "write each `**` between slashes"))?;
        let mut prefixes = vec![
            path.literal.clone(),
            (reader.context.resolve_links)(&path.literal),
        ];
        prefixes.dedup();

        let mut reaches_workspace = false;
        for literal in prefixes {
            if path.glob.is_empty() {
                reaches_workspace |=
                    literal.starts_with(workspace) || workspace.starts_with(&literal);
                self.set(&literal, field.at(false));
                continue;
            }
            // Web frameworks have directories that are literally named `[id]`, so deny that name
            // too.
            if path.glob.iter().all(|name| !name.contains(['*', '?'])) {
                self.set(&literal.join(path.glob.join("/")), field.at(false));
            }
            for expansion in &expansions {
                let patterns = HostPath {
                    literal: literal.clone(),
                    glob: expansion.glob.clone(),
                }
                .glob_patterns(workspace);
                reaches_workspace |= !patterns.is_empty();
                self.denied_globs
                    .extend(patterns.into_iter().map(|pattern| field.at(pattern)));
            }
        }

        if reaches_workspace {
            reader.report_carried_over(field, format!("{} in the workspace", self.describe(false)));
        } else {
            reader.report_already_true(field, "this path is outside the VM anyway");
        }
        Ok(())
    }

    /// Converts the rules to workspace patterns, and adds those to the reader's document. If the
    /// whole workspace is denied, reports a warning at `field`.
    pub fn finish(self, reader: &mut Reader<'_>, field: &Field<'_>) {
        // Walk down from `/` to the workspace.
        let empty = PathTree::default();
        let mut tree = &self.root;
        let mut state = self.child_state(
            State {
                allowed: &self.default,
                is_final: false,
            },
            tree,
        );
        for name in reader.context.workspace.iter().skip(1) {
            tree = tree.children.get(Path::new(name)).unwrap_or(&empty);
            state = self.child_state(state, tree);
        }

        let mut patterns = Vec::new();
        self.write_patterns(tree, state, "", &mut patterns);
        if !state.allowed.value && !self.has_allowed_descendant(tree, state) {
            let mut field = field.clone();
            field.name = "(the file as a whole)".into();
            reader.report_outcome(
                &field,
                Outcome::CarriedOver,
                true,
                format!("all of the workspace is {}", self.describe(false)),
            );
        }
        for pattern in patterns
            .into_iter()
            .chain(self.denied_globs.iter().cloned())
        {
            reader.document.files.add(self.denied_as, pattern);
        }
    }

    /// Returns the state of the path at `tree`, given the state of its parent.
    fn child_state<'t>(&self, parent: State<'t>, tree: &'t PathTree) -> State<'t> {
        match &tree.allowed {
            Some(allowed) if !parent.is_final => State {
                allowed,
                is_final: !allowed.value && self.overlap == Overlap::DenyWins,
            },
            _ => parent,
        }
    }

    /// Returns whether access is allowed anywhere beneath the path at `tree`.
    fn has_allowed_descendant(&self, tree: &PathTree, state: State<'_>) -> bool {
        tree.children.values().any(|child| {
            let state = self.child_state(state, child);
            state.allowed.value || self.has_allowed_descendant(child, state)
        })
    }

    /// Appends the patterns for everything beneath `directory`, recursively. `directory` is an
    /// anchored pattern (empty for the workspace), and `tree` and `state` are its rules and its
    /// access. The patterns already in the list must leave `directory` itself unmatched.
    fn write_patterns(
        &self,
        tree: &PathTree,
        state: State<'_>,
        directory: &str,
        patterns: &mut Vec<At<String>>,
    ) {
        let with_position = |state: State<'_>, value| At {
            value,
            span: state.allowed.span.clone(),
        };
        if !state.allowed.value {
            patterns.push(with_position(state, format!("{directory}/*")));
        }
        for (name, child) in &tree.children {
            let child_state = self.child_state(state, child);
            let path = format!("{directory}{}", exact_pattern(name));
            if child_state.allowed.value || self.has_allowed_descendant(child, child_state) {
                // As in git, a path can be re-included only if its parent directory is.
                if !state.allowed.value {
                    patterns.push(with_position(child_state, format!("!{path}")));
                }
                self.write_patterns(child, child_state, &path, patterns);
            } else if state.allowed.value {
                patterns.push(with_position(child_state, path));
            }
        }
    }
}

/// The access that applies to a path, from its own rule or from its nearest ancestor's.
#[derive(Clone, Copy)]
struct State<'t> {
    allowed: &'t At<bool>,
    /// Whether the path is denied, and no rule beneath it can override that.
    is_final: bool,
}
