//! Renders `report.html`: one page with no scripts or external resources.
//!
//! The template is `templates/report.html`. It escapes all text for HTML, and calls the formatting
//! functions in this file.

#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic
)]

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use askama::Template;
use belljar_sandbox::printable;
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};

use super::output::{Line, Tail};
use super::result_dir::PATCH;
use super::{ChangedFile, Outcome, Status};

/// How much of the patch is read for the page.
const MAX_PATCH_BYTES: u64 = 4 << 20;
const MAX_LINES_PER_FILE: usize = 400;
const MAX_TOTAL_LINES: usize = 8000;
const MAX_LINE_BYTES: usize = 500;
/// If the diffs have more lines than this in total, they start collapsed.
const MAX_EXPANDED_LINES: usize = 300;
const MAX_COLLECTED_SHOWN: usize = 200;

#[derive(Template)]
#[template(path = "report.html")]
struct Report<'a> {
    outcome: &'a Outcome,
    log: Vec<Line>,
    dropped_lines: u64,
    files: Vec<(&'a ChangedFile, Diff)>,
    expand_diffs: bool,
}

/// One file's part of the patch.
#[derive(Debug, Default, PartialEq)]
struct Diff {
    /// The CSS class and the text of each line.
    lines: Vec<(&'static str, String)>,
    /// False if any line was left out or truncated.
    is_complete: bool,
}

/// Returns the HTML page. The patch is read from the result directory `dir`.
pub(super) fn render(outcome: &Outcome, tail: &Tail, dir: &Path) -> io::Result<String> {
    let mut files = Vec::new();
    if let Some(changes) = &outcome.changes {
        let mut patch = Vec::new();
        File::open(dir.join(PATCH))?
            .take(MAX_PATCH_BYTES)
            .read_to_end(&mut patch)?;
        let is_complete = (patch.len() as u64) < MAX_PATCH_BYTES;
        let diffs = split_patch(&String::from_utf8_lossy(&patch), is_complete);
        files = pair_with_diffs(&changes.files, diffs);
    }
    let line_count: usize = files.iter().map(|(_, diff)| diff.lines.len()).sum();
    let report = Report {
        outcome,
        log: tail.lines(),
        dropped_lines: tail.dropped(),
        files,
        expand_diffs: line_count <= MAX_EXPANDED_LINES,
    };
    report.render().map_err(io::Error::other)
}

/// Gives each file its diff. A file that comes after the part of the patch that was read gets an
/// empty, incomplete one.
fn pair_with_diffs(files: &[ChangedFile], mut diffs: Vec<Diff>) -> Vec<(&ChangedFile, Diff)> {
    let mut pairs = Vec::new();
    for file in files {
        let diff = diffs.get_mut(file.position).map(std::mem::take);
        pairs.push((file, diff.unwrap_or_default()));
    }
    pairs
}

/// Splits a patch into one diff for each file. `is_complete` is false if `patch` was truncated.
///
/// Lines beyond the limits for one file or for the whole page are left out, and long lines are cut.
/// A diff that has lost anything is marked as incomplete.
fn split_patch(patch: &str, is_complete: bool) -> Vec<Diff> {
    let mut diffs = Vec::new();
    let mut header = "";
    let mut in_hunk = false;
    let mut lines_left = MAX_TOTAL_LINES;
    for line in patch.lines() {
        if line.starts_with("diff --git ") {
            // A file that became a link has two parts, under the same header.
            if line != header {
                diffs.push(Diff {
                    lines: Vec::new(),
                    is_complete: true,
                });
            }
            header = line;
            in_hunk = false;
            continue;
        }
        in_hunk |= line.starts_with("@@");
        let Some(class) = line_class(line, in_hunk) else {
            continue;
        };
        let Some(diff) = diffs.last_mut() else { break };
        if lines_left == 0 || diff.lines.len() == MAX_LINES_PER_FILE {
            diff.is_complete = false;
            continue;
        }

        let (start, rest) = line.split_at(line.floor_char_boundary(MAX_LINE_BYTES));
        if rest.is_empty() {
            diff.lines.push((class, line.into()));
        } else {
            diff.lines.push((class, format!("{start}…")));
            diff.is_complete = false;
        }
        lines_left -= 1;
    }
    if let Some(last) = diffs.last_mut() {
        last.is_complete &= is_complete;
    }
    diffs
}

/// Returns the CSS class for a line of a patch, or `None` if the report leaves the line out.
fn line_class(line: &str, in_hunk: bool) -> Option<&'static str> {
    if !in_hunk {
        // Of a file's header, only a changed mode and the mode of a symbolic link are shown.
        let is_shown = line.starts_with("new mode ") || line.ends_with(" mode 120000");
        return is_shown.then_some("meta");
    }
    Some(match line.as_bytes().first() {
        Some(b'+') => "add",
        Some(b'-') => "del",
        Some(b' ') => "",
        _ => "meta",
    })
}

