//! Masked files, which the guest reads with placeholders for their secrets.

use std::path::Path;
use std::sync::Arc;

use belljar_policy::Layer;
use belljar_policy::paths::{Disposition, FileRule};
use belljar_share::{Host, MaskedFile, MaskedFiles};

use crate::dirs::Dirs;
use crate::error::{Error, Result};
use crate::event::RunEvent;
use crate::spec::Spec;

/// Masks the files in `copy`, a private copy of the directory `source`, as a sandbox in `source` with
/// these `rules` would see them. Deletes those that cannot be parsed. Returns the first few of either.
pub fn mask_copy(
    dirs: &Dirs,
    source: &Path,
    rules: &[FileRule],
    copy: &Path,
) -> Result<Vec<MaskedFile>> {
    let files = MaskedFiles::of_directory(source, rules, &dirs.local_root_path())?;
    Ok(files.mask_copy(copy)?)
}

/// Returns the file server's rules. A copy that is already masked is not masked again.
pub(super) fn rules(spec: &Spec) -> Vec<FileRule> {
    let mut rules = spec.policy.files.clone();
    if spec.shares.iter().any(|it| it.masked_source.is_some()) {
        rules.push(FileRule {
            pattern: "*".into(),
            disposition: Disposition::Unmask,
            origin: Layer::Default.into(),
        });
    }
    rules
}

/// Returns the files that have the real values behind the guest's placeholders.
pub(super) fn for_proxy(spec: &Spec, host: &Host) -> Result<Arc<MaskedFiles>> {
    let Some(source) = spec
        .shares
        .as_ref()
        .and_then(|it| it.masked_source.as_ref())
    else {
        return Ok(Arc::clone(host.masked_files()));
    };
    let files = MaskedFiles::of_directory(&source.dir, &source.rules, &spec.dirs.local_root_path());
    let files = Arc::new(files?);
    files.start_search().map_err(Error::io("start a thread"))?;
    Ok(files)
}

impl From<Vec<MaskedFile>> for RunEvent {
    fn from(files: Vec<MaskedFile>) -> Self {
        let mut masked = Vec::new();
        let mut unparsable = Vec::new();
        for file in files {
            let path = file.path.to_string_lossy().into_owned();
            match file.problem {
                Some(problem) => unparsable.push((path, problem)),
                None => masked.push(path),
            }
        }
        Self::FilesMasked { masked, unparsable }
    }
}
