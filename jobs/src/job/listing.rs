//! Parses git's lists of a job's changed files and commits. A guest printed them, so they are
//! untrusted.

#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic
)]

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use belljar_sandbox::policy::paths::{Disposition, PathRules};

use super::manifest::{ACTION, parse_object_id, truncated_text};
use super::{ChangedFile, Changes, Commit, Result};
use crate::step::StepError;

const MAX_LISTED_FILES: usize = 2000;
pub(super) const MAX_LISTED_COMMITS: usize = 200;

/// Parses the output of `git diff-tree -z --raw --numstat`, whose fields end with a NUL.
///
/// First come two fields for each file: `:MODES IDS STATUS` and the path. Then comes one more field
/// for each file, in the same order: `ADDED<tab>REMOVED<tab>PATH`.
///
/// The totals count every file, but the list has a limit: see [`Changes::files`].
pub(super) fn parse_changed_files(listing: &[u8]) -> Result<Changes> {
    let default_rules =
        PathRules::new(&[], false).map_err(|error| StepError::failed(ACTION, error))?;
    let mut changes = Changes::default();
    // Maps a file's position in the listing to its index in `changes.files`, which may skip files.
    let mut indexes = HashMap::new();
    let mut numstat_position = 0;

    let mut fields = listing.split(|&byte| byte == 0);
    while let Some(field) = fields.next() {
        if field.is_empty() {
            break;
        }
        if field.starts_with(b":") {
            let path = fields.next().unwrap_or_default();
            let runs_on_host = could_run_on_host(&default_rules, path);
            // Such files have a higher limit, so that a job cannot hide one behind many others.
            let limit = if runs_on_host {
                2 * MAX_LISTED_FILES
            } else {
                MAX_LISTED_FILES
            };
            if changes.files.len() < limit {
                indexes.insert(changes.file_count, changes.files.len());
                changes.files.push(ChangedFile {
                    path: truncated_text(path),
                    change: match field.last() {
                        Some(b'A') => "added",
                        Some(b'D') => "deleted",
                        _ => "modified",
                    },
                    added: None,
                    removed: None,
                    runs_on_host,
                    position: changes.file_count,
                });
            }
            changes.file_count += 1;
            continue;
        }

        let mut columns = field.splitn(3, |&byte| byte == b'\t');
        let added = columns.next().and_then(parse_line_count);
        let removed = columns.next().and_then(parse_line_count);
        changes.added = changes.added.saturating_add(added.unwrap_or(0));
        changes.removed = changes.removed.saturating_add(removed.unwrap_or(0));
        if let Some(&index) = indexes.get(&numstat_position)
            && let Some(file) = changes.files.get_mut(index)
        {
            file.added = added;
            file.removed = removed;
        }
        numstat_position += 1;
    }
    Ok(changes)
}

/// Returns whether a host program could run the file at `path` automatically. Those are the files
/// whose writes belljar's default rules hold for the user's review.
fn could_run_on_host(default_rules: &PathRules, path: &[u8]) -> bool {
    // A path this long cannot be created on the host, and would take too long to match.
    if path.len() > libc::PATH_MAX as usize {
        return true;
    }
    let path = Path::new(OsStr::from_bytes(path));
    default_rules.decide(path, false).disposition == Disposition::Hold
}

/// Parses a count of lines from `--numstat`. Returns `None` for a binary file, whose count git
/// prints as `-`.
fn parse_line_count(digits: &[u8]) -> Option<u64> {
    str::from_utf8(digits).ok()?.parse().ok()
}

/// Parses the first [`MAX_LISTED_COMMITS`] lines, of the form `ID SUBJECT`. Skips a line of any
/// other form.
pub(super) fn parse_commits(log: &[u8]) -> Vec<Commit> {
    let parse_line = |line: &[u8]| {
        let mut parts = line.splitn(2, |&byte| byte == b' ');
        Some(Commit {
            id: parse_object_id(parts.next()?).ok()?,
            subject: truncated_text(parts.next()?),
        })
    };
    let lines = log.split(|&byte| byte == b'\n');
    lines
        .take(MAX_LISTED_COMMITS)
        .filter_map(parse_line)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::manifest::MAX_TEXT_BYTES;

    /// Each file gets its line counts, even if its name looks like another field.
    #[test]
    fn line_counts_with_odd_names() {
        let listing = b":0 0 a b A\0:odd\tname\0:0 0 a b M\0.envrc\0:0 0 a b D\0b.png\0\
            3\t0\t:odd\tname\x001\t2\t.envrc\0-\t-\tb.png\0";
        let changes = parse_changed_files(listing).unwrap();
        let files = changes.files.iter();
        let files: Vec<_> = files
            .map(|file| (&*file.path, file.change, file.added, file.runs_on_host))
            .collect();
        assert_eq!(
            files,
            [
                (":odd\tname", "added", Some(3), false),
                (".envrc", "modified", Some(1), true),
                ("b.png", "deleted", None, false),
            ]
        );
        assert_eq!((changes.added, changes.removed), (4, 2));
    }

    #[test]
    fn long_listing_is_counted_and_cut() {
        let changes = parse_changed_files(&b":A\0x\0".repeat(3 * MAX_LISTED_FILES)).unwrap();
        assert_eq!(changes.file_count, 3 * MAX_LISTED_FILES);
        assert_eq!(changes.files.len(), MAX_LISTED_FILES);
    }

    /// A file that the host could run is listed, however many other files come before it.
    #[test]
    fn risky_file_is_always_listed() {
        let deep = format!(":A\0{}.envrc\0", "d/".repeat(MAX_TEXT_BYTES));
        let changes =
            parse_changed_files((":A\0x\0".repeat(3 * MAX_LISTED_FILES) + &deep).as_bytes())
                .unwrap();
        assert!(changes.files.last().unwrap().runs_on_host);
    }
}
