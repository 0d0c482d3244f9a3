//! A job's result directory.
//!
//! The directory is kept up to date while the job runs: each periodic *checkpoint* replaces the
//! recorded changes and the collected files. Apart from the logs, which grow, each file is written
//! under a temporary name and then renamed, so a reader never sees half of one.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use belljar_sandbox::{Dirs, Error, Result, TempPath};
use ignore::WalkBuilder;
use jiff::Timestamp;
use tempfile::{NamedTempFile, TempDir};

use super::changes::{ChangeFiles, Snapshot};
use super::collect::Collection;
use super::output::Tail;
use super::{Outcome, kept, report};
use crate::blocking::spawn_blocking;

pub(super) const RESULT: &str = "result.json";
pub(super) const AUDIT: &str = "audit.jsonl";
pub(super) const STDOUT: &str = "stdout.log";
pub(super) const STDERR: &str = "stderr.log";
pub(super) const PATCH: &str = "changes.patch";
const BUNDLE: &str = "changes.bundle";
const IGNORED: &str = "ignored.tar";
const REPORT: &str = "report.html";
const DEBUG_LOG: &str = "debug.log";
const COLLECTED: &str = "collected";
const REPOSITORIES: &str = "repositories";
const ATTEMPTS: &str = "attempts";

pub(super) struct ResultDir {
    path: PathBuf,
    /// The directory in `path` that has every temporary file, while there may be any.
    temp: TempPath,
    state: Mutex<State>,
}

/// The data of the current attempt, from which `result.json` and the report are written.
pub(super) struct State {
    pub outcome: Outcome,
    pub tail: Tail,
    /// Git's warnings at the latest checkpoint. The next checkpoint replaces them.
    git_note: Option<String>,
    /// The notes on the work that the latest checkpoint's patches and bundles lack.
    gaps: Vec<String>,
    /// Whether the latest checkpoint could not collect every file.
    lacks_collected_files: bool,
    /// Whether the result lacks any other part of the job's work.
    is_incomplete: bool,
    /// The notes on the files of the latest checkpoint. The next checkpoint replaces them.
    collect_notes: Vec<String>,
}

impl State {
    fn new(outcome: Outcome) -> Self {
        Self {
            outcome,
            tail: Tail::default(),
            git_note: None,
            gaps: Vec::new(),
            lacks_collected_files: false,
            is_incomplete: false,
            collect_notes: Vec::new(),
        }
    }

    fn outcome_with_all_notes(&self) -> Outcome {
        let mut outcome = self.outcome.clone();
        outcome.notes.extend(self.git_note.clone());
        outcome.notes.extend_from_slice(&self.gaps);
        outcome.notes.extend_from_slice(&self.collect_notes);
        outcome
    }
}

