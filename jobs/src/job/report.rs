//! `report.html`: one page without scripts or anything to fetch. The template escapes all text.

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

use super::logs::{Line, Tail};
use super::{ChangedFile, Outcome, Status, results};

/// How much of the patch is read for the page.
const PATCH_BYTES: u64 = 4 << 20;
const LINES_PER_FILE: usize = 400;
const LINES_IN_ALL: usize = 8000;
const LONGEST_LINE: usize = 500;
/// With more lines than this in all, the files start folded.
const UNFOLDED_LINES: usize = 300;
const COLLECTED_SHOWN: usize = 200;

#[derive(Template)]
#[template(path = "report.html")]
struct Report<'a> {
    outcome: &'a Outcome,
    log: Vec<Line>,
    dropped_lines: u64,
    files: Vec<(&'a ChangedFile, Diff)>,
    unfolded: bool,
}

/// The lines of one file's part of the patch, each after its CSS class.
#[derive(Debug, Default, PartialEq)]
struct Diff {
    lines: Vec<(&'static str, String)>,
    is_whole: bool,
}

pub(super) fn render(outcome: &Outcome, tail: &Tail, dir: &Path) -> io::Result<String> {
    let (mut patch, mut files) = (Vec::new(), Vec::new());
    if let Some(changes) = &outcome.changes {
        let file = File::open(dir.join(results::PATCH))?;
        let is_whole = (file.take(PATCH_BYTES).read_to_end(&mut patch)? as u64) < PATCH_BYTES;
        let diffs = diffs(&String::from_utf8_lossy(&patch), is_whole).into_iter();
        let diffs = diffs.chain(std::iter::repeat_with(Diff::default));
        files.extend(changes.files.iter().zip(diffs));
    }
    let lines: usize = files.iter().map(|(_, diff)| diff.lines.len()).sum();
    let report = Report {
        outcome,
        log: tail.lines(),
        dropped_lines: tail.dropped(),
        files,
        unfolded: lines <= UNFOLDED_LINES,
    };
    report.render().map_err(io::Error::other)
}

/// Splits a patch by file.
fn diffs(patch: &str, is_whole: bool) -> Vec<Diff> {
    let (mut diffs, mut header, mut in_hunk) = (Vec::<Diff>::new(), "", false);
    let mut room = LINES_IN_ALL;
    for line in patch.lines() {
        if line.starts_with("diff --git ") {
            // A file that became a link has two parts, under the same header.
            if line != header {
                diffs.push(Diff {
                    lines: Vec::new(),
                    is_whole: true,
                });
            }
            (header, in_hunk) = (line, false);
            continue;
        }
        in_hunk |= line.starts_with("@@");
        let class = match line.as_bytes().first() {
            _ if !in_hunk && line.starts_with("new mode ") => "meta",
            _ if !in_hunk && line.ends_with(" mode 120000") => "meta",
            _ if !in_hunk => continue,
            Some(b'+') => "add",
            Some(b'-') => "del",
            Some(b' ') => "",
            _ => "meta",
        };
        let Some(diff) = diffs.last_mut() else { break };
        if room == 0 || diff.lines.len() == LINES_PER_FILE {
            diff.is_whole = false;
            continue;
        }
        let (shown, rest) = line.split_at(line.floor_char_boundary(LONGEST_LINE));
        let cut = if rest.is_empty() { "" } else { "…" };
        diff.is_whole &= rest.is_empty();
        diff.lines.push((class, format!("{shown}{cut}")));
        room -= 1;
    }
    if let Some(last) = diffs.last_mut() {
        last.is_whole &= is_whole;
    }
    diffs
}

impl Report<'_> {
    fn tone(&self) -> &'static str {
        match self.outcome.status {
            Status::Succeeded => "good",
            Status::Failed | Status::Error => "bad",
            Status::Unfinished | Status::TimedOut | Status::Interrupted => "warn",
        }
    }

    fn took(&self) -> String {
        let took = self.outcome.updated.duration_since(self.outcome.started);
        format!("{:#}", SignedDuration::from_secs(took.as_secs().max(1)))
    }

    fn command(&self) -> String {
        let words = self.outcome.command.iter().map(String::as_str);
        shlex::try_join(words).unwrap_or_default()
    }

    fn runs_on_host(&self) -> usize {
        let files = self.files.iter();
        files.filter(|(file, _)| file.runs_on_host).count()
    }
}

/// Shows what could reorder or hide text, such as a direction mark, but keeps tabs and line ends.
fn visible(text: &str) -> String {
    let pieces = text.split_inclusive(['\t', '\n']).map(|piece| {
        let (body, end) = piece.split_at(piece.trim_end_matches(['\t', '\n']).len());
        printable(body) + end
    });
    pieces.collect()
}

/// `path` as part of a relative URL.
fn link(path: &str) -> String {
    let steps = path.split('/').map(|step| {
        let encoded: String = url::form_urlencoded::byte_serialize(step.as_bytes()).collect();
        encoded.replace('+', "%20")
    });
    steps.collect::<Vec<_>>().join("/")
}

fn time(at: &Timestamp) -> String {
    let local = at.to_zoned(TimeZone::system());
    local.strftime("%a %-d %b %Y, %H:%M:%S %Z").to_string()
}

fn size(bytes: &u64) -> String {
    indicatif::HumanBytes(*bytes).to_string()
}

fn short(id: &str) -> &str {
    id.get(..10).unwrap_or(id)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_patch_is_split_by_file_even_where_its_text_looks_like_a_header() {
        let patch = "diff --git a/a b/a\n--- a/a\n+++ b/a\n@@ -1 +1 @@\n--- x\n+diff --git a/z b/z\n\
            diff --git a/b b/b\nGIT binary patch\nliteral 1\n+not a line\n";
        let lines = [
            ("meta", "@@ -1 +1 @@"),
            ("del", "--- x"),
            ("add", "+diff --git a/z b/z"),
        ];
        let whole = |lines| Diff {
            lines,
            is_whole: true,
        };
        let lines = lines.map(|(class, text)| (class, text.to_owned()));
        assert_eq!(diffs(patch, true), [whole(lines.into()), whole(Vec::new())]);
    }

    #[test]
    fn direction_marks_are_shown_and_a_link_stays_a_path() {
        assert_eq!(visible("a\u{202e}\tb\n"), "a\\u{202e}\tb\n");
        assert_eq!(link("a b/c+#?.txt"), "a%20b/c%2B%23%3F.txt");
    }
}
