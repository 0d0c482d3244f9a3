//! Formats a held change (a guest's write that waits for `belljar apply`) as a unified diff that is
//! safe to print.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, Instant};

use belljar_policy::paths::Kind;
use rustix::io::Errno;
use similar::{Algorithm, DiffOp, DiffTag};

use super::{Change, Held};
use crate::common::disk::{RootDir, Version, is_errno};
use crate::error::Context;
use crate::{Error, Result};

/// The content of a larger file is not shown.
pub(crate) const MAX_SHOWN_BYTES: u64 = 8 << 20;
const CONTEXT_LINES: usize = 3;
/// After this long, the search for the shortest diff gives up and returns a longer, still correct
/// one.
const DIFF_TIMEOUT: Duration = Duration::from_secs(1);

/// The kind of a line in a patch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LineKind {
    /// A line about the file as a whole.
    Header,
    /// The `@@` line that opens a hunk.
    Hunk,
    /// A line that is the same on both sides.
    Context,
    /// A line that only the host's file has.
    Removed,
    /// A line that only the held file has.
    Added,
}

/// One line of a patch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Line {
    /// The kind of line.
    pub kind: LineKind,
    /// The whole line without its line feed. Characters that would affect a terminal are escaped,
    /// except tabs and the CR of a CR LF.
    pub text: String,
}

/// What applying one change would do to the host's file, in git's format.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Patch {
    /// The lines, headers first.
    pub lines: Vec<Line>,
    /// Whether the content is left out, because one side is binary, unreadable or over 8 MiB.
    pub binary: bool,
}

/// A file before or after a change.
pub(crate) struct PatchSide {
    /// The type and the permissions.
    pub(crate) mode: u32,
    /// `None` if it is too large or unreadable.
    pub(crate) content: Option<Vec<u8>>,
}

impl Patch {
    /// Compares two versions of the file at `path`, either of which may be missing. Content with a
    /// NUL byte counts as binary, unless `is_text` is true.
    pub(crate) fn between(
        path: &Path,
        old: Option<PatchSide>,
        new: Option<PatchSide>,
        is_text: bool,
    ) -> Self {
        let mut patch = Self::default();
        let name = printable(path.strip_prefix("/").unwrap_or(path));
        let mut header = |text| patch.push(LineKind::Header, text);
        header(format!("diff --git a/{name} b/{name}"));
        match [&old, &new].map(|side| side.as_ref().map(|side| side.mode)) {
            [None, Some(mode)] => header(format!("new file mode {mode:06o}")),
            [Some(mode), None] => header(format!("deleted file mode {mode:06o}")),
            [Some(old), Some(new)] if old != new => {
                header(format!("old mode {old:06o}"));
                header(format!("new mode {new:06o}"));
            }
            _ => {}
        }
        let label = |side: &Option<_>, prefix| match side {
            Some(_) => format!("{prefix}/{name}"),
            None => "/dev/null".into(),
        };
        let from = label(&old, 'a');
        let to = label(&new, 'b');
        let text = |side: Option<PatchSide>| {
            let content = side.map_or(Some(Vec::new()), |side| side.content);
            content.filter(|bytes| is_text || !bytes.contains(&0))
        };
        let (Some(old), Some(new)) = (text(old), text(new)) else {
            header(format!("Binary files {from} and {to} differ"));
            patch.binary = true;
            return patch;
        };
        if old != new {
            header(format!("--- {from}"));
            header(format!("+++ {to}"));
        }

        let [old, new] =
            [&old, &new].map(|text| text.split_inclusive(|&b| b == b'\n').collect::<Vec<_>>());
        let deadline = Some(Instant::now() + DIFF_TIMEOUT);
        let ops = similar::capture_diff_slices_deadline(Algorithm::Myers, &old, &new, deadline);
        for hunk in similar::group_diff_ops(ops, CONTEXT_LINES) {
            patch.push_hunk(&hunk, &old, &new);
        }
        patch
    }

    /// Returns the number of lines of this kind.
    pub fn count(&self, kind: LineKind) -> usize {
        self.lines.iter().filter(|line| line.kind == kind).count()
    }

    fn push(&mut self, kind: LineKind, text: String) {
        self.lines.push(Line { kind, text });
    }

    /// Appends lines of a file, escaped and prefixed with `sign`. Tabs and the CR of a CR LF stay
    /// as they are. A last line without a newline is followed by git's marker for that.
    fn push_content(&mut self, kind: LineKind, sign: char, lines: &[&[u8]]) {
        for line in lines {
            let (body, end) = match line {
                [body @ .., b'\r', b'\n'] => (body, "\r"),
                [body @ .., b'\n'] => (body, ""),
                body => (*body, ""),
            };
            self.push(kind, format!("{sign}{}{end}", escape(body, |c| c == '\t')));
            if !line.ends_with(b"\n") {
                self.push(LineKind::Context, r"\ No newline at end of file".into());
            }
        }
    }