impl Report<'_> {
    /// Returns the CSS class that colours the job's status.
    fn status_class(&self) -> &'static str {
        match self.outcome.status {
            Status::Succeeded => "good",
            Status::Failed | Status::Error => "bad",
            Status::Unfinished | Status::TimedOut | Status::Interrupted => "warn",
        }
    }

    /// Returns how long the attempt has run, in whole seconds and at least one.
    fn duration(&self) -> String {
        let duration = self.outcome.updated.duration_since(self.outcome.started);
        format!("{:#}", SignedDuration::from_secs(duration.as_secs().max(1)))
    }

    /// Returns the command, quoted for a shell.
    fn command(&self) -> String {
        let words = self.outcome.command.iter().map(String::as_str);
        // Quoting fails only for a NUL, which the job's file cannot have in a command.
        shlex::try_join(words).unwrap_or_default()
    }

    /// Returns how many of the changed files a host program could run.
    fn runs_on_host_count(&self) -> usize {
        let files = self.files.iter();
        files.filter(|(file, _)| file.runs_on_host).count()
    }
}

/// Escapes characters that could reorder or hide text, such as direction marks. Keeps tabs and
/// newlines.
fn escape_invisible(text: &str) -> String {
    let pieces = text.split_inclusive(['\t', '\n']).map(|piece| {
        let (body, end) = piece.split_at(piece.trim_end_matches(['\t', '\n']).len());
        printable(body) + end
    });
    pieces.collect()
}

/// Percent-encodes `path` for use in a relative URL.
fn url_path(path: &str) -> String {
    let segments = path.split('/').map(|segment| {
        let encoded: String = url::form_urlencoded::byte_serialize(segment.as_bytes()).collect();
        encoded.replace('+', "%20")
    });
    segments.collect::<Vec<_>>().join("/")
}

fn local_time(at: &Timestamp) -> String {
    let local = at.to_zoned(TimeZone::system());
    local.strftime("%a %-d %b %Y, %H:%M:%S %Z").to_string()
}

fn human_size(bytes: &u64) -> String {
    indicatif::HumanBytes(*bytes).to_string()
}

/// Returns the first ten digits of a commit ID.
fn short_id(id: &str) -> &str {
    id.get(..10).unwrap_or(id)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A changed line that looks like a header does not start a new file.
    #[test]
    fn patch_is_split_by_file() {
        let patch = "diff --git a/a b/a\n--- a/a\n+++ b/a\n@@ -1 +1 @@\n--- x\n+diff --git a/z b/z\n\
            diff --git a/b b/b\nGIT binary patch\nliteral 1\n+not a line\n";
        let lines = [
            ("meta", "@@ -1 +1 @@"),
            ("del", "--- x"),
            ("add", "+diff --git a/z b/z"),
        ];
        let complete = |lines| Diff {
            lines,
            is_complete: true,
        };
        let lines = lines.map(|(class, text)| (class, text.to_owned()));
        assert_eq!(
            split_patch(patch, true),
            [complete(lines.into()), complete(Vec::new())]
        );
    }

    #[test]
    fn file_after_a_gap_gets_its_own_diff() {
        let patch = "diff --git a/unlisted b/unlisted\n@@\n+harmless\n\
            diff --git a/.envrc b/.envrc\n@@\n+planted\n";
        let files = [ChangedFile {
            path: ".envrc".into(),
            change: "added",
            added: None,
            removed: None,
            runs_on_host: true,
            position: 1,
        }];
        let pairs = pair_with_diffs(&files, split_patch(patch, true));
        let lines: Vec<_> = pairs.iter().map(|(_, diff)| diff.lines.last()).collect();
        assert_eq!(lines, [Some(&("add", "+planted".to_owned()))]);
    }

    #[test]
    fn text_and_urls_are_escaped() {
        assert_eq!(escape_invisible("a\u{202e}\tb\n"), "a\\u{202e}\tb\n");
        assert_eq!(url_path("a b/c+#?.txt"), "a%20b/c%2B%23%3F.txt");
    }
}
