//! Lends the file server an owner's permissions for a moment. `common/disk/lender.rs` says why.
//!
//! The guest could change the mode of every entry that gets a loan, so a loan gives it nothing new.

use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use belljar_policy::paths::Disposition;
use rustix::fs::OFlags;
use rustix::io::Errno;
use tracing::warn;

use crate::common::disk::{SET_ID_BITS, Store, check_path, fail, is_errno, kind_of, proc_fd_path};
use crate::common::messages::Target;
use crate::common::view::{Layer, View};

/// The most loans that the server needs at once, which is for the rename of a directory.
const MAX_LOANS: usize = 3;

/// The loans that the server has, oldest first.
#[derive(Default)]
pub(super) struct Loans(Vec<Loan>);

impl Loans {
    /// Makes a loan. In a store, `path` starts at the store's own directory.
    pub(super) fn lend(&mut self, view: &View, layer: Layer, path: &Path) -> io::Result<()> {
        if self.0.len() >= MAX_LOANS {
            return fail(Errno::NOMEM);
        }
        self.0.push(Loan::new(view, layer, path)?);
        Ok(())
    }

    pub(super) fn take_back(&mut self) {
        self.0.pop();
    }
}

/// Runs `call`. If that is refused, runs it again with full access to `path`, which is in the same
/// tree as `target`.
pub(super) fn with_access<T>(
    views: &[View],
    target: &Target,
    path: &Path,
    call: impl Fn() -> io::Result<T>,
) -> io::Result<T> {
    let refused = match call() {
        Err(error) if is_errno(&error, Errno::ACCESS) => error,
        other => return other,
    };
    let view = views.get(target.view).ok_or(Errno::INVAL)?;
    let path = match target.layer {
        Layer::Host => path.to_owned(),
        _ => Store::file(path),
    };
    let _loan = Loan::new(view, target.layer, &path).map_err(|_| refused)?;
    call()
}

/// Open entries, each with the permissions that it loses again when this is dropped.
struct Loan(Vec<(File, u32)>);

impl Loan {
    /// Fails with `EACCES` if there is nothing that may be lent.
    fn new(view: &View, layer: Layer, path: &Path) -> io::Result<Self> {
        check_path(Store::shared_path(path).unwrap_or(path))?;
        let root = match layer {
            Layer::Host if !view.config.writable => return fail(Errno::ROFS),
            Layer::Host => &view.host,
            _ => &view.store(layer)?.dir,
        };
        let mut loan = Self(Vec::new());
        let mut way: Vec<PathBuf> = path.ancestors().map(PathBuf::from).collect();
        while let Some(path) = way.pop() {
            let file = root.open(&path, OFlags::PATH)?;
            let meta = file.metadata()?;
            let wanted = if !meta.is_dir() {
                0o600
            } else if way.is_empty() {
                0o700
            } else {
                0o100
            };
            let added = wanted & !meta.mode();
            if added != 0 && may_lend(view, layer, &path, &meta) {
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

fn may_lend(view: &View, layer: Layer, path: &Path, meta: &Metadata) -> bool {
    // A file's other links may be guarded, or outside the share.
    let is_plain = meta.is_dir() || (meta.nlink() == 1 && meta.mode() & SET_ID_BITS == 0);
    let is_shared = || is_plain && view.disposition(path, kind_of(meta)) == Disposition::Share;
    meta.uid() == rustix::process::geteuid().as_raw() && (layer != Layer::Host || is_shared())
}

fn set_mode(file: &File, mode: u32) -> io::Result<()> {
    fs::set_permissions(proc_fd_path(file), Permissions::from_mode(mode))
}
