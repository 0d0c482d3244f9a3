//! Lends the file server an owner's permissions for a moment. `common/disk/lender.rs` says why.
//!
//! The guest could change the mode of every entry that gets a loan, so a loan gives it nothing new.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use belljar_policy::paths::Disposition;
use rustix::io::Errno;

use crate::common::disk::{SET_ID_BITS, Store, check_path, fail, is_errno, kind_of};
use crate::common::messages::Target;
use crate::common::view::{Layer, View};
use crate::supervisor::loan::Loan;

/// The most loans that the server needs at once, which is for the rename of a directory.
const MAX_LOANS: usize = 3;

/// The loans that the server has, oldest first.
#[derive(Default)]
pub(super) struct Loans(Vec<Loan>);

impl Loans {
    /// Makes a loan. In a store, `path` starts at the store's own directory.
    pub(super) fn lend(
        &mut self,
        view: &View,
        layer: Layer,
        path: &Path,
        is_for_journal: bool,
    ) -> io::Result<()> {
        if self.0.len() >= MAX_LOANS {
            return fail(Errno::NOMEM);
        }
        self.0.push(lend(view, layer, path, is_for_journal)?);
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
    let _loan = lend(view, target.layer, &path, false).map_err(|_| refused)?;
    call()
}

/// Fails with `EACCES` if there is nothing that may be lent.
fn lend(view: &View, layer: Layer, path: &Path, is_for_journal: bool) -> io::Result<Loan> {
    check_path(Store::shared_path(path).unwrap_or(path))?;
    let root = match layer {
        Layer::Host if !view.config.writable => return fail(Errno::ROFS),
        Layer::Host => &view.host,
        _ => &view.store(layer)?.dir,
    };
    Loan::new(root, path, |path, meta| {
        // A file's other links may be guarded, or outside the share, so the guest must not read it.
        let links_allow = meta.nlink() == 1 || is_for_journal;
        let is_plain = meta.is_dir() || (links_allow && meta.mode() & SET_ID_BITS == 0);
        let is_shared = || view.disposition(path, kind_of(meta)) == Disposition::Share;
        layer != Layer::Host || (is_plain && is_shared())
    })
}
