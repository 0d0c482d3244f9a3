//! Implements `COPY`. It needs no guest, because files go straight from their source into a layer's
//! tar.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use belljar_images::{FileInfo, FileKind, Files};
use globset::GlobSet;
use sha2::{Digest, Sha256};

use super::Error as BuildError;
use super::ignore::{glob, has_wildcard, normalize};
use super::overlay::Overlay;
use crate::{Error, Result};

/// The same limit as for an image.
const MAX_FILES: usize = 4_000_000;
/// The limit on the total length of all paths, since symlinks can give a few files many paths.
const MAX_PATH_BYTES: usize = 512 << 20;
const MAX_CONTENT_BYTES: u64 = 128 << 30;

/// The files that a `COPY` reads.
#[derive(Default)]
pub(super) struct Selection {
    /// Each directory comes before its contents.
    items: Vec<Item>,
    /// The number of paths that the patterns matched.
    sources: usize,
    /// Whether any of those paths is a directory.
    has_directory: bool,
    path_bytes: usize,
}

/// One file, directory or symlink to copy.
struct Item {
    source: PathBuf,
    /// The item's path relative to the target directory.
    name: PathBuf,
    info: FileInfo,
}

/// Where a `COPY` writes, and with which owner and mode.
///
/// The `Debug` output is part of a cache key, so a rename here invalidates the cache.
#[derive(Debug)]
pub(super) struct Placement {
    /// An absolute path.
    pub target: PathBuf,
    /// Whether the target was written as a directory.
    pub is_directory: bool,
    pub chown: Option<String>,
    pub chmod: Option<u32>,
}

impl Selection {
    /// Selects what `patterns` match in `files`. `origin` describes `files` in error messages.
    /// Fails if a named path is missing, nothing matches, or the selection is over a size limit.
    pub fn find(files: &dyn Files, patterns: &[String], origin: &'static str) -> Result<Self> {
        let mut selection = Self::default();
        for pattern in patterns {
            for path in expand_pattern(files, pattern)? {
                let source = files.resolve(&path).map_err(Error::file("copy", &path))?;
                let info = files.info(&source).map_err(Error::file("copy", &path))?;
                let info = info.ok_or_else(|| BuildError::SourceNotFound {
                    path: path.clone(),
                    origin,
                })?;
                selection.add(files, &path, source, info)?;
            }
        }

        let mut content_bytes: u64 = 0;
        for item in &selection.items {
            if let FileKind::File(size) = item.info.kind {
                content_bytes = content_bytes.saturating_add(size);
            }
        }
        if content_bytes > MAX_CONTENT_BYTES {
            return Err(BuildError::CopyTooLarge {
                limit: MAX_CONTENT_BYTES,
            }
            .into());
        }
        if selection.sources == 0 {
            return Err(BuildError::NoMatch { origin }.into());
        }
        Ok(selection)
    }

    /// Adds a file, or the contents of a directory. `source` is `named` with its symlinks resolved.
    fn add(
        &mut self,
        files: &dyn Files,
        named: &Path,
        source: PathBuf,
        info: FileInfo,
    ) -> Result<()> {
        self.sources += 1;
        if info.kind != FileKind::Directory {
            let name = named.file_name().unwrap_or_default().into();
            self.items.push(Item { source, name, info });
            return Ok(());
        }

        self.has_directory = true;
        let mut directories = vec![(source, PathBuf::new())];
        while let Some((directory, relative)) = directories.pop() {
            for child in files
                .list(&directory)
                .map_err(Error::file("copy", &directory))?
            {
                let source = directory.join(&child);
                let name = relative.join(&child);
                let Some(info) = files.info(&source).map_err(Error::file("copy", &source))? else {
                    continue;
                };
                if info.kind == FileKind::Directory {
                    directories.push((source.clone(), name.clone()));
                }
                count_path_bytes(
                    &mut self.path_bytes,
                    source.as_os_str().len() + name.as_os_str().len(),
                )?;
                self.items.push(Item { source, name, info });
            }
            if self.items.len() > MAX_FILES {
                return Err(BuildError::TooManyFiles { limit: MAX_FILES }.into());
            }
        }
        Ok(())
    }

    /// Reads every selected file, and returns a digest of names, modes and content. Times are left
    /// out, since a checkout changes them.
    pub fn fingerprint(&self, files: &dyn Files) -> Result<String> {
        self.visit_and_hash(files, |_, content| {
            io::copy(content, &mut io::sink()).map(drop)
        })
    }

