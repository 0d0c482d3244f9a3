//! Streams layers into one EROFS image. Nothing of a layer is ever unpacked on the host.

mod erofs;
mod format;
#[cfg(feature = "fuzz")]
pub(crate) mod fuzz;
mod lookup;
mod read;
pub(crate) mod tar_stream;
mod tree;

#[cfg(test)]
pub(crate) mod rootfs_test;

use std::io::Read;
use std::path::Path;

use self::tar_stream::{Entry, EntryKind, TarStream};
use self::tree::{Directory, ImagePath, Kind, Node, Tree, bad_entry};
use crate::{Error, Result, limits};

pub(crate) struct Builder {
    tree: Tree,
    image: erofs::Writer,
}

impl Builder {
    pub fn create(path: &Path) -> Result<Self> {
        Ok(Self {
            tree: Tree::new(),
            image: erofs::Writer::create(path)?,
        })
    }

    /// Applies an uncompressed tar, called `what` in errors, on top of those before it.
    pub fn add_layer(&mut self, layer: impl Read, what: &str) -> Result<()> {
        self.image.resume()?;
        self.tree.begin_layer();
        let mut tar = TarStream::new(layer);
        while let Some(entry) = tar.next().map_err(|error| Error::reading(what, error))? {
            self.add(entry, &mut tar, what)?;
        }
        Ok(())
    }

    /// Makes the image whole. Further layers can be added, and it then has to be finished again.
    pub fn finish(&self) -> Result<()> {
        self.image.finish(&self.tree)
    }

    fn add(&mut self, entry: Entry, content: &mut impl Read, what: &str) -> Result<()> {
        let path = ImagePath::parse(&entry.path)?;
        if path.is_whiteout() {
            return self.tree.white_out(&path);
        }
        let mut attributes = entry.attributes;
        attributes.xattrs.retain(|(name, _)| is_portable(name));
        for (name, _) in &attributes.xattrs {
            limits::NAME.check(name.len())?;
        }
        let xattrs = attributes
            .xattrs
            .iter()
            .map(|(name, value)| name.len() + value.len());
        limits::XATTRS.check(xattrs.sum::<usize>())?;

        let kind = match entry.kind {
            EntryKind::HardLink(target) => {
                return self.tree.add_hard_link(&path, &ImagePath::parse(&target)?);
            }
            EntryKind::File { size, extents } => {
                self.image.append(size, &extents, content, what)?
            }
            EntryKind::Directory => Kind::Directory(Directory::default()),
            EntryKind::Symlink(target) => {
                limits::PATH.check(target.len())?;
                if target.is_empty() || target.contains(&0) {
                    return Err(bad_entry(&[&entry.path], "its target is not a path"));
                }
                attributes.mode = 0o777;
                Kind::Symlink(target.into())
            }
            EntryKind::CharDevice(major, minor) => Kind::CharDevice(major, minor),
            EntryKind::BlockDevice(major, minor) => Kind::BlockDevice(major, minor),
            EntryKind::Fifo => Kind::Fifo,
        };
        self.tree.add(&path, Node { attributes, kind })
    }
}

/// The guest's overlay would obey its own attributes, and a label belongs to the host that built
/// the image.
fn is_portable(xattr: &[u8]) -> bool {
    !xattr.starts_with(b"trusted.overlay.") && xattr != b"security.selinux"
}
