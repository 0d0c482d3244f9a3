//! Selects the files of a `COPY`, an `ADD` or a bind mount, and writes them to a tar. That needs no
//! guest.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};

use belljar_images::{FileInfo, FileKind, Files, LayerWriter, StepLock};
use belljar_protocol::MOUNT_ENTRY;
use globset::GlobSet;
use sha2::{Digest, Sha256};

use super::chmod::Chmod;
use super::ignore::{Ignore, glob, has_wildcard, normalize};
use super::overlay::Overlay;
use super::{Error as BuildError, archive};
use crate::{Error, Result};

/// The same limit as for an image.
pub(super) const MAX_FILES: usize = 4_000_000;
/// The limit on the total length of all paths, since symlinks can give a few files many paths.
const MAX_PATH_BYTES: usize = 512 << 20;
pub(super) const MAX_CONTENT_BYTES: u64 = 128 << 30;

/// The files that a `COPY` reads.
#[derive(Default)]
pub(super) struct Selection {
    /// Each directory comes before its contents.
    items: Vec<Item>,
    /// The number of paths that the patterns matched.
    sources: usize,
    /// Whether any of those paths is a directory, or becomes one.
    has_directory: bool,
    path_bytes: usize,
}

/// One file, directory or symlink to copy.
struct Item {
    source: PathBuf,
    /// The item's path relative to the target directory.
    name: PathBuf,
    info: FileInfo,
    /// Whether it is a tar whose files are copied in its place.
    is_archive: bool,
}

/// Which of the matching files are copied, and how.
///
/// The `Debug` output is part of a cache key.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Filter {
    /// Patterns like those of a `.dockerignore`, for paths relative to the target.
    pub excludes: Vec<String>,
    /// Whether each path keeps its parent directories, from the root or from a `/./` in its pattern.
    pub parents: bool,
    /// Whether archives are unpacked.
    pub unpacks: bool,
}

/// Where a `COPY` writes, and with which owner and mode.
///
/// The `Debug` output is part of a cache key, so a rename here invalidates the cache.
#[derive(Clone, Debug)]
pub(super) struct Placement {
    /// An absolute path.
    pub target: PathBuf,
    /// Whether the target was written as a directory.
    pub is_directory: bool,
    pub chown: Option<String>,
    pub chmod: Option<Chmod>,
}

impl Selection {
    /// Selects what `patterns` match in `files`. `origin` describes `files` in error messages.
    /// Fails if a named path is missing, or the selection is over a size limit.
    pub fn find(
        files: &dyn Files,
        patterns: &[String],
        filter: &Filter,
        origin: &'static str,
    ) -> Result<Self> {
        let mut selection = Self::default();
        for pattern in patterns {
            let paths = expand_pattern(files, pattern, filter.parents)?;
            if filter.parents {
                let base = pattern.split_once("/./").map_or("", |(base, _)| base);
                let base_depth = normalize(base).iter().count();
                selection.add_with_parents(files, paths, base_depth, origin)?;
                continue;
            }
            for path in paths {
                let mut item = Item::find(files, &path, origin)?;
                selection.sources += 1;
                if item.info.kind == FileKind::Directory {
                    selection.add_contents(files, item.source, PathBuf::new())?;
                    continue;
                }
                item.name = path.file_name().unwrap_or_default().into();
                if filter.unpacks && matches!(item.info.kind, FileKind::File(_)) {
                    let probed = files.open(&item.source).and_then(archive::is_archive);
                    item.is_archive = probed.map_err(Error::file("copy", &path))?;
                    selection.has_directory |= item.is_archive;
                }
                selection.items.push(item);
            }
        }
        if !filter.excludes.is_empty() {
            let excludes = Ignore::parse(&filter.excludes.join("\n"));
            let excludes =
                excludes.map_err(|mistake| BuildError::InvalidPattern(mistake.reason))?;
            selection
                .items
                .retain(|item| !excludes.excludes(&item.name));
        }
        selection.check_size()
    }

    /// Selects the file or the directory at `path`, under the name that a mount's tar has for it.
    pub fn of_mount(files: &dyn Files, path: &str, origin: &'static str) -> Result<Self> {
        let mut selection = Self::default();
        let item = Item::find(files, &normalize(path), origin)?;
        selection.add_tree(files, item, MOUNT_ENTRY.into())?;
        selection.check_size()
    }

