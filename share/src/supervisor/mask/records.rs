//! What a project remembers about its masked files between runs. None of it is secret.
//!
//! | file | contains |
//! |---|---|
//! | the hash of a file's path | that file's [`Record`] |
//! | `placeholders` | a line for each placeholder that a guest has been given |

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};

use belljar_mask::{Format, Masked, Placeholders, secret_values};
use serde::{Deserialize, Serialize};
use tracing::warn;

use super::lock;
use crate::common::disk::digest;

const PLACEHOLDERS_FILE: &str = "placeholders";
/// A guest could list its guesses at a password under one key, and see whether the mask lifts.
const MAX_VALUES_PER_KEY: usize = 4;

/// A text that the guest knows, as hashes.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct KnownText {
    content: String,
    /// Each secret value, with its key.
    values: BTreeSet<String>,
}

fn value_digest(key: &str, value: &[u8]) -> String {
    digest(&[key.as_bytes(), b"\0", value].concat())
}

impl KnownText {
    pub(super) fn of(format: Format, text: &[u8]) -> Self {
        let mut counts = HashMap::new();
        let mut values = BTreeSet::new();
        // A text that cannot be parsed is known only as a whole.
        for (key, value) in secret_values(format, text).unwrap_or_default() {
            let hash = value_digest(&key, value);
            let count = counts.entry(key).or_insert(0);
            if *count < MAX_VALUES_PER_KEY && values.insert(hash) {
                *count += 1;
            }
        }
        let content = digest(text);
        Self { content, values }
    }

    pub(super) fn is(&self, text: &[u8]) -> bool {
        !self.content.is_empty() && self.content == digest(text)
    }

    pub(super) fn has(&self, key: &str, value: &[u8]) -> bool {
        self.values.contains(&value_digest(key, value))
    }
}

/// What is remembered about one file.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Record {
    /// The last text that a guest wrote there.
    pub(super) own: KnownText,
    /// The file's format, once a guest has had placeholders for it. A held edit must then be merged,
    /// whatever the rules say by the time that it is applied.
    pub(super) masked_as: Option<Format>,
}

/// A project's records.
pub(super) struct Records {
    dir: PathBuf,
    /// False for a dry run, which stores nothing.
    is_writable: bool,
    placeholders: OnceLock<Mutex<Placeholders>>,
}

impl Records {
    pub(super) fn new(dir: PathBuf, is_writable: bool) -> Self {
        Self {
            dir,
            is_writable,
            placeholders: OnceLock::new(),
        }
    }

    fn file(&self, path: &Path) -> PathBuf {
        self.dir.join(digest(path.as_os_str().as_bytes()))
    }

    fn create_dir(&self) -> io::Result<()> {
        let mut builder = DirBuilder::new();
        builder.recursive(true).mode(0o700).create(&self.dir)
    }

    /// Returns the record of the file at `path`. If that is missing or damaged, the empty record
    /// leaves every value masked.
    pub(super) fn get(&self, path: &Path) -> Record {
        let bytes = fs::read(self.file(path)).unwrap_or_default();
        serde_json::from_slice(&bytes).unwrap_or_default()
    }

    pub(super) fn set(&self, path: &Path, record: &Record) -> io::Result<()> {
        if !self.is_writable {
            return Ok(());
        }
        self.create_dir()?;
        let mut temp_file = tempfile::NamedTempFile::new_in(&self.dir)?;
        temp_file.write_all(&serde_json::to_vec(record)?)?;
        temp_file.persist(self.file(path))?;
        Ok(())
    }

    pub(super) fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        match fs::rename(self.file(from), self.file(to)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            other => other,
        }
    }

    /// Returns the placeholders of this run and of earlier ones.
    pub(super) fn placeholders(&self) -> &Mutex<Placeholders> {
        self.placeholders.get_or_init(|| {
            // The file is missing until a value has been masked.
            let lines = fs::read(self.dir.join(PLACEHOLDERS_FILE)).unwrap_or_default();
            Mutex::new(Placeholders::from_lines(&lines))
        })
    }

    /// Records that a guest is given `masked` for the file at `path`, whose record is `record`.
    pub(super) fn add_masked(&self, path: &Path, mut record: Record, masked: &Masked) {
        let new_lines = lock(self.placeholders()).add(masked);
        let store = || {
            if !new_lines.is_empty() && self.is_writable {
                self.create_dir()?;
                let file = self.dir.join(PLACEHOLDERS_FILE);
                let mut file = OpenOptions::new().append(true).create(true).open(file)?;
                file.write_all(&new_lines)?;
            }
            if record.masked_as.replace(masked.format()) != Some(masked.format()) {
                self.set(path, &record)?;
            }
            io::Result::Ok(())
        };
        if let Err(error) = { store }() {
            warn!(%error, ?path, "cannot record a file's placeholders for later runs");
        }
    }
}
