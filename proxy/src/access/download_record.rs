//! Keeps the download locations that package indexes have listed, for a project's later runs.
//!
//! A package manager caches an index's pages, as cargo does with `config.json`. In a later run it
//! goes straight to the download, and that run's proxy never sees the page that names it.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::PathBuf;

use belljar_policy::packages::Download;
use tracing::warn;

/// An index has only a few locations. The limit is for a guest that seeks out more.
const MAX_LOCATIONS: usize = 64;

/// A file with one location on each line, as JSON. No guest can reach it.
pub(super) struct DownloadRecord(PathBuf);

impl DownloadRecord {
    pub fn new(path: PathBuf) -> Self {
        Self(path)
    }

    /// Returns the locations. A line that a crash has cut short is left out.
    pub fn read(&self) -> Vec<Download> {
        let text = fs::read_to_string(&self.0).unwrap_or_else(|error| {
            if error.kind() != ErrorKind::NotFound {
                warn!(%error, "cannot read the record of download locations");
            }
            String::new()
        });
        let parsed = text.lines().map(serde_json::from_str);
        parsed.filter_map(Result::ok).collect()
    }

    /// Appends `download`, unless the record has it or is full.
    pub fn add(&self, download: &Download) {
        let known = self.read();
        if known.len() >= MAX_LOCATIONS || known.contains(download) {
            return;
        }
        let append = || -> io::Result<()> {
            // One write, so that the lines of two sandboxes do not mix.
            let line = format!("\n{}", serde_json::to_string(download)?);
            let mut file = File::options().create(true).append(true).open(&self.0)?;
            file.write_all(line.as_bytes())
        };
        if let Err(error) = append() {
            warn!(%error, "cannot record a download location");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn is_bounded_and_survives_a_cut_line() {
        let directory = tempfile::tempdir().unwrap();
        let record = DownloadRecord::new(directory.path().join("record"));
        fs::write(&record.0, "{\"host\": \"cut.te").unwrap();
        let location = |n| Download::from_link(&format!("https://files.test/{n}/a")).unwrap();
        for n in (0..100).flat_map(|n| [n, n]) {
            record.add(&location(n));
        }
        let expected: Vec<_> = (0..MAX_LOCATIONS).map(location).collect();
        assert_eq!(record.read(), expected);
    }
}
