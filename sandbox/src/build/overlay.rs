//! Writes a layer that fits the image beneath it: its directories, its links and its users.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use belljar_images::{FileInfo, FileKind, Files, LayerWriter};

use crate::{Error, Result};

const MOST_ACCOUNTS_BYTES: u64 = 16 << 20;

/// A layer that is being written, and the image beneath it.
pub(super) struct Overlay<'a> {
    image: &'a dyn Files,
    writer: LayerWriter,
    pub owner: Option<(u32, u32)>,
    /// The directories that the image lacks.
    made: HashSet<PathBuf>,
    /// For hard links, by the source's inode.
    first_names: HashMap<usize, PathBuf>,
}

impl<'a> Overlay<'a> {
    pub fn new(image: &'a dyn Files, chown: Option<&str>, layer: File) -> Result<Self> {
        Ok(Self {
            image,
            writer: LayerWriter::new(layer),
            owner: chown.map(|spec| owner(image, spec)).transpose()?,
            made: HashSet::new(),
            first_names: HashMap::new(),
        })
    }

    /// `None` if nothing is there.
    pub fn is_directory(&self, path: &Path) -> io::Result<Option<bool>> {
        let info = self.image.info(path)?;
        Ok(info
            .map(|info| info.kind == FileKind::Directory)
            .or(self.made.contains(path).then_some(true)))
    }

    pub fn make_directories(&mut self, path: &Path) -> io::Result<()> {
        let now = SystemTime::UNIX_EPOCH
            .elapsed()
            .unwrap_or_default()
            .as_secs();
        let mut info = FileInfo::new(FileKind::Directory, 0o755, now.cast_signed());
        info.owner = self.owner.unwrap_or_default();
        let mut reached = PathBuf::new();
        for name in path {
            reached.push(name);
            if self.is_directory(&reached)? != Some(true) {
                self.add(&reached, info.clone(), &mut io::empty())?;
            }
        }
        Ok(())
    }

    /// A directory goes into what the image has there, even through a link, as at `/lib`.
    pub fn add(
        &mut self,
        path: &Path,
        mut info: FileInfo,
        content: &mut dyn Read,
    ) -> io::Result<()> {
        let is_directory = info.kind == FileKind::Directory;
        let real = match (path.parent(), path.file_name()) {
            (Some(parent), Some(name)) if !is_directory => self.image.resolve(parent)?.join(name),
            _ => self.image.resolve(path)?,
        };
        match self.is_directory(&real)? {
            Some(found) if found != is_directory => {
                let there = if found { "a directory" } else { "a file" };
                return Err(io::Error::other(format!(
                    "the image has {there} at {:?}",
                    Path::new("/").join(real)
                )));
            }
            Some(true) if real != path => return Ok(()),
            None if is_directory => drop(self.made.insert(real.clone())),
            _ => {}
        }
        if let Some(inode) = info.inode.filter(|_| !is_directory) {
            let first = self
                .first_names
                .entry(inode)
                .or_insert_with(|| real.clone());
            if *first != real {
                info.kind = FileKind::HardLink(first.clone());
            }
        }
        self.writer.add(&real, &info, content)
    }

    pub fn finish(self) -> Result<()> {
        self.writer.finish().map_err(Error::io("write the layer"))
    }
}

/// The ids for `USER[:GROUP]`, each a number or a name in the image's own files.
fn owner(image: &dyn Files, spec: &str) -> Result<(u32, u32)> {
    let ids = |table: &str, name: &str| {
        if let Ok(id) = name.parse() {
            return Ok((id, id));
        }
        let mut text = Vec::new();
        // An image without the file has no names.
        let _ = (image
            .resolve(table.as_ref())
            .and_then(|path| image.open(&path)))
        .and_then(|file| file.take(MOST_ACCOUNTS_BYTES).read_to_end(&mut text));
        let found = String::from_utf8_lossy(&text).lines().find_map(|line| {
            let mut fields = line
                .strip_prefix(name)?
                .strip_prefix(':')?
                .split(':')
                .skip(1);
            let id: u32 = fields.next()?.parse().ok()?;
            Some((
                id,
                fields.next().and_then(|gid| gid.parse().ok()).unwrap_or(id),
            ))
        });
        let found = found.or((name == "root").then_some((0, 0)));
        found.ok_or_else(|| {
            Error::Refused(format!(
                "{name:?} is not in the image's {table}. Give a number"
            ))
        })
    };
    match spec.split_once(':') {
        Some((user, group)) => Ok((ids("/etc/passwd", user)?.0, ids("/etc/group", group)?.0)),
        None => ids("/etc/passwd", spec),
    }
}

/// Writes the layer that gives `image` a directory, which is empty if it has that already.
pub(super) fn make_directory(
    image: &dyn Files,
    path: &Path,
    user: &str,
    layer: File,
) -> Result<()> {
    let mut output = Overlay::new(image, None, layer)?;
    // A stage may name its user before it makes it.
    output.owner = owner(image, user).ok();
    let made = image
        .resolve(path)
        .and_then(|real| output.make_directories(&real));
    made.map_err(Error::file("make", path))?;
    output.finish()
}