impl ResultDir {
    /// Creates the directory `path` if needed, and claims it by creating an empty audit log in it.
    /// Fails unless the directory is new or empty.
    pub fn create(dirs: &Dirs, path: &Path, outcome: Outcome) -> super::Result<Self> {
        match claim_empty_dir(path) {
            Ok(path) => Ok(Self {
                temp: TempPath::new(dirs, &path).map_err(Error::file("write in", &path))?,
                path,
                state: Mutex::new(State::new(outcome)),
            }),
            Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => {
                Err(super::Error::NotEmpty(path.into()))
            }
            Err(error) => Err(Error::file("create", path)(error).into()),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Returns the directory for temporary files, and creates it if needed. If belljar is killed,
    /// a later command removes it.
    pub fn temp_dir(&self) -> Result<PathBuf> {
        let dir = self.path.join(self.temp.name());
        match fs::create_dir(&dir) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => {
                Err(Error::file("write in", &self.path)(error))
            }
            _ => Ok(dir),
        }
    }

    pub fn lock_state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the current attempt's outcome, with the notes of its latest checkpoint.
    pub fn outcome(&self) -> Outcome {
        self.lock_state().outcome_with_all_notes()
    }

    /// Adds a message for the user to the outcome. The next [`save`](Self::save) writes it.
    pub fn add_note(&self, note: String) {
        self.lock_state().outcome.notes.push(note);
    }

    /// Adds a note on a part of the job's work that the result lacks.
    pub fn add_gap(&self, note: String) {
        self.add_note(note);
        self.lock_state().is_incomplete = true;
    }

    /// Returns whether the result is known to lack some of the job's work.
    pub fn has_gaps(&self) -> bool {
        let state = self.lock_state();
        state.is_incomplete || state.lacks_collected_files || !state.gaps.is_empty()
    }

    /// Saves the result, removes the temporary files, and flushes the whole directory to the disk.
    pub async fn finish(&self) -> Result<()> {
        self.save()?;
        self.temp
            .remove()
            .map_err(Error::file("write in", &self.path))?;
        let path = self.path.clone();
        let synced = spawn_blocking(move || sync_tree(&path)).await;
        synced.map_err(Error::io("flush the result"))?
    }

    /// Sets the outcome's `updated` time, and writes `result.json` and the report.
    pub fn save(&self) -> Result<()> {
        let mut state = self.lock_state();
        state.outcome.updated = Timestamp::now();
        let outcome = state.outcome_with_all_notes();
        let html = report::render(&outcome, &state.tail, &self.path);
        drop(state);

        // The report is written first, so a program that waits for `result.json` finds both.
        let html = html.map_err(Error::file("write", &self.path.join(REPORT)))?;
        self.write_text(REPORT, &html)?;
        let json = serde_json::to_string_pretty(&outcome)
            .map_err(Error::file("write", &self.path.join(RESULT)))?;
        self.write_text(RESULT, &json)
    }

    /// Writes `log` to `debug.log`.
    pub fn set_debug_log(&self, log: &str) -> Result<()> {
        self.write_text(DEBUG_LOG, log.trim_end_matches('\n'))
    }

    /// Replaces the patches, the bundles, the outcome's `changes` and the notes on them.
    pub fn set_changes(&self, snapshot: Snapshot) -> Result<()> {
        let temp_dir = self.temp_dir()?;
        let nested = snapshot.changes.repositories.iter().zip(snapshot.nested);
        let write = || {
            let staged = tempfile::tempdir_in(temp_dir)?;
            for (repository, files) in nested {
                let dir = staged.path().join(&repository.directory);
                fs::create_dir_all(&dir)?;
                persist_changes(files, &dir)?;
            }
            let repositories = self.path.join(REPOSITORIES);
            ignore_not_found(fs::remove_dir_all(&repositories))?;
            ignore_not_found(fs::rename(staged.path().join(REPOSITORIES), repositories))?;
            persist_changes(snapshot.files, &self.path)
        };
        write().map_err(Error::file("write in", &self.path))?;

        let mut state = self.lock_state();
        state.outcome.changes = Some(snapshot.changes);
        state.gaps = snapshot.gaps;
        state.git_note = if snapshot.warnings.is_empty() {
            None
        } else {
            Some(format!("git said: {}", snapshot.warnings))
        };
        Ok(())
    }

    /// Deletes `collected/`, and renames `temp_dir` to it. `collection` lists the files in
    /// `temp_dir`, and replaces the outcome's list and its notes.
    pub fn set_collected(&self, temp_dir: &TempDir, mut collection: Collection) -> Result<()> {
        let path = self.path.join(COLLECTED);
        ignore_not_found(fs::remove_dir_all(&path)).map_err(Error::file("write", &path))?;
        fs::rename(temp_dir, &path).map_err(Error::file("write", &path))?;

        if collection.files.is_empty() && collection.notes.is_empty() {
            collection.notes.push("no file matches `collect`".into());
        }
        let mut state = self.lock_state();
        state.outcome.collected = collection.files;
        state.collect_notes = collection.notes;
        state.lacks_collected_files = collection.is_partial;
        Ok(())
    }

    /// Moves the finished attempt to `attempts/N`, and makes `next` the outcome of attempt N + 1.
    pub fn start_next_attempt(&self, mut next: Outcome) -> Result<()> {
        let mut state = self.lock_state();
        let finished = state.outcome.attempt;
        let archive = self.path.join(ATTEMPTS).join(finished.to_string());
        self.move_attempt_to(&archive)
            .map_err(Error::file("write in", &archive))?;
        next.attempt = finished + 1;
        *state = State::new(next);
        Ok(())
    }

    /// Moves the attempt's files into the directory `archive`, and starts an empty audit log.
    /// `result.json` and the report are copied instead.
    fn move_attempt_to(&self, archive: &Path) -> io::Result<()> {
        fs::create_dir_all(archive)?;
        // These two are copied and not moved, so that the directory always has a result.
        for name in [RESULT, REPORT] {
            fs::copy(self.path.join(name), archive.join(name))?;
        }
        for name in [
            AUDIT,
            STDOUT,
            STDERR,
            DEBUG_LOG,
            PATCH,
            BUNDLE,
            IGNORED,
            REPOSITORIES,
            COLLECTED,
        ] {
            ignore_not_found(fs::rename(self.path.join(name), archive.join(name)))?;
        }
        File::create(self.path.join(AUDIT))?;
        Ok(())
    }

    /// Atomically replaces the file `name` with `text` and a newline.
    fn write_text(&self, name: &str, text: &str) -> Result<()> {
        let path = self.path.join(name);
        let mut file = temp_file_in(&self.temp_dir()?)?;
        writeln!(file, "{text}").map_err(Error::file("write", &path))?;
        persist(file, &path).map_err(Error::file("write", &path))
    }
}

/// Creates `dir` if needed, marks it as taken, and returns its canonical path.
///
/// Fails with `DirectoryNotEmpty` if it has any entry, or if another job takes it first.
fn claim_empty_dir(dir: &Path) -> io::Result<PathBuf> {
    fs::create_dir_all(dir)?;
    // A new file system has `lost+found`.
    let mut entries = fs::read_dir(dir)?.flatten();
    if entries.any(|entry| entry.file_name() != "lost+found") {
        return Err(ErrorKind::DirectoryNotEmpty.into());
    }
    // If two jobs found the directory empty, only one of them can create this file.
    match File::create_new(dir.join(AUDIT)) {
        Ok(_) => dir.canonicalize(),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            Err(ErrorKind::DirectoryNotEmpty.into())
        }
        Err(error) => Err(error),
    }
}