    /// Appends one hunk with its `@@` header. `old` and `new` are all the lines of the two files.
    fn push_hunk(&mut self, ops: &[DiffOp], old: &[&[u8]], new: &[&[u8]]) {
        let range = |side: fn(&DiffOp) -> std::ops::Range<usize>| {
            let count: usize = ops.iter().map(|op| side(op).len()).sum();
            let first = ops.iter().map(side).find(|range| !range.is_empty());
            format!("{},{count}", first.map_or(0, |range| range.start + 1))
        };
        let header = format!(
            "@@ -{} +{} @@",
            range(DiffOp::old_range),
            range(DiffOp::new_range)
        );
        self.push(LineKind::Hunk, header);
        for (tag, in_old, in_new) in ops.iter().map(DiffOp::as_tag_tuple) {
            let old = old.get(in_old).unwrap_or_default();
            let new = new.get(in_new).unwrap_or_default();
            if tag == DiffTag::Equal {
                self.push_content(LineKind::Context, ' ', old);
            } else {
                self.push_content(LineKind::Removed, '-', old);
                self.push_content(LineKind::Added, '+', new);
            }
        }
    }
}

/// Returns whether `c` moves the cursor, reorders text or is invisible, and so could hide a change.
fn is_deceptive(c: char) -> bool {
    let separates_lines = matches!(c, '\u{2028}' | '\u{2029}');
    // These have Unicode's `Default_Ignorable_Code_Point` property, as all direction marks do.
    let is_invisible = matches!(
        c,
        '\u{ad}'
            | '\u{34f}'
            | '\u{61c}'
            | '\u{115f}'..='\u{1160}'
            | '\u{17b4}'..='\u{17b5}'
            | '\u{180b}'..='\u{180f}'
            | '\u{200b}'..='\u{200f}'
            | '\u{202a}'..='\u{202e}'
            | '\u{2060}'..='\u{206f}'
            | '\u{3164}'
            | '\u{fe00}'..='\u{fe0f}'
            | '\u{feff}'
            | '\u{ffa0}'
            | '\u{fff0}'..='\u{fff8}'
            | '\u{1bca0}'..='\u{1bca3}'
            | '\u{1d173}'..='\u{1d17a}'
            | '\u{e0000}'..='\u{e0fff}'
    );
    c.is_control() || separates_lines || is_invisible
}

/// Escapes invalid UTF-8 and deceptive characters, except those for which `keep` returns true.
fn escape(bytes: &[u8], keep: impl Fn(char) -> bool) -> String {
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            if is_deceptive(c) && !keep(c) {
                text.extend(c.escape_default());
            } else {
                text.push(c);
            }
        }
        text.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    text
}

/// Formats a path that a guest may have chosen as one line of plain text.
fn printable(path: &Path) -> String {
    escape(path.as_os_str().as_bytes(), |_| false)
}

/// Returns the content of one side of a change, or `None` if it is too large or unreadable. A
/// directory or a missing file has empty content, and a symlink's content is its target.
fn read_side(
    root: &RootDir,
    path: &Path,
    version: Option<&Version>,
) -> io::Result<Option<Vec<u8>>> {
    match version {
        Some(version) if version.is_regular() => match root.read(path, MAX_SHOWN_BYTES) {
            Err(error) if is_errno(&error, Errno::FBIG) || is_errno(&error, Errno::ACCESS) => {
                Ok(None)
            }
            other => other.map(Some),
        },
        Some(version) if version.kind() == Kind::Symlink => {
            Ok(Some(root.read_link(path)?.as_os_str().as_bytes().into()))
        }
        _ => Ok(Some(Vec::new())),
    }
}

impl Held {
    /// Returns the patch for a change that [`show`](Self::show) returned. Fails if the guest has
    /// since changed content that the patch would show, unless the change is a merge. A file that
    /// the host may run is shown as text even if it contains NUL.
    pub fn patch(&self, change: &Change) -> Result<Patch> {
        let tree = self.tree(change.role)?;
        let record = &change.record;
        let path = &record.path;
        let host = record.host.as_ref();
        let held = record.held.as_ref();
        let old = read_side(&tree.view.host, path, host).context("read", &tree.absolute(path))?;
        let new = match &record.merged {
            Some(merged) => Some(merged.clone()),
            None => {
                let new = tree.with_read_access(path, |root| read_side(root, path, held));
                let new = new.context("read the held", &change.path)?;
                // The content that is shown must be the version that `apply` checks.
                if let (Some(text), Some(held)) = (&new, held.filter(|held| !held.is_dir()))
                    && !held.has_content(text)
                {
                    let path = change.path.clone();
                    return Err(Error::ChangedSinceShown { path });
                }
                new
            }
        };

        let (old, new) = match record.masked.clone() {
            Some(shown) => (shown.old, shown.new.or(new)),
            None => (old, new),
        };

        let mode = |version: &Version| match version.kind() {
            Kind::Symlink => libc::S_IFLNK,
            _ => version.mode,
        };
        let old_mode = host.map(mode);
        let new_mode = match record.merged {
            Some(_) => record.merged_mode.or(old_mode).or(held.map(mode)),
            None => held.map(mode),
        };
        let side = |mode: Option<u32>, content| mode.map(|mode| PatchSide { mode, content });
        // A NUL byte normally marks a binary file. But a shell still runs a script that contains
        // one, so a file that the host may run, such as a git hook, is shown anyway.
        let is_guarded = tree.view.rules.scope(path, change.kind).guard().is_some();
        Ok(Patch::between(
            &change.path,
            side(old_mode, old),
            side(new_mode, new),
            is_guarded,
        ))
    }
}
