//! A tree with one file in it, as which a download or a here-document is copied.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use belljar_images::{FileInfo, FileKind, Files};

pub(super) struct LoneFile {
    pub name: OsString,
    pub mode: u32,
    pub content: File,
}

impl Files for LoneFile {
    fn info(&self, path: &Path) -> io::Result<Option<FileInfo>> {
        if path.as_os_str().is_empty() {
            return Ok(Some(FileInfo::new(FileKind::Directory, 0o755, 0)));
        }
        let metadata = self.content.metadata()?;
        let info = FileInfo::new(FileKind::File(metadata.len()), self.mode, metadata.mtime());
        Ok((path == self.name).then_some(info))
    }

    fn list(&self, _: &Path) -> io::Result<Vec<OsString>> {
        Ok(vec![self.name.clone()])
    }

    fn open(&self, _: &Path) -> io::Result<Box<dyn Read + '_>> {
        (&self.content).rewind()?;
        Ok(Box::new(&self.content))
    }
}
