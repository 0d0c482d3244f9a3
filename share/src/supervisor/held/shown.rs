//! Records which changes `diff` has shown, so that `apply` lands no others.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::{Held, Pending};
use crate::common::disk::digest;
use crate::{Error, Result};

/// The record of what `diff` showed: a fingerprint of each change.
pub(super) const SHOWN_FILE: &str = "shown.json";
type Shown = BTreeMap<String, String>;

/// One entry of the record.
struct Fingerprint<'a> {
    /// The file or ref, for error messages.
    path: &'a Path,
    /// Identifies the file or ref.
    key: String,
    /// Identifies the guest's version.
    held: String,
    /// Identifies the result of a merge. Its patch may leave out a part of the guest's version, so
    /// it vouches for this result alone.
    merged: Option<String>,
}

/// Returns a fingerprint of each changed file and each moved ref.
fn fingerprints(pending: &Pending) -> impl Iterator<Item = Fingerprint<'_>> {
    let key = |kind: &str, path: &Path| format!("{kind}{}", digest(path.as_os_str().as_bytes()));
    let files = pending.changes.iter().map(move |change| {
        let record = &change.record;
        // A version is a number and a string, so it always serialises.
        let held = digest(&serde_json::to_vec(&record.held).unwrap_or_default());
        let merged = record.merged.as_ref();
        Fingerprint {
            path: &change.path,
            key: key("file:", &change.path),
            merged: merged.map(|text| format!("{held}:{}:{:?}", digest(text), record.merged_mode)),
            held,
        }
    });
    let refs = pending.refs.iter().map(move |held| Fingerprint {
        path: Path::new(&held.name),
        key: key("ref:", &held.repository.join(&held.name)),
        held: held.id.clone(),
        merged: None,
    });
    files.chain(refs)
}

impl Held {
    /// Returns the changes at and beneath `paths`, or all changes if `paths` is empty. Also records
    /// them as shown. From then on, [`apply`](Self::apply) refuses any change that was not shown,
    /// or that has changed since. Fails if nothing is held at one of `paths`.
    ///
    /// In this and the other methods, a relative path is relative to the workspace.
    pub fn show(&mut self, paths: &[PathBuf]) -> Result<Pending> {
        let all = self.pending()?;
        let selection = self.select(paths, Some(&all))?;
        let mut shown = Shown::new();
        let mut selected = all;
        if !selection.is_all() {
            shown = self.held_dir.read(SHOWN_FILE)?.unwrap_or_default();
            selected = self.pending_in(&selection)?;
        }
        shown.extend(fingerprints(&selected).map(|it| (it.key, it.merged.unwrap_or(it.held))));
        self.held_dir.write(SHOWN_FILE, &shown, false)?;
        Ok(selected)
    }

    /// Fails if `diff` has been run, and did not show all of `pending` as it is now.
    pub(super) fn check_shown(&self, pending: &Pending) -> Result<()> {
        let Some(shown) = self.held_dir.read::<Shown>(SHOWN_FILE)? else {
            return Ok(());
        };
        for now in fingerprints(pending) {
            let path = now.path.into();
            match shown.get(&now.key) {
                Some(then) if *then == now.held || Some(then) == now.merged.as_ref() => {}
                Some(_) => return Err(Error::ChangedSinceShown { path }),
                None => return Err(Error::NotShown { path }),
            }
        }
        Ok(())
    }
}
