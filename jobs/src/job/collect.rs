//! Copies the files that match a job's `collect` patterns out of its working copy.
//!
//! The job may still be running, and can replace any path with a symbolic link. So the directory
//! walk only supplies paths. Each is opened with `openat2`, which is told to follow no link.

#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic
)]

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use belljar_sandbox::policy::paths::{self, Disposition, FileRule, PathRules};
use belljar_sandbox::policy::{At, Document};
use belljar_sandbox::printable;
use ignore::WalkBuilder;
use ignore::gitignore::{Gitignore, GitignoreBuilder};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use tracing::debug;

use super::{Collected, Error, Result};

const MAX_FILES: usize = 10_000;
const MAX_TOTAL_BYTES: u64 = 4 << 30;
const MAX_NOTES: usize = 20;
const MAX_DEPTH: usize = 128;

/// A job's `collect` list.
#[derive(Clone, Debug)]
pub(super) struct Patterns(Gitignore);

/// The files that were collected, and notes on those that were skipped.
#[derive(Default)]
pub(super) struct Collection {
    pub files: Vec<Collected>,
    pub notes: Vec<String>,
    /// Whether a file was skipped because of a limit or an error, and not because of what it is.
    pub is_partial: bool,
}

impl Patterns {
    /// Compiles `patterns`, which have gitignore's syntax. `document` gives an error its position.
    pub fn new(document: &Document, patterns: &[At<String>]) -> Result<Self> {
        let mut builder = GitignoreBuilder::new("");
        for pattern in patterns {
            let invalid = |error: &dyn ToString| document.error_at(pattern, error.to_string());
            paths::check_pattern(&pattern.value).map_err(|error| invalid(&error))?;
            let line = match pattern.value.strip_prefix("./") {
                Some(rest) => format!("/{rest}"),
                None => pattern.value.clone(),
            };
            builder
                .add_line(None, &line)
                .map_err(|error| invalid(&error))?;
        }
        let matcher = builder
            .build()
            .map_err(|error| Error::InvalidPatterns(error.to_string()))?;
        Ok(Self(matcher))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Copies the matching files of `workspace` into the directory `target`.
    ///
    /// Silently skips `.git`, and the files that the job's `rules` hide. Skips with a note a file
    /// that a host program could run, that is not a regular file, or that exceeds the limits.
    pub fn collect(
        &self,
        workspace: &Path,
        rules: &[FileRule],
        target: &Path,
    ) -> io::Result<Collection> {
        let hidden = rules
            .iter()
            .filter(|rule| rule.disposition == Disposition::Hide);
        let rules = PathRules::new(&hidden.cloned().collect::<Vec<_>>(), false)
            .map_err(io::Error::other)?;
        let walk = WalkBuilder::new(workspace)
            .standard_filters(false)
            .max_depth(Some(MAX_DEPTH))
            .filter_entry(|entry| entry.file_name() != ".git")
            .build();

        let root = File::open(workspace)?;
        let mut collection = Collection::default();
        let mut bytes_left = MAX_TOTAL_BYTES;
        for entry in walk {
            let entry = match entry {
                Ok(entry) => entry,
                // The job may have removed a directory during the walk.
                Err(error) => {
                    debug!(%error, "skipped a directory that cannot be read");
                    collection.is_partial = true;
                    continue;
                }
            };
            let path = entry
                .path()
                .strip_prefix(workspace)
                .map_err(io::Error::other)?;
            let is_dir = entry.file_type().is_none_or(|kind| kind.is_dir());
            collection.is_partial |= is_dir && entry.depth() == MAX_DEPTH;
            if is_dir || !self.0.matched_path_or_any_parents(path, false).is_ignore() {
                continue;
            }
            if collection.files.len() == MAX_FILES {
                let note = format!("only {MAX_FILES} files are collected");
                collection.notes.push(note);
                collection.is_partial = true;
                break;
            }
            let copied = match rules.decide(path, false).disposition {
                Disposition::Hide => continue,
                Disposition::Hold => Err(io::Error::other(
                    "a program on the host could run it automatically",
                )),
                _ => {
                    let copied = copy_file(&root, path, target, bytes_left);
                    let is_file = entry.file_type().is_some_and(|kind| kind.is_file());
                    collection.is_partial |= is_file && copied.is_err();
                    copied
                }
            };
            match copied {
                Ok(bytes) => {
                    bytes_left = bytes_left.saturating_sub(bytes);
                    let path = path.to_string_lossy().into();
                    collection.files.push(Collected { path, bytes });
                }
                Err(error) if collection.notes.len() < MAX_NOTES => {
                    let note = format!("{} was not collected: {error}", printable(path));
                    collection.notes.push(note);
                }
                Err(error) => debug!(%error, ?path, "cannot collect a file"),
            }
        }
        collection.files.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(collection)
    }
}

/// Copies the regular file at `root`/`path` to `target`/`path`, and returns its size.
///
/// Fails if any part of `path` is a symbolic link, or if the file is larger than `bytes_left`.
/// Creates the copy's parent directories. Of the file's mode, only the executable bits are kept.
fn copy_file(root: &File, path: &Path, target: &Path, bytes_left: u64) -> io::Result<u64> {
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK;
    let beneath = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
    let file = match openat2(root, path, flags, Mode::empty(), beneath) {
        Err(rustix::io::Errno::LOOP) => return Err(io::Error::other("it is a symbolic link")),
        opened => File::from(opened?),
    };
    let metadata = file.metadata()?;
    if !metadata.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    if metadata.len() > bytes_left {
        let limit = MAX_TOTAL_BYTES >> 30;
        return Err(io::Error::other(format!("the limit is {limit}G in all")));
    }

    let target = target.join(path);
    fs::create_dir_all(target.parent().unwrap_or(&target))?;
    let mut copy = File::options()
        .write(true)
        .create_new(true)
        .mode(0o644 | (metadata.mode() & 0o111))
        .open(target)?;
    io::copy(&mut file.take(metadata.len()), &mut copy)
}