    /// Writes the layer that adds the selection to `image`, and returns the fingerprint of what was
    /// read. Creates the target's missing directories. Fails if several sources have a target that
    /// is not a directory.
    pub fn write(
        &self,
        files: &dyn Files,
        image: &dyn Files,
        placement: &Placement,
        layer: File,
    ) -> Result<String> {
        let mut output = Overlay::new(image, placement.chown.as_deref(), layer)?;
        let failed = || Error::file("copy to", &placement.target);
        let target = image.resolve(&placement.target).map_err(failed())?;
        let exists = output.is_directory(&target).map_err(failed())? == Some(true);
        let is_directory = placement.is_directory || self.has_directory || exists;
        if !is_directory && self.sources > 1 {
            return Err(BuildError::TargetNotDirectory.into());
        }
        let directory = if is_directory {
            &target
        } else {
            target.parent().unwrap_or(&target)
        };
        output.make_directories(directory).map_err(failed())?;

        let fingerprint = self.visit_and_hash(files, |item, content| {
            let path = if is_directory {
                target.join(&item.name)
            } else {
                target.clone()
            };
            let mut info = item.info.clone();
            info.owner = output.owner.unwrap_or(info.owner);
            info.mode = placement.chmod.unwrap_or(info.mode);
            output.add(&path, info, content)
        })?;
        output.finish().map(|()| fingerprint)
    }

    /// Calls `visit` with each item and its content, and returns the fingerprint.
    fn visit_and_hash(
        &self,
        files: &dyn Files,
        mut visit: impl FnMut(&Item, &mut dyn Read) -> io::Result<()>,
    ) -> Result<String> {
        let mut digest =
            Sha256::new_with_prefix(format!("{} {}", self.sources, self.has_directory));
        for item in &self.items {
            digest.update(format!(
                "{:?} {:?} {:o}\n",
                item.name, item.info.kind, item.info.mode
            ));
            let content: io::Result<Box<dyn Read>> = match item.info.kind {
                FileKind::File(size) => files
                    .open(&item.source)
                    .map(|it| Box::new(it.take(size)) as _),
                _ => Ok(Box::new(io::empty())),
            };
            content
                .and_then(|content| visit(item, &mut HashingReader(content, &mut digest)))
                .map_err(Error::file("copy", &item.source))?;
        }
        Ok(format!("{:x}", digest.finalize()))
    }
}

/// Adds `bytes` to `total`. Fails if the total is then over the limit.
fn count_path_bytes(total: &mut usize, bytes: usize) -> Result<()> {
    *total = total.saturating_add(bytes);
    if *total > MAX_PATH_BYTES {
        return Err(BuildError::PathsTooLong {
            limit: MAX_PATH_BYTES,
        }
        .into());
    }
    Ok(())
}

/// Returns the paths that match `pattern`. A pattern without a wildcard is returned even if it does
/// not exist.
fn expand_pattern(files: &dyn Files, pattern: &str) -> Result<Vec<PathBuf>> {
    let mut found = vec![PathBuf::new()];
    let mut path_bytes = 0;
    for part in normalize(pattern).iter().map(|part| part.to_string_lossy()) {
        if !has_wildcard(&part) {
            count_path_bytes(&mut path_bytes, found.len().saturating_mul(part.len()))?;
            found.iter_mut().for_each(|path| path.push(&*part));
            continue;
        }

        let matcher = GlobSet::new([glob(&part).map_err(BuildError::InvalidPattern)?]);
        let matcher =
            matcher.map_err(|_| BuildError::InvalidPattern("the pattern is too complex".into()))?;
        for parent in std::mem::take(&mut found) {
            let names = files
                .resolve(&parent)
                .and_then(|real| match files.info(&real)? {
                    Some(info) if info.kind == FileKind::Directory => files.list(&real),
                    _ => Ok(Vec::new()),
                });
            let names = names.map_err(Error::file("list", &parent))?;
            for name in names.iter().filter(|name| matcher.is_match(name)) {
                count_path_bytes(&mut path_bytes, parent.as_os_str().len() + name.len())?;
                found.push(parent.join(name));
            }
            if found.len() > MAX_FILES {
                return Err(BuildError::TooManyFiles { limit: MAX_FILES }.into());
            }
        }
    }

    // The components after the last wildcard were appended unchecked.
    if has_wildcard(pattern) {
        found
            .retain(|path| !matches!(files.resolve(path).and_then(|it| files.info(&it)), Ok(None)));
    }
    Ok(found)
}

/// A reader that adds all that it reads to a digest.
struct HashingReader<'a, R>(R, &'a mut Sha256);

impl<R: Read> Read for HashingReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1.update(&buffer[..count]);
        Ok(count)
    }
}
