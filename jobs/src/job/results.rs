//! A job's result directory. It is kept current while the job runs, and each file appears whole.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use belljar_sandbox::{Error, Result};
use jiff::Timestamp;
use tempfile::{NamedTempFile, TempDir};

use super::changes::Snapshot;
use super::collect::Harvest;
use super::logs::Tail;
use super::{Outcome, report};

pub(super) const RESULT: &str = "result.json";
pub(super) const AUDIT: &str = "audit.jsonl";
pub(super) const STDOUT: &str = "stdout.log";
pub(super) const STDERR: &str = "stderr.log";
pub(super) const PATCH: &str = "changes.patch";
const BUNDLE: &str = "changes.bundle";
const REPORT: &str = "report.html";
const COLLECTED: &str = "collected";
const ATTEMPTS: &str = "attempts";

pub(super) struct Results {
    dir: PathBuf,
    state: Mutex<State>,
}

pub(super) struct State {
    pub outcome: Outcome,
    pub tail: Tail,
    /// The notes on the latest changes and collected files, which the next ones replace.
    passing_notes: [Vec<String>; 2],
}

impl State {
    fn new(outcome: Outcome) -> Self {
        Self {
            outcome,
            tail: Tail::default(),
            passing_notes: Default::default(),
        }
    }

    fn outcome(&self) -> Outcome {
        let mut outcome = self.outcome.clone();
        outcome.notes.extend(self.passing_notes.concat());
        outcome
    }
}

impl Results {
    /// Claims `dir`, which must be new or empty.
    pub fn create(dir: &Path, outcome: Outcome) -> super::Result<Self> {
        let claim = || -> io::Result<PathBuf> {
            fs::create_dir_all(dir)?;
            // A new file system has `lost+found`.
            if fs::read_dir(dir)?.any(|entry| entry.is_ok_and(|e| e.file_name() != "lost+found")) {
                return Err(ErrorKind::DirectoryNotEmpty.into());
            }
            // Of two jobs that found it empty, only one gets past this.
            File::create_new(dir.join(AUDIT)).map_err(|error| match error.kind() {
                ErrorKind::AlreadyExists => ErrorKind::DirectoryNotEmpty.into(),
                _ => error,
            })?;
            dir.canonicalize()
        };
        match claim() {
            Ok(dir) => Ok(Self {
                dir,
                state: Mutex::new(State::new(outcome)),
            }),
            Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => {
                Err(super::Error::NotEmpty(dir.into()))
            }
            Err(error) => Err(Error::file("create", dir)(error).into()),
        }
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn outcome(&self) -> Outcome {
        self.state().outcome()
    }

    pub fn note(&self, note: String) {
        self.state().outcome.notes.push(note);
    }

    /// Writes `result.json` and the report as things stand.
    pub fn save(&self) -> Result<()> {
        let mut state = self.state();
        state.outcome.updated = Timestamp::now();
        let outcome = state.outcome();
        let page = report::render(&outcome, &state.tail, &self.dir);
        drop(state);
        let json = serde_json::to_string_pretty(&outcome).map_err(io::Error::from);
        // Whoever waits for `result.json` then finds the report too.
        for (name, text) in [(REPORT, page), (RESULT, json)] {
            let (mut staged, path) = (stage(&self.dir)?, self.dir.join(name));
            text.and_then(|text| writeln!(staged, "{text}"))
                .and_then(|()| publish(staged, &path))
                .map_err(Error::file("write", &path))?;
        }
        Ok(())
    }

    pub fn set_changes(&self, snapshot: Snapshot) -> Result<()> {
        let bundle = self.dir.join(BUNDLE);
        match snapshot.bundle {
            Some(staged) => publish(staged, &bundle),
            None => unless_absent(fs::remove_file(&bundle)),
        }
        .and_then(|()| publish(snapshot.patch, &self.dir.join(PATCH)))
        .map_err(Error::file("write in", &self.dir))?;
        let mut state = self.state();
        state.outcome.changes = Some(snapshot.changes);
        let warnings = Some(snapshot.warnings).filter(|said| !said.is_empty());
        state.passing_notes[0] = Vec::from_iter(warnings.map(|said| format!("git said: {said}")));
        Ok(())
    }

    /// Makes `staged` the directory of collected files.
    pub fn set_collected(&self, staged: &TempDir, mut harvest: Harvest) -> Result<()> {
        let path = self.dir.join(COLLECTED);
        unless_absent(fs::remove_dir_all(&path))
            .and_then(|()| fs::rename(staged, &path))
            .map_err(Error::file("write", &path))?;
        if harvest.files.is_empty() && harvest.notes.is_empty() {
            harvest.notes.push("no file matches `collect`".into());
        }
        let mut state = self.state();
        (state.outcome.collected, state.passing_notes[1]) = (harvest.files, harvest.notes);
        Ok(())
    }

    /// Moves the finished attempt to `attempts/N`, and makes `next` the one after it.
    pub fn begin_again(&self, mut next: Outcome) -> Result<()> {
        let mut state = self.state();
        let finished = state.outcome.attempt;
        let shelf = self.dir.join(ATTEMPTS).join(finished.to_string());
        let shelve = || -> io::Result<()> {
            fs::create_dir_all(&shelf)?;
            // These two stay until they are replaced, so that there is always a result.
            for name in [RESULT, REPORT] {
                fs::copy(self.dir.join(name), shelf.join(name))?;
            }
            for name in [AUDIT, STDOUT, STDERR, PATCH, BUNDLE, COLLECTED] {
                unless_absent(fs::rename(self.dir.join(name), shelf.join(name)))?;
            }
            File::create(self.dir.join(AUDIT)).map(drop)
        };
        shelve().map_err(Error::file("write in", &shelf))?;
        next.attempt = finished + 1;
        *state = State::new(next);
        Ok(())
    }
}

/// A file in `dir` that has no name of its own yet. The umask decides who may read it.
pub(super) fn stage(dir: &Path) -> Result<NamedTempFile> {
    tempfile::Builder::new()
        .permissions(fs::Permissions::from_mode(0o666))
        .tempfile_in(dir)
        .map_err(Error::file("write in", dir))
}

fn publish(staged: NamedTempFile, path: &Path) -> io::Result<()> {
    staged.as_file().sync_data()?;
    Ok(staged.persist(path).map(drop)?)
}

fn unless_absent(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| match error.kind() {
        ErrorKind::NotFound => Ok(()),
        _ => Err(error),
    })
}
