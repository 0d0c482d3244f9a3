//! Parses what `scripts/snapshot.sh` prints about one repository. A guest printed it, so it is
//! untrusted.
//!
//! | line | meaning |
//! |---|---|
//! | `head ID` | the commit with all the files |
//! | `start ID` | the tree from before the job |
//! | `base ID` | the commit that the bundle builds on, if it does not have the whole history |
//! | `edits ID COUNT` | the commit with the user's uncommitted edits, and the number of its files |
//! | `branch REF` | the branch that is checked out |
//! | `ref ID REF` | a ref in the bundle, other than `result` |
//! | `ignored PATH` | a file or a directory that git ignores |
//! | `ignored-files SAVED LEFT` | how many such files the job wrote, within the limits and past them |
//! | `missing files`, `missing lfs` | work that the patch and the bundle lack |

#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic
)]

use super::{EarlierEdits, Ignored, Ref, Result};
use crate::step::StepError;

/// Completes "cannot ..." in the errors of recording a job's changes.
pub(super) const ACTION: &str = "record the job's changes";
/// A path, a ref's name or a commit's subject is cut to this length.
pub(super) const MAX_TEXT_BYTES: usize = 1000;
const MAX_LISTED_REFS: usize = 200;
const MAX_LISTED_IGNORED: usize = 100;

/// The work in one repository.
#[derive(Default)]
pub(super) struct Manifest {
    pub head: String,
    pub start: String,
    pub base: Option<String>,
    pub earlier_edits: Option<EarlierEdits>,
    pub branch: Option<String>,
    /// The first [`MAX_LISTED_REFS`] refs.
    pub refs: Vec<Ref>,
    pub ref_count: usize,
    pub ignored: Ignored,
    /// Whether git could not add a file.
    pub lacks_files: bool,
    /// Whether a new commit has a Git LFS pointer, whose content no bundle holds.
    pub lacks_lfs_content: bool,
}

impl Manifest {
    /// Parses the script's output. Fails if it has no `head` or no `start`.
    pub fn parse(output: &[u8]) -> Result<Self> {
        let mut manifest = Self::default();
        let mut head = &b""[..];
        let mut start = &b""[..];
        for line in output.split(|&byte| byte == b'\n') {
            match split_word(line) {
                (b"head", id) => head = id,
                (b"start", id) => start = id,
                (b"base", id) => manifest.base = Some(parse_object_id(id)?),
                (b"edits", rest) => {
                    let (id, count) = split_word(rest);
                    manifest.earlier_edits = Some(EarlierEdits {
                        commit: parse_object_id(id)?,
                        file_count: parse_count(count),
                    });
                }
                (b"branch", name) => manifest.branch = Some(truncated_text(name)),
                (b"ref", rest) => manifest.add_ref(rest)?,
                (b"ignored", path) if manifest.ignored.paths.len() < MAX_LISTED_IGNORED => {
                    manifest.ignored.paths.push(truncated_text(path));
                }
                (b"ignored-files", counts) => {
                    let (saved, left_out) = split_word(counts);
                    manifest.ignored.saved = parse_count(saved);
                    manifest.ignored.left_out = parse_count(left_out);
                }
                (b"missing", b"files") => manifest.lacks_files = true,
                (b"missing", b"lfs") => manifest.lacks_lfs_content = true,
                _ => {}
            }
        }
        manifest.head = parse_object_id(head)?;
        manifest.start = parse_object_id(start)?;
        Ok(manifest)
    }

    /// Counts the ref that `line` gives as `ID NAME`, and lists it if there is room.
    fn add_ref(&mut self, line: &[u8]) -> Result<()> {
        self.ref_count += 1;
        if self.refs.len() < MAX_LISTED_REFS {
            let (id, name) = split_word(line);
            self.refs.push(Ref {
                name: truncated_text(name),
                id: parse_object_id(id)?,
            });
        }
        Ok(())
    }
}

fn parse_count(digits: &[u8]) -> usize {
    truncated_text(digits).trim().parse().unwrap_or_default()
}

/// Splits `line` at its first space.
fn split_word(line: &[u8]) -> (&[u8], &[u8]) {
    let mut parts = line.splitn(2, |&byte| byte == b' ');
    let word = parts.next().unwrap_or_default();
    (word, parts.next().unwrap_or_default())
}

/// Fails unless `bytes` is a SHA-1 or SHA-256 hash in hexadecimal.
pub(super) fn parse_object_id(bytes: &[u8]) -> Result<String> {
    if matches!(bytes.len(), 40 | 64) && bytes.iter().all(u8::is_ascii_hexdigit) {
        return Ok(truncated_text(bytes));
    }
    Err(StepError::failed(ACTION, "git printed no object ID").into())
}

/// Decodes the first [`MAX_TEXT_BYTES`] of `bytes`, and replaces invalid UTF-8.
pub(super) fn truncated_text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.get(..MAX_TEXT_BYTES).unwrap_or(bytes)).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_lists_are_cut() {
        let id = "a".repeat(40);
        let lines = format!("ref {id} refs/heads/a\nignored b\n").repeat(1000);
        let manifest = Manifest::parse(format!("head {id}\nstart {id}\n{lines}").as_bytes());
        let manifest = manifest.unwrap();
        assert_eq!(manifest.ref_count, 1000);
        assert_eq!(manifest.refs.len(), MAX_LISTED_REFS);
        assert_eq!(manifest.ignored.paths.len(), MAX_LISTED_IGNORED);
    }

    /// An ID becomes an argument of git, so it must not be able to pass for an option.
    #[test]
    fn ids_are_checked() {
        let id = "a".repeat(40);
        assert!(Manifest::parse(format!("head {id}\nstart --output=x\n").as_bytes()).is_err());
        assert!(Manifest::parse(format!("start {id}\n").as_bytes()).is_err());
    }
}
