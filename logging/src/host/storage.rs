//! Where a log's lines are kept: first in memory, then in a file. Both are bounded.

use std::collections::VecDeque;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use tracing::Level;

use super::line::own_line;

pub(super) const MAX_FILE_BYTES: u64 = 1024 * 1024;
pub(super) const MAX_BUFFER_BYTES: usize = 512 * 1024;
const FILE_MODE: u32 = 0o600;

/// Returns the whole log at `path`: the rotated part, then the current one.
///
/// Fails with [`ErrorKind::NotFound`] if neither part exists.
pub fn read(path: impl AsRef<Path>) -> io::Result<String> {
    let path = path.as_ref();
    let mut bytes = match fs::read(rotated_path(path)) {
        Ok(bytes) => bytes,
        Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
        Err(error) => return Err(error),
    };
    match fs::read(path) {
        Ok(current) => bytes.extend(current),
        // The current part is missing for a moment during a rotation.
        Err(error) if error.kind() == ErrorKind::NotFound && !bytes.is_empty() => {}
        Err(error) => return Err(error),
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Deletes both parts of the log at `path`. A part that does not exist is not an error.
pub fn remove(path: impl AsRef<Path>) -> io::Result<()> {
    let path = path.as_ref();
    for part in [&rotated_path(path), path] {
        match fs::remove_file(part) {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            _ => {}
        }
    }
    Ok(())
}

/// Returns the path of a log's older part, which is `path` with `.1` appended.
fn rotated_path(path: &Path) -> PathBuf {
    path.with_added_extension("1")
}

/// The newest lines of a log that has no file yet.
#[derive(Debug, Default)]
pub(super) struct Buffer {
    lines: VecDeque<String>,
    bytes: usize,
    dropped_lines: u64,
}

impl Buffer {
    /// Adds `line`, and drops the oldest lines if the buffer is then too large.
    pub(super) fn push(&mut self, line: &str) {
        self.bytes += line.len();
        self.lines.push_back(line.to_owned());
        while self.bytes > MAX_BUFFER_BYTES
            && let Some(oldest) = self.lines.pop_front()
        {
            self.bytes -= oldest.len();
            self.dropped_lines += 1;
        }
    }

    /// Returns the lines as one text, after a line that says how many were dropped, if any were.
    pub(super) fn contents(&self) -> String {
        let mut text = String::new();
        if self.dropped_lines > 0 {
            let message = format!("dropped the first {} lines", self.dropped_lines);
            text = own_line(Level::WARN, module_path!(), &message) + "\n";
        }
        for line in &self.lines {
            text.push_str(line);
            text.push('\n');
        }
        text
    }
}

/// A file that is renamed and started afresh whenever it would exceed [`MAX_FILE_BYTES`].
#[derive(Debug)]
pub(super) struct RotatingFile {
    path: PathBuf,
    file: File,
    size: u64,
}

impl RotatingFile {
    /// Opens or creates the file at `path` for appending, and makes it private to the user.
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        let file = File::options()
            .append(true)
            .create(true)
            .mode(FILE_MODE)
            .open(path)?;
        let metadata = file.metadata()?;
        if metadata.is_file() && metadata.permissions().mode() & 0o777 != FILE_MODE {
            file.set_permissions(Permissions::from_mode(FILE_MODE))?;
        }
        Ok(Self {
            path: path.to_owned(),
            file,
            size: metadata.len(),
        })
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    /// Appends `text`, which consists of whole lines. Rotates the file first if `text` would not
    /// fit.
    pub(super) fn append(&mut self, text: &str) -> io::Result<()> {
        let length = text.len() as u64;
        if self.size + length > MAX_FILE_BYTES {
            self.rotate()?;
        }
        self.file.write_all(text.as_bytes())?;
        self.size += length;
        Ok(())
    }

    /// Renames the file to `PATH.1`, which replaces the previous older part, and opens a new file.
    /// If the rename fails, empties the file instead.
    fn rotate(&mut self) -> io::Result<()> {
        if fs::rename(&self.path, rotated_path(&self.path)).is_ok() {
            *self = Self::open(&self.path)?;
        } else {
            // The log was moved or deleted, or its directory is not writable. Emptying the file
            // keeps it bounded and keeps the newest lines.
            self.file.set_len(0)?;
            self.size = 0;
        }
        Ok(())
    }
}