    fn check_size(self) -> Result<Self> {
        let mut content_bytes: u64 = 0;
        for item in &self.items {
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
        Ok(self)
    }

    /// Adds `paths`, each under its own path without the first `base_depth` names, and after its
    /// parents.
    fn add_with_parents(
        &mut self,
        files: &dyn Files,
        mut paths: Vec<PathBuf>,
        base_depth: usize,
        origin: &'static str,
    ) -> Result<()> {
        // `**` also matches what is inside a directory that it has matched.
        paths.sort();
        paths.dedup_by(|later, earlier| later.starts_with(earlier));
        let name_of = |path: &Path| PathBuf::from_iter(path.iter().skip(base_depth));
        let mut added = HashSet::new();
        for path in &paths {
            self.sources += 1;
            self.has_directory = true;
            let parents = Vec::from_iter(path.ancestors().skip(1));
            for parent in parents.into_iter().rev().skip(base_depth + 1) {
                if added.insert(parent) {
                    let mut item = Item::find(files, parent, origin)?;
                    item.name = name_of(parent);
                    self.items.push(item);
                }
            }
            let item = Item::find(files, path, origin)?;
            match name_of(path) {
                name if name.as_os_str().is_empty() => {
                    self.add_contents(files, item.source, name)?
                }
                name => self.add_tree(files, item, name)?,
            }
        }
        Ok(())
    }

    /// Adds `item` as `name`, with its contents if it is a directory.
    fn add_tree(&mut self, files: &dyn Files, mut item: Item, name: PathBuf) -> Result<()> {
        let directory = (item.info.kind == FileKind::Directory).then(|| item.source.clone());
        item.name.clone_from(&name);
        self.items.push(item);
        match directory {
            Some(source) => self.add_contents(files, source, name),
            None => Ok(()),
        }
    }

    /// Adds everything in the directory `source`, beneath the name `prefix`.
    fn add_contents(&mut self, files: &dyn Files, source: PathBuf, prefix: PathBuf) -> Result<()> {
        self.has_directory = true;
        let mut directories = vec![(source, prefix)];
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
                self.items.push(Item {
                    source,
                    name,
                    info,
                    is_archive: false,
                });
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

    /// Writes the layer that adds the selection to `image` to the file of `lock`, and returns the
    /// fingerprint of what was read. Creates the target's missing directories. Fails if several
    /// sources have a target that is not a directory.
    pub fn write(
        &self,
        files: &dyn Files,
        image: &dyn Files,
        placement: &Placement,
        lock: &StepLock,
    ) -> Result<String> {
        let mut output = Overlay::new(image, placement.chown.as_deref(), lock.file()?)?;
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
        if self.sources > 0 {
            output.make_directories(directory).map_err(failed())?;
        }

        let fingerprint = self.visit_and_hash(files, |item, content| {
            if item.is_archive {
                let spool = tempfile::tempfile_in(lock.scratch_path(""))?;
                return archive::unpack(content, spool, image, &target, &mut output);
            }
            let path = if is_directory {
                target.join(&item.name)
            } else {
                target.clone()
            };
            let mut info = item.info.clone();
            info.owner = output.owner.unwrap_or(info.owner);
            if let Some(chmod) = &placement.chmod {
                info.mode = chmod.apply(info.mode, info.kind == FileKind::Directory);
            }
            output.add(&path, info, content)
        })?;
        output.finish().map(|()| fingerprint)
    }

    /// Writes the selection to `tar` as it is, rewinds that, and returns the fingerprint of what was
    /// read.
    pub fn pack(&self, files: &dyn Files, mut tar: &File) -> Result<String> {
        let failed = || Error::io("prepare a mount");
        let mut writer = LayerWriter::new(tar.try_clone().map_err(failed())?);
        let fingerprint = self.visit_and_hash(files, |item, content| {
            writer.add(&item.name, &item.info, content)
        })?;
        writer
            .finish()
            .and_then(|()| tar.rewind())
            .map_err(failed())?;
        Ok(fingerprint)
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
            if item.is_archive {
                digest.update("unpacked\n");
            }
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

impl Item {
    /// Returns the item, still without a name, that `path` leads to. Fails if there is none.
    fn find(files: &dyn Files, path: &Path, origin: &'static str) -> Result<Self> {
        let source = files.resolve(path).map_err(Error::file("copy", path))?;
        let info = files.info(&source).map_err(Error::file("copy", path))?;
        let missing = || BuildError::SourceNotFound {
            path: path.into(),
            origin,
        };
        Ok(Self {
            info: info.ok_or_else(missing)?,
            source,
            name: PathBuf::new(),
            is_archive: false,
        })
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
/// not exist. If `is_deep`, `**` matches any number of directories.
fn expand_pattern(files: &dyn Files, pattern: &str, is_deep: bool) -> Result<Vec<PathBuf>> {
    let mut found = vec![PathBuf::new()];
    let mut path_bytes = 0;
    for part in normalize(pattern).iter().map(|part| part.to_string_lossy()) {
        if !has_wildcard(&part) {
            count_path_bytes(&mut path_bytes, found.len().saturating_mul(part.len()))?;
            found.iter_mut().for_each(|path| path.push(&*part));
            continue;
        }

        if is_deep && part == "**" {
            let mut beneath = Selection::default();
            for parent in &found {
                // A parent that is missing or is a file has nothing beneath it.
                let real = files.resolve(parent).map_err(Error::file("list", parent))?;
                let info = files.info(&real).map_err(Error::file("list", parent))?;
                if info.is_some_and(|info| info.kind == FileKind::Directory) {
                    beneath.add_contents(files, real, parent.clone())?;
                }
            }
            count_path_bytes(&mut path_bytes, beneath.path_bytes)?;
            beneath
                .items
                .retain(|it| it.info.kind == FileKind::Directory);
            found.extend(beneath.items.into_iter().map(|item| item.name));
            found.sort();
            found.dedup();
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
