//! Writes the tar of a new layer, which is one set of changes to an image's files.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use tar::{EntryType, Header};

use crate::compression::{CHUNK_SIZE, Compression};
use crate::rootfs::tar_stream::{EntryKind, TarStream};
use crate::{FileInfo, FileKind};

/// Writes a layer as an uncompressed tar.
pub struct LayerWriter(tar::Builder<BufWriter<File>>);

impl LayerWriter {
    /// Returns a writer to `file`, which must be empty.
    pub fn new(file: File) -> Self {
        Self(tar::Builder::new(BufWriter::with_capacity(
            CHUNK_SIZE, file,
        )))
    }

    /// Adds an entry at a relative path. `content` is read only for a regular file, up to its size.
    /// Fails if `content` is shorter than that, or if a name in `path` starts with `.wh.`, the
    /// prefix with which a layer deletes a file.
    pub fn add(&mut self, path: &Path, info: &FileInfo, content: impl Read) -> io::Result<()> {
        if path.iter().any(|name| name.as_bytes().starts_with(b".wh.")) {
            return Err(io::Error::other(
                "in a layer, a name that begins with `.wh.` would delete a file",
            ));
        }

        let keys: Vec<String> = info
            .xattrs
            .iter()
            .map(|(name, _)| format!("SCHILY.xattr.{}", String::from_utf8_lossy(name)))
            .collect();
        let values = info.xattrs.iter().map(|(_, value)| value.as_slice());
        let mut records: Vec<(&str, &[u8])> = keys.iter().map(String::as_str).zip(values).collect();

        let mut header = Header::new_gnu();
        let (kind, size) = match info.kind {
            FileKind::Directory => (EntryType::Directory, 0),
            FileKind::File(size) => (EntryType::Regular, size),
            FileKind::Symlink(_) => (EntryType::Symlink, 0),
            FileKind::HardLink(_) => (EntryType::Link, 0),
            FileKind::CharDevice(..) => (EntryType::Char, 0),
            FileKind::BlockDevice(..) => (EntryType::Block, 0),
            FileKind::Fifo => (EntryType::Fifo, 0),
        };
        match &info.kind {
            FileKind::Symlink(target) | FileKind::HardLink(target) => {
                let target = target.as_os_str().as_bytes();
                // A target that does not fit the header goes in a PAX record.
                if header.set_link_name_literal(target).is_err() {
                    records.push(("linkpath", target));
                }
            }
            &FileKind::CharDevice(major, minor) | &FileKind::BlockDevice(major, minor) => {
                header.set_device_major(major)?;
                header.set_device_minor(minor)?;
            }
            _ => {}
        }
        header.set_entry_type(kind);
        header.set_size(size);
        header.set_mode(info.mode);
        header.set_uid(info.owner.0.into());
        header.set_gid(info.owner.1.into());
        // A time before 1970 is stored as zero.
        header.set_mtime(info.mtime.try_into().unwrap_or(0));

        if !records.is_empty() {
            self.0.append_pax_extensions(records)?;
        }
        let mut content = content.take(size);
        self.0.append_data(&mut header, path, &mut content)?;
        if content.limit() > 0 {
            return Err(io::Error::other("it shrank while it was being read"));
        }
        Ok(())
    }

    /// Adds the contents of a tar's top directory, such as npm's `package/`, under `target`. The
    /// tar may be compressed.
    ///
    /// The files belong to root and are readable by all users. Each gets mode 755 or 644, and no
    /// extended attributes. Fails on a device or a named pipe.
    pub fn add_archive(&mut self, archive: File, target: &Path) -> io::Result<()> {
        let mut tar = TarStream::new(Compression::detect_file(&archive)?.decode(archive)?);
        while let Some(entry) = tar.next()? {
            let kind = match entry.kind {
                EntryKind::Directory => FileKind::Directory,
                EntryKind::File { size, .. } => FileKind::File(size),
                EntryKind::Symlink(to) => FileKind::Symlink(OsStr::from_bytes(&to).into()),
                EntryKind::HardLink(to) => FileKind::HardLink(reroot(&to, target)),
                _ => return Err(io::Error::other("it holds a device or a named pipe")),
            };
            let is_executable = kind == FileKind::Directory || entry.attributes.mode & 0o111 != 0;
            let mode = if is_executable { 0o755 } else { 0o644 };
            let info = FileInfo::new(kind, mode, entry.attributes.mtime);
            self.add(&reroot(&entry.path, target), &info, &mut tar)?;
        }
        Ok(())
    }

    /// Writes the tar's end marker and flushes the file.
    pub fn finish(self) -> io::Result<()> {
        self.0.into_inner()?.flush()
    }
}

/// Replaces the first component of `path` with `target`, and returns the result as a relative path.
fn reroot(path: &[u8], target: &Path) -> PathBuf {
    let below_top = Path::new(OsStr::from_bytes(path))
        .components()
        .filter(|part| *part != Component::CurDir)
        .skip(1);
    let parts = target.components().chain(below_top);
    parts.filter(|part| *part != Component::RootDir).collect()
}

#[cfg(test)]
mod tests {
    use std::io::Seek;

    use super::*;
    use crate::fixtures::{Layer, gzip};

    /// Adds `archive` to a layer under `/opt/tool`, and returns each entry as `PATH MODE UID`.
    fn repacked(archive: Layer) -> io::Result<Vec<String>> {
        let mut compressed = tempfile::tempfile()?;
        compressed.write_all(&gzip(&archive.tar()))?;
        compressed.rewind()?;

        let mut layer = tempfile::tempfile()?;
        let mut writer = LayerWriter::new(layer.try_clone()?);
        writer.add_archive(compressed, "/opt/tool".as_ref())?;
        writer.finish()?;
        layer.rewind()?;

        let mut tar = TarStream::new(layer);
        let entries = std::iter::from_fn(|| tar.next().unwrap()).map(|entry| {
            let path = entry.path.escape_ascii();
            let attributes = entry.attributes;
            format!("{path} {:o} {}", attributes.mode, attributes.uid)
        });
        Ok(entries.collect())
    }

    /// The files go under the target, belong to root and are readable by all users.
    #[test]
    fn add_archive_under_target() {
        let archive = Layer::default()
            .with(0o4700, 7, 7)
            .file("./package/bin/run", "x");
        let archive = archive.with(0o600, 7, 7).file("package/data", "y");
        assert_eq!(
            repacked(archive).unwrap(),
            ["opt/tool/bin/run 755 0", "opt/tool/data 644 0"]
        );
        for name in ["package/../../etc/passwd", "package/.wh.old"] {
            assert!(repacked(Layer::default().file(name, "")).is_err(), "{name}");
        }
    }
}
