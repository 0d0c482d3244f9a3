//! Merges layers (tars of changes) into one image in EROFS, Linux's read-only filesystem, without
//! unpacking any of their files on the host.
//!
//! `tar_stream` reads a layer's entries. File content goes straight to the image through `erofs`,
//! and names and attributes go into the in-memory `tree`. After the last layer, `erofs` writes the
//! tree out.

mod erofs;
mod files;
mod format;
#[cfg(feature = "fuzz")]
pub(crate) mod fuzz;
mod lookup;
pub(crate) mod tar_stream;
mod tree;

#[cfg(test)]
pub(crate) mod rootfs_test;

use std::io::Read;
use std::path::Path;

pub use self::lookup::ImageFiles;
use self::tar_stream::{Entry, EntryKind, TarStream};
use self::tree::{Directory, ImagePath, Node, NodeKind, Tree, bad_entry};
use crate::{Error, Result, limits};

/// Builds an EROFS image from a series of layers.
pub(crate) struct RootfsBuilder {
    tree: Tree,
    writer: erofs::Writer,
}

impl RootfsBuilder {
    /// Creates the image file, which must not exist.
    pub fn create(path: &Path) -> Result<Self> {
        Ok(Self {
            tree: Tree::new(),
            writer: erofs::Writer::create(path)?,
        })
    }

    /// Applies an uncompressed tar on top of the earlier layers. `what` names the layer in errors.
    /// The image cannot be mounted again until [`finish`](Self::finish) is called. After an error,
    /// the layer may be partly applied.
    pub fn add_layer(&mut self, layer: impl Read, what: &str) -> Result<()> {
        self.writer.truncate_metadata()?;
        self.tree.begin_layer();
        let mut tar = TarStream::new(layer);
        while let Some(entry) = tar.next().map_err(|error| Error::from_read(what, error))? {
            self.add_entry(entry, &mut tar, what)?;
        }
        Ok(())
    }

    /// Writes the metadata, after which the image can be mounted. If more layers are added later,
    /// this must be called again.
    pub fn finish(&self) -> Result<()> {
        self.writer.finish(&self.tree)
    }

    /// Applies one tar entry: adds a file, or for a whiteout (a `.wh.` name) deletes files of
    /// earlier layers. A regular file's bytes are read from `content`. Drops the extended
    /// attributes that [`should_keep_xattr`] rejects.
    fn add_entry(&mut self, entry: Entry, content: &mut impl Read, what: &str) -> Result<()> {
        let path = ImagePath::parse(&entry.path)?;
        if path.is_whiteout() {
            return self.tree.apply_whiteout(&path);
        }

        let mut attributes = entry.attributes;
        attributes
            .xattrs
            .retain(|(name, _)| should_keep_xattr(name));
        for (name, _) in &attributes.xattrs {
            limits::MAX_NAME_BYTES.check(name.len())?;
        }
        let xattr_sizes = attributes
            .xattrs
            .iter()
            .map(|(name, value)| name.len() + value.len());
        limits::MAX_XATTR_BYTES.check(xattr_sizes.sum::<usize>())?;

        let kind = match entry.kind {
            EntryKind::HardLink(target) => {
                return self.tree.add_hard_link(&path, &ImagePath::parse(&target)?);
            }
            EntryKind::File { size, extents } => {
                self.writer.append_file(size, &extents, content, what)?
            }
            EntryKind::Directory => NodeKind::Directory(Directory::default()),
            EntryKind::Symlink(target) => {
                limits::MAX_PATH_BYTES.check(target.len())?;
                if target.is_empty() || target.contains(&0) {
                    return Err(bad_entry(&[&entry.path], "its target is not a path"));
                }
                attributes.mode = 0o777;
                NodeKind::Symlink(target.into())
            }
            EntryKind::CharDevice(major, minor) => NodeKind::CharDevice(major, minor),
            EntryKind::BlockDevice(major, minor) => NodeKind::BlockDevice(major, minor),
            EntryKind::Fifo => NodeKind::Fifo,
        };
        self.tree.add(&path, Node { attributes, kind })
    }
}

/// Returns false for overlayfs attributes, which the guest's overlay mount would act on, and for
/// SELinux labels, which are meaningful only on the computer that built the image.
fn should_keep_xattr(xattr: &[u8]) -> bool {
    !xattr.starts_with(b"trusted.overlay.") && xattr != b"security.selinux"
}
