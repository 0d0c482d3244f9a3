//! The broker's part in extended attributes: it reads and changes them for the file server.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::Errno;

use super::loans::with_access;
use super::{FileVolume, broker};
use crate::common::disk::fail;
use crate::common::messages::Target;
use crate::common::view::View;
use crate::common::xattrs::{self, XattrCall};

/// A file that the server may read, or may change.
struct Subject<'a> {
    file: File,
    /// `None` for a file that has no name in any view.
    target: Option<&'a Target>,
    views: &'a [View],
}

impl Subject<'_> {
    fn with_access<T>(&self, call: impl Fn(&File) -> io::Result<T>) -> io::Result<T> {
        match self.target {
            Some(target) => with_access(self.views, target, &target.path, || call(&self.file)),
            None => call(&self.file),
        }
    }

    fn get(&self, name: &[u8]) -> io::Result<Option<Vec<u8>>> {
        self.check_mode(0o004)?;
        self.with_access(|file| xattrs::get(file, name))
    }

    fn set(&self, name: &[u8], value: Option<&[u8]>) -> io::Result<()> {
        self.check_mode(0o002)?;
        self.with_access(|file| xattrs::set(file, name, value))
    }

    /// The server has no capabilities, so a supervisor that is root must not use its own on another
    /// user's file. Fails unless the mode of such a file gives everyone `permission`.
    fn check_mode(&self, permission: u32) -> io::Result<()> {
        let meta = self.file.metadata()?;
        let is_privileged = rustix::process::geteuid().is_root() && meta.uid() != 0;
        if is_privileged && meta.mode() & permission == 0 {
            return fail(Errno::ACCESS);
        }
        Ok(())
    }
}

/// Runs `call` on `target`, or else on the `passed` file. Returns the file for the reply.
pub(super) fn handle(
    target: Option<&Target>,
    call: XattrCall,
    passed: Option<OwnedFd>,
    views: &[View],
    volumes: &[FileVolume],
) -> io::Result<Option<File>> {
    let writes = matches!(call, XattrCall::Set(..));
    let file = match target {
        Some(target) if writes => broker::open_target(target, views)?,
        Some(target) => broker::open_target_to_read(target, views)?,
        None if writes => broker::check_passed_file(passed, volumes)?,
        None => check_readable(passed, volumes)?,
    };
    let subject = Subject {
        file,
        target,
        views,
    };

    let reply = match call {
        XattrCall::List => {
            let names = xattrs::list(&subject.file)?;
            (!names.is_empty()).then(|| [names.join(&0), vec![0]].concat())
        }
        XattrCall::Get(name) => subject.get(&name)?,
        XattrCall::Set(name, value) => {
            subject.set(&name, value.as_deref())?;
            None
        }
        XattrCall::CopyTo(target) => {
            let copy = Subject {
                file: broker::open_target(&target, views)?,
                target: Some(&target),
                views,
            };
            for name in xattrs::list(&subject.file)? {
                copy.set(&name, subject.get(&name)?.as_deref())?;
            }
            None
        }
    };
    reply.as_deref().map(file_with).transpose()
}

/// Like [`broker::check_passed_file`], but also accepts a read-only volume.
fn check_readable(passed: Option<OwnedFd>, volumes: &[FileVolume]) -> io::Result<File> {
    let file = File::from(passed.ok_or(Errno::BADF)?);
    let meta = file.metadata()?;
    let id = (meta.dev(), meta.ino());
    if volumes.iter().any(|volume| volume.is_file(id)) {
        return Ok(file);
    }
    broker::check_passed_file(Some(file.into()), volumes)
}

fn file_with(content: &[u8]) -> io::Result<File> {
    let mut file = File::from(memfd_create("xattr", MemfdFlags::CLOEXEC)?);
    file.write_all(content)?;
    file.rewind()?;
    Ok(file)
}
