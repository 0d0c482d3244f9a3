//! Gives the user an owner's permissions on the way to a path, for a moment.

use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use rustix::fs::OFlags;
use rustix::io::Errno;
use tracing::warn;

use crate::common::disk::{RootDir, fail, proc_fd_path};

/// Open entries, each with the permissions that it loses again when this is dropped.
#[derive(Debug)]
pub(crate) struct Loan(Vec<(File, u32)>);

impl Loan {
    /// Gives the owner full access to `path`, and lets it search the directories above. Changes
    /// only the user's own entries that `may_lend` accepts, and fails with `EACCES` if that is none.
    pub(crate) fn new(
        root: &RootDir,
        path: &Path,
        may_lend: impl Fn(&Path, &Metadata) -> bool,
    ) -> io::Result<Self> {
        let user = rustix::process::geteuid().as_raw();
        let mut loan = Self(Vec::new());
        let mut way: Vec<&Path> = path.ancestors().collect();
        while let Some(path) = way.pop() {
            // If nothing is there, the caller's own call will say so.
            let Ok(file) = root.open(path, OFlags::PATH) else {
                break;
            };
            let meta = file.metadata()?;
            let wanted = if !meta.is_dir() {
                0o600
            } else if way.is_empty() {
                0o700
            } else {
                0o100
            };
            let added = wanted & !meta.mode();
            if added != 0 && meta.uid() == user && may_lend(path, &meta) {
                set_mode(&file, meta.mode() | added)?;
                loan.0.push((file, added));
            }
        }
        if loan.0.is_empty() {
            return fail(Errno::ACCESS);
        }
        Ok(loan)
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        for (file, added) in &self.0 {
            let meta = file.metadata();
            if let Err(error) = meta.and_then(|meta| set_mode(file, meta.mode() & !added)) {
                warn!(%error, "cannot take back a permission");
            }
        }
    }
}

fn set_mode(file: &File, mode: u32) -> io::Result<()> {
    fs::set_permissions(proc_fd_path(file), Permissions::from_mode(mode))
}
