//! Copies the files that a job was asked for out of its working copy.
//!
//! The job may still run, and swap any name for a link. So the walk only proposes names, and each
//! is opened beneath the copy without following one.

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

use belljar_policy::paths::{self, Disposition, FileRule, PathRules};
use belljar_policy::{At, Document};
use belljar_sandbox::printable;
use ignore::WalkBuilder;
use ignore::gitignore::{Gitignore, GitignoreBuilder};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};

use super::{Collected, Result};

const MOST_FILES: usize = 10_000;
const MOST_BYTES: u64 = 4 << 30;
const MOST_NOTES: usize = 20;
const DEEPEST: usize = 128;

/// A job's `collect` list.
#[derive(Clone, Debug)]
pub(super) struct Patterns(Gitignore);

/// What was collected, and what the reader should know of the rest.
#[derive(Default)]
pub(super) struct Harvest {
    pub files: Vec<Collected>,
    pub notes: Vec<String>,
}

impl Patterns {
    pub fn new(document: &Document, patterns: &[At<String>]) -> Result<Self> {
        let mut builder = GitignoreBuilder::new("");
        for pattern in patterns {
            let mistake = |error: &dyn ToString| document.error_at(pattern, error.to_string());
            paths::check_pattern(&pattern.value).map_err(|error| mistake(&error))?;
            let line = match pattern.value.strip_prefix("./") {
                Some(rest) => format!("/{rest}"),
                None => pattern.value.clone(),
            };
            builder
                .add_line(None, &line)
                .map_err(|error| mistake(&error))?;
        }
        let built = builder.build();
        Ok(Self(built.map_err(|error| {
            super::Error::step("read `collect`", error)
        })?))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Copies the matching files of `work` into `target`. `rules` are the job's.
    pub fn collect(&self, work: &Path, rules: &[FileRule], target: &Path) -> io::Result<Harvest> {
        let hidden = rules
            .iter()
            .filter(|rule| rule.disposition == Disposition::Hide);
        let rules = PathRules::new(&hidden.cloned().collect::<Vec<_>>(), false)
            .map_err(io::Error::other)?;
        let walk = WalkBuilder::new(work)
            .standard_filters(false)
            .max_depth(Some(DEEPEST))
            .filter_entry(|entry| entry.file_name() != ".git")
            .build();
        let (root, mut harvest, mut room) = (File::open(work)?, Harvest::default(), MOST_BYTES);
        for entry in walk.flatten() {
            let path = entry.path().strip_prefix(work).map_err(io::Error::other)?;
            if entry.file_type().is_none_or(|kind| kind.is_dir())
                || !self.0.matched_path_or_any_parents(path, false).is_ignore()
            {
                continue;
            }
            if harvest.files.len() == MOST_FILES {
                let note = format!("only {MOST_FILES} files are collected");
                harvest.notes.push(note);
                break;
            }
            let copied = match rules.decide(path, false).disposition {
                Disposition::Hide => continue,
                Disposition::Hold => Err(io::Error::other(
                    "a program of the host could run it unasked",
                )),
                _ => copy(&root, path, target, room),
            };
            match copied {
                Ok(bytes) => {
                    room = room.saturating_sub(bytes);
                    let path = path.to_string_lossy().into();
                    harvest.files.push(Collected { path, bytes });
                }
                Err(error) if harvest.notes.len() < MOST_NOTES => {
                    let note = format!("{} was not collected: {error}", printable(path));
                    harvest.notes.push(note);
                }
                Err(_) => {}
            }
        }
        harvest.files.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(harvest)
    }
}

fn copy(root: &File, path: &Path, target: &Path, room: u64) -> io::Result<u64> {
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
    if metadata.len() > room {
        let limit = MOST_BYTES >> 30;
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
