//! Replaces the secrets in a job's working copy with placeholders, before any guest sees it.
//!
//! The copy itself is masked, and not only the guest's view of it. So nothing that is made from the
//! copy has a real value, and the job's edit of such a file is in the result like any other.

use std::path::Path;

use belljar_sandbox::policy::Policy;
use belljar_sandbox::policy::paths::Disposition;
use belljar_sandbox::{Builder, Error as SandboxError, printable, workspace};

use super::Result;
use super::source::Source;
use crate::blocking::spawn_blocking;
use crate::host::{Host, rule_for_all_files};

/// Masks `copy`, and returns a note for the result if that changed any file. A clone has only
/// committed files, which are left alone.
pub(super) async fn mask_copy(
    source: &Source,
    copy: &Path,
    policy: &Policy,
    host: &Host,
) -> Result<Option<String>> {
    let Source::Directory(source) = source else {
        return Ok(None);
    };
    let dirs = host.dirs()?;
    let source = source.clone();
    let rules = policy.files.clone();
    let copy = copy.to_owned();
    let files = spawn_blocking(move || workspace::mask_copy(&dirs, &source, &rules, &copy))
        .await
        .map_err(SandboxError::io("mask the copy of the source"))??;
    let names = files.iter().map(|file| match &file.problem {
        Some(problem) => format!("{} (left out, since {problem})", printable(&file.path)),
        None => printable(&file.path),
    });
    let names = Vec::from_iter(names).join(", ");
    Ok((!files.is_empty()).then(|| {
        format!(
            "the job and its result have placeholders for the secrets in these files, so do \
                 not replace yours with them: {names}"
        )
    }))
}

/// Returns the builder for the command's sandbox, in the masked `copy`.
pub(super) fn builder(source: &Source, copy: &Path, mut policy: Policy, host: &Host) -> Builder {
    match source {
        Source::Directory(source) => host.builder(copy, policy).masked_copy_of(source),
        Source::Repository { .. } => {
            policy.files.push(rule_for_all_files(Disposition::Unmask));
            host.builder(copy, policy)
        }
    }
}
