//! The real values that a step gets by `RUN --mount=type=secret`, and the search for them in what
//! leaves the step.

use std::fmt;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::Path;

use aho_corasick::AhoCorasick;
use belljar_images::TarReader;
use belljar_mask::{Format, secret_values};
use belljar_supervisor::real_path;

use crate::{Error, Result, printable};

/// A shorter text could be in a layer by chance, so layers are not searched for it.
const MIN_STORED_BYTES: usize = 8;
/// The same for output, where a chance match costs little.
const MIN_SHOWN_BYTES: usize = 4;
/// The formats in which a secret that is a whole file may have its tokens and passwords.
const FORMATS: [Format; 6] = [
    Format::Dotenv,
    Format::Json,
    Format::Key,
    Format::Netrc,
    Format::Settings,
    Format::Toml,
];

/// A value for `RUN --mount=type=secret`. `Debug` does not show it.
#[derive(Clone)]
pub struct BuildSecret(pub(super) Vec<u8>);

impl BuildSecret {
    /// Makes a secret with this value.
    pub fn new(value: impl Into<Vec<u8>>) -> Self {
        Self(value.into())
    }

    /// Reads a secret of up to 1 MiB. Fails if `path` is a symlink from `project` to outside it,
    /// which a guest may have made.
    pub fn read(path: &Path, project: &Path) -> Result<Self> {
        crate::text_file::read_bytes(path, &[real_path(project)]).map(Self)
    }
}

impl fmt::Debug for BuildSecret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("BuildSecret(..)")
    }
}

/// Finds the secrets of one step.
#[derive(Clone)]
pub(super) struct SecretFinder {
    /// Finds each whole value, and the tokens and passwords in it.
    stored: AhoCorasick,
    /// The id of the secret of each pattern of `stored`.
    ids: Vec<String>,
    /// Finds `shown_texts`.
    shown: AhoCorasick,
    /// The tokens and passwords, and each line of each value.
    shown_texts: Vec<Vec<u8>>,
}

impl SecretFinder {
    /// Prepares the search for these secrets, each with its id.
    pub fn new<'a>(secrets: impl IntoIterator<Item = (&'a str, &'a BuildSecret)>) -> Result<Self> {
        let mut stored = Vec::new();
        let mut ids = Vec::new();
        let mut shown_texts = Vec::new();
        for (id, BuildSecret(value)) in secrets {
            // Most formats do not fit the value.
            let parsed = FORMATS.iter().flat_map(|it| secret_values(*it, value));
            let mut parts: Vec<&[u8]> = parsed.flatten().map(|(_, part)| part).collect();
            parts.push(value.trim_ascii());
            for part in parts.iter().filter(|it| it.len() >= MIN_STORED_BYTES) {
                stored.push(*part);
                ids.push(id.to_owned());
            }
            let lines = parts.iter().flat_map(|it| it.split(|byte| *byte == b'\n'));
            let lines = lines.map(<[u8]>::trim_ascii);
            shown_texts.extend(
                lines
                    .filter(|it| it.len() >= MIN_SHOWN_BYTES)
                    .map(Vec::from),
            );
        }
        let failed = |_| Error::io("prepare the search for secrets")(io::ErrorKind::OutOfMemory);
        Ok(Self {
            stored: AhoCorasick::new(stored).map_err(failed)?,
            shown: AhoCorasick::new(&shown_texts).map_err(failed)?,
            ids,
            shown_texts,
        })
    }

    /// Returns the texts that no log may have.
    pub fn texts(&self) -> impl Iterator<Item = &str> {
        self.shown_texts.iter().flat_map(|it| str::from_utf8(it))
    }

    /// Returns `line` with an asterisk for each byte of a secret.
    pub fn redact(&self, line: &[u8]) -> Vec<u8> {
        let mut redacted = line.to_vec();
        for found in self.shown.find_overlapping_iter(line) {
            redacted[found.range()].fill(b'*');
        }
        redacted
    }

    /// Searches a tar. Returns the id of a secret that is in it, and where. Both are escaped.
    pub fn find_in_tar(&self, mut tar: &File) -> io::Result<Option<(String, String)>> {
        tar.rewind()?;
        let Some(id) = self.find(tar)? else {
            return Ok(None);
        };
        tar.rewind()?;
        let mut place = "a file's name or attributes".to_owned();
        let mut entries = TarReader::new(tar)?;
        // The secret has been found, so a malformed tar only leaves the place unknown.
        while let Ok(Some((path, _))) = entries.next_entry() {
            if let Ok(Some(_)) = self.find((&mut entries).take(tar.metadata()?.len())) {
                let path = self.redact(path.as_os_str().as_encoded_bytes());
                place = printable(format!("/{}", String::from_utf8_lossy(&path)));
                break;
            }
        }
        Ok(Some((printable(id), place)))
    }

    fn find(&self, content: impl Read) -> io::Result<Option<&str>> {
        if self.ids.is_empty() {
            return Ok(None);
        }
        let found = self.stored.stream_find_iter(content).next().transpose()?;
        Ok(found.map(|found| self.ids[found.pattern()].as_str()))
    }
}
