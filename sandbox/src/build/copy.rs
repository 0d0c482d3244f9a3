//! `COPY`, which needs no guest: files go from one tree straight into a layer's tar.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use belljar_images::{FileInfo, FileKind, Files};
use globset::GlobSet;
use sha2::{Digest, Sha256};

use super::ignore::{cleaned, glob, has_wildcard};
use super::overlay::Overlay;
use crate::{Error, Result};

/// As many as an image may have.
const MOST_ENTRIES: usize = 4_000_000;
/// For all their paths together, since links can make a few files look like many.
const MOST_PATH_BYTES: usize = 512 << 20;
const MOST_BYTES: u64 = 128 << 30;

/// What a `COPY` takes.
#[derive(Default)]
pub(super) struct Selection {
    /// Each directory comes before what is in it.
    items: Vec<Item>,
    /// How many sources there were, and whether any was a directory.
    sources: usize,
    has_directory: bool,
    path_bytes: usize,
}

struct Item {
    source: PathBuf,
    /// Its path within the target directory.
    name: PathBuf,
    info: FileInfo,
}

/// Where a `COPY` puts it.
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
    /// Finds `patterns` in `files`, which messages call `origin`.
    pub fn find(files: &dyn Files, patterns: &[String], origin: &str) -> Result<Self> {
        let mut selection = Self::default();
        for pattern in patterns {
            for path in matches(files, pattern)? {
                let source = files.resolve(&path).map_err(Error::file("copy", &path))?;
                let info = files.info(&source).map_err(Error::file("copy", &path))?;
                let info =
                    info.ok_or_else(|| Error::Refused(format!("{path:?} is not in {origin}")))?;
                selection.add(files, &path, source, info)?;
            }
        }
        let size = |item: &Item| match item.info.kind {
            FileKind::File(size) => size,
            _ => 0,
        };
        if selection
            .items
            .iter()
            .map(size)
            .fold(0, u64::saturating_add)
            > MOST_BYTES
        {
            return Err(Error::Refused(format!(
                "that is over {} GiB",
                MOST_BYTES >> 30
            )));
        }
        match selection.sources {
            0 => Err(Error::Refused(format!("nothing matches in {origin}"))),
            _ => Ok(selection),
        }
    }

    /// Of a directory, only the contents are taken.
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
        while let Some((directory, within)) = directories.pop() {
            for child in files
                .list(&directory)
                .map_err(Error::file("copy", &directory))?
            {
                let (source, name) = (directory.join(&child), within.join(&child));
                let Some(info) = files.info(&source).map_err(Error::file("copy", &source))? else {
                    continue;
                };
                if info.kind == FileKind::Directory {
                    directories.push((source.clone(), name.clone()));
                }
                spend(
                    &mut self.path_bytes,
                    source.as_os_str().len() + name.as_os_str().len(),
                )?;
                self.items.push(Item { source, name, info });
            }
            if self.items.len() > MOST_ENTRIES {
                return Err(Error::Refused(format!("that is over {MOST_ENTRIES} files")));
            }
        }
        Ok(())
    }

    /// A digest of names, modes and content. Times are left out, since a checkout changes them.
    pub fn fingerprint(&self, files: &dyn Files) -> Result<String> {
        self.read(files, |_, content| {
            io::copy(content, &mut io::sink()).map(drop)
        })
    }

    /// Writes the layer that puts the selection on `image`, and returns the fingerprint of what it read.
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
            return Err(Error::Refused(
                "there are several sources, so end the target with a /".into(),
            ));
        }
        let directory = if is_directory {
            &target
        } else {
            target.parent().unwrap_or(&target)
        };
        output.make_directories(directory).map_err(failed())?;

        let fingerprint = self.read(files, |item, content| {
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

    fn read(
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
                .and_then(|content| visit(item, &mut Digesting(content, &mut digest)))
                .map_err(Error::file("copy", &item.source))?;
        }
        Ok(format!("{:x}", digest.finalize()))
    }
}

fn spend(spent: &mut usize, bytes: usize) -> Result<()> {
    *spent = spent.saturating_add(bytes);
    match *spent > MOST_PATH_BYTES {
        true => Err(Error::Refused(format!(
            "the paths of that take over {} MiB",
            MOST_PATH_BYTES >> 20
        ))),
        false => Ok(()),
    }
}

/// The paths that fit `pattern`. One with no wildcard is its own match, whether or not it exists.
fn matches(files: &dyn Files, pattern: &str) -> Result<Vec<PathBuf>> {
    let (mut found, mut spent) = (vec![PathBuf::new()], 0);
    for part in cleaned(pattern).iter().map(|part| part.to_string_lossy()) {
        if !has_wildcard(&part) {
            spend(&mut spent, found.len().saturating_mul(part.len()))?;
            found.iter_mut().for_each(|path| path.push(&*part));
            continue;
        }
        let fits = GlobSet::new([glob(&part).map_err(Error::Refused)?]);
        let fits = fits.map_err(|_| Error::Refused("the pattern is too complex".into()))?;
        for parent in std::mem::take(&mut found) {
            let names = files
                .resolve(&parent)
                .and_then(|real| match files.info(&real)? {
                    Some(info) if info.kind == FileKind::Directory => files.list(&real),
                    _ => Ok(Vec::new()),
                });
            let names = names.map_err(Error::file("list", &parent))?;
            for name in names.iter().filter(|name| fits.is_match(name)) {
                spend(&mut spent, parent.as_os_str().len() + name.len())?;
                found.push(parent.join(name));
            }
            if found.len() > MOST_ENTRIES {
                return Err(Error::Refused(format!("that is over {MOST_ENTRIES} files")));
            }
        }
    }
    if has_wildcard(pattern) {
        found
            .retain(|path| !matches!(files.resolve(path).and_then(|it| files.info(&it)), Ok(None)));
    }
    Ok(found)
}

struct Digesting<'a, R>(R, &'a mut Sha256);

impl<R: Read> Read for Digesting<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1.update(&buffer[..count]);
        Ok(count)
    }
}
