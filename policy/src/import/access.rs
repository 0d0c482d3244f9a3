//! Turns rules about the host's paths into gitignore patterns for the workspace.
//!
//! The other tools say what may be read and written, and let a narrower rule reopen part of a
//! wider one. Here what may not be read becomes `hide`, what may not be written `readonly`, and a
//! reopened path a `!pattern`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::Outcome;
use super::host_path::{HostPath, exact_pattern};
use super::reader::{Field, Reader};
use crate::paths::Disposition;
use crate::{At, Error};

/// Deeper than any real path, and shallow enough to recurse over.
const MAX_DEPTH: usize = 100;

/// How a closed path and an open one beneath it combine.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Overlap {
    NarrowerWins,
    DenyWins,
}

/// Where one kind of access, reading or writing, is open and closed.
pub(super) struct Access {
    closed_as: Disposition,
    overlap: Overlap,
    /// Whether access is open where nothing else speaks, and the key that says so.
    default: At<bool>,
    root: Tree,
    /// Nothing reopens what a wildcard closes.
    globs: Vec<At<String>>,
}

#[derive(Default)]
struct Tree {
    open: Option<At<bool>>,
    children: BTreeMap<PathBuf, Tree>,
}

impl Access {
    pub fn reading(default: At<bool>, overlap: Overlap) -> Self {
        Self {
            closed_as: Disposition::Hide,
            overlap,
            default,
            root: Tree::default(),
            globs: Vec::new(),
        }
    }

    pub fn writing(default: At<bool>, overlap: Overlap) -> Self {
        Self {
            closed_as: Disposition::Readonly,
            ..Self::reading(default, overlap)
        }
    }

    fn result(&self, open: bool) -> &'static str {
        match (self.closed_as, open) {
            (Disposition::Hide, true) => "visible",
            (Disposition::Hide, false) => "hidden",
            (_, true) => "writable",
            (_, false) => "read-only",
        }
    }

    /// Opens or closes a path without a report. Of two rules for one path, the closing one wins.
    pub fn set(&mut self, path: &Path, open: At<bool>) {
        let names = path.iter().skip(1).take(MAX_DEPTH);
        let tree = names.fold(&mut self.root, |tree, name| {
            tree.children.entry(name.into()).or_default()
        });
        if tree.open.as_ref().is_none_or(|earlier| earlier.value) {
            tree.open = Some(open);
        }
    }

    /// Carries over a grant. Symlinks are not followed: a guest may have planted them.
    pub fn open(&mut self, reader: &mut Reader<'_>, field: &Field<'_>, path: &HostPath) {
        let Some(path) = path
            .as_literal()
            .filter(|path| path.iter().count() < MAX_DEPTH)
        else {
            return reader.dropped(
                field,
                "a grant with a wildcard is not carried over: name its directory",
            );
        };
        let (workspace, result) = (reader.context.workspace, self.result(true));
        self.set(path, field.at(true));
        if path.starts_with(workspace) {
            reader.carried(field, format!("{result} in the workspace"));
        } else if workspace.starts_with(path) {
            let result = format!(
                "the workspace is {result}; the rest of this path is outside the VM (share it with -v)"
            );
            reader.note(field, Outcome::CarriedOver, true, result);
        } else if ["/tmp", "/var/tmp"]
            .iter()
            .any(|scratch| path == Path::new(scratch))
        {
            reader.holds(field, "the guest has its own");
        } else {
            reader.dropped(field, "this path is outside the VM: share it with -v");
        }
    }

    /// Carries over a restriction, under the path as written and as its symlinks resolve.
    pub fn close(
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
        let forms = path
            .spelled_out()
            .ok_or_else(|| reader.unenforceable(field, "write each `**` between slashes"))?;
        let mut starts = vec![
            path.literal.clone(),
            (reader.context.resolve_links)(&path.literal),
        ];
        starts.dedup();
        let mut reaches_workspace = false;
        for literal in starts {
            if path.glob.is_empty() {
                reaches_workspace |=
                    literal.starts_with(workspace) || workspace.starts_with(&literal);
                self.set(&literal, field.at(false));
                continue;
            }
            // Web frameworks have directories that are really named `[id]`.
            if path.glob.iter().all(|name| !name.contains(['*', '?'])) {
                self.set(&literal.join(path.glob.join("/")), field.at(false));
            }
            for form in &forms {
                let patterns = HostPath {
                    literal: literal.clone(),
                    glob: form.glob.clone(),
                }
                .glob_patterns(workspace);
                reaches_workspace |= !patterns.is_empty();
                self.globs
                    .extend(patterns.into_iter().map(|pattern| field.at(pattern)));
            }
        }
        if reaches_workspace {
            reader.carried(field, format!("{} in the workspace", self.result(false)));
        } else {
            reader.holds(field, "this path is outside the VM anyway");
        }
        Ok(())
    }

    /// Writes the patterns into the document. `field` gets the warning if all is closed.
    pub fn finish(self, reader: &mut Reader<'_>, field: &Field<'_>) {
        let empty = Tree::default();
        let mut tree = &self.root;
        let mut state = self.step(
            State {
                open: &self.default,
                is_final: false,
            },
            tree,
        );
        for name in reader.context.workspace.iter().skip(1) {
            tree = tree.children.get(Path::new(name)).unwrap_or(&empty);
            state = self.step(state, tree);
        }
        let mut patterns = Vec::new();
        self.emit(tree, state, "", &mut patterns);
        if !state.open.value && !self.opens_beneath(tree, state) {
            let mut field = field.clone();
            field.name = "(the file as a whole)".into();
            reader.note(
                &field,
                Outcome::CarriedOver,
                true,
                format!("all of the workspace is {}", self.result(false)),
            );
        }
        for pattern in patterns.into_iter().chain(self.globs.iter().cloned()) {
            reader.document.files.add(self.closed_as, pattern);
        }
    }

    fn step<'t>(&self, above: State<'t>, tree: &'t Tree) -> State<'t> {
        match &tree.open {
            Some(open) if !above.is_final => State {
                open,
                is_final: !open.value && self.overlap == Overlap::DenyWins,
            },
            _ => above,
        }
    }

    fn opens_beneath(&self, tree: &Tree, state: State<'_>) -> bool {
        tree.children.values().any(|child| {
            let state = self.step(state, child);
            state.open.value || self.opens_beneath(child, state)
        })
    }

    /// The patterns for what is inside the directory `at`, which no earlier pattern matches.
    fn emit(&self, tree: &Tree, state: State<'_>, at: &str, patterns: &mut Vec<At<String>>) {
        let placed = |state: State<'_>, value| At {
            value,
            span: state.open.span.clone(),
        };
        if !state.open.value {
            patterns.push(placed(state, format!("{at}/*")));
        }
        for (name, child) in &tree.children {
            let (inner, path) = (
                self.step(state, child),
                format!("{at}{}", exact_pattern(name)),
            );
            if inner.open.value || self.opens_beneath(child, inner) {
                // As in git, a path can be taken back only if its directory is.
                if !state.open.value {
                    patterns.push(placed(inner, format!("!{path}")));
                }
                self.emit(child, inner, &path, patterns);
            } else if state.open.value {
                patterns.push(placed(inner, path));
            }
        }
    }
}

#[derive(Clone, Copy)]
struct State<'t> {
    open: &'t At<bool>,
    /// Closed, and nothing beneath can reopen it.
    is_final: bool,
}