/// Returns the directory, relative to the result, for the nested repository at `path`. `index` is
/// its position among them. The guest chose `path`, so only plain characters of it are used.
pub(super) fn nested_dir(index: usize, path: &str) -> String {
    const MAX_CHARS: usize = 40;
    let name = path.rsplit('/').next().unwrap_or_default();
    let plain = name
        .chars()
        .filter(|it| it.is_ascii_alphanumeric() || matches!(it, '-' | '_'));
    let name: String = plain.take(MAX_CHARS).collect();
    format!("{REPOSITORIES}/{}-{name}", index + 1)
}

/// Moves one repository's files into `dir`. Deletes an old one that has no successor.
fn persist_changes(files: ChangeFiles, dir: &Path) -> io::Result<()> {
    for (file, name) in [(files.bundle, BUNDLE), (files.ignored, IGNORED)] {
        match file {
            Some(file) => persist(file, &dir.join(name))?,
            None => ignore_not_found(fs::remove_file(dir.join(name)))?,
        }
    }
    persist(files.patch, &dir.join(PATCH))
}

/// Flushes the files and the directories of the current attempt in the result directory `dir`.
fn sync_tree(dir: &Path) -> Result<()> {
    let walk = WalkBuilder::new(dir)
        .standard_filters(false)
        .filter_entry(|entry| {
            entry.depth() > 1
                || !["lost+found", ATTEMPTS]
                    .iter()
                    .any(|it| entry.file_name() == *it)
        })
        .build();
    for entry in walk {
        let entry = entry.map_err(|error| Error::file("list", dir)(io::Error::other(error)))?;
        if entry
            .file_type()
            .is_some_and(|kind| kind.is_file() || kind.is_dir())
        {
            kept::sync(entry.path())?;
        }
    }
    Ok(())
}

/// Creates a temporary file in `dir`. The umask decides who may read it.
pub(super) fn temp_file_in(dir: &Path) -> Result<NamedTempFile> {
    tempfile::Builder::new()
        .permissions(fs::Permissions::from_mode(0o666))
        .tempfile_in(dir)
        .map_err(Error::file("write in", dir))
}

/// Flushes `file` to the disk, and renames it to `path`.
fn persist(file: NamedTempFile, path: &Path) -> io::Result<()> {
    file.as_file().sync_data()?;
    file.persist(path)?;
    Ok(())
}

fn ignore_not_found(result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result,
    }
}
