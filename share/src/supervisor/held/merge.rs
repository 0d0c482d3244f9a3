//! Merges a text file that both the host and the guest have changed, line by line.
//!
//! The common ancestor, or *base*, is the version that the guest started from. The file's
//! *whiteout* in the store has its text.

use belljar_policy::paths::{Kind, Reason};
use similar::{MergeRegion, MergeResolution, TextMerge};
use tracing::debug;

use super::scan::{Conflict, HeldTree, Record};
use crate::common::disk::{MAX_TEXT_BYTES, Version, Whiteout};

/// The limit on the text that one scan merges. The results stay in memory.
pub(super) const MAX_MERGED_BYTES: usize = 256 << 20;

/// Returns `base` with the changes of both sides, or `None` if they changed the same lines. As in
/// git, changes to adjacent lines conflict too.
pub(super) fn merge_lines(base: &[u8], host: &[u8], guest: &[u8]) -> Option<Vec<u8>> {
    let merge = TextMerge::from_lines(base, host, guest);
    let is_change = |region: &MergeRegion| region.resolution() != MergeResolution::Unchanged;
    let mut pairs = merge.regions().windows(2);
    if merge.is_conflicted() || pairs.any(|pair| pair.iter().all(is_change)) {
        return None;
    }
    let mut merged = Vec::new();
    merge.to_writer(&mut merged).ok()?;
    Some(merged)
}

/// Returns the mode of whichever side changed it, or `None` if they changed it differently.
fn merge_modes(base: u32, host: u32, guest: u32) -> Option<u32> {
    if host == base {
        Some(guest)
    } else {
        (guest == base || guest == host).then_some(host)
    }
}

impl HeldTree {
    /// Resolves the conflict in `record` if it is a text file in which the host and the guest
    /// changed different lines, and puts the result in `record`. A git config is merged by key
    /// instead.
    pub(super) fn merge_text(&self, record: &mut Record, whiteout: Option<&Whiteout>) {
        let guard = self.view.rules.scope(&record.path, Kind::File).guard();
        if record.conflict != Some(Conflict::File) || guard == Some(Reason::GitConfig) {
            return;
        }
        let Some(whiteout) = whiteout else {
            return;
        };
        let Some((merged, mode)) = self.merged(record, whiteout) else {
            debug!(path = ?record.path, "cannot merge a file that both sides changed");
            return;
        };
        record.conflict = None;
        record.differs = record.host != Some(Version::of_text(&merged, mode));
        record.merged = Some(merged);
        record.merged_mode = Some(mode);
    }

    /// Returns the merged content and mode. Returns `None` if they conflict, or if a version is not
    /// text, is too large, or has changed since `record` was made.
    fn merged(&self, record: &Record, whiteout: &Whiteout) -> Option<(Vec<u8>, u32)> {
        let path = &record.path;
        let base = &whiteout.base;
        let host = record.host.as_ref().filter(|host| host.is_regular())?;
        let guest = record.held.as_ref().filter(|held| held.is_regular())?;
        let is_text_of =
            |text: &[u8], version: &Version| !text.contains(&0) && version.has_content(text);
        if !base.is_regular() || !is_text_of(&whiteout.text, base) {
            return None;
        }
        let host_text = self.view.host.read_small_file(path)?;
        let guest_text = self.with_read_access(path, |tree| tree.read(path, MAX_TEXT_BYTES));
        let guest_text = guest_text.ok()?;
        if !is_text_of(&host_text, host) || !is_text_of(&guest_text, guest) {
            return None;
        }
        let mode = merge_modes(base.mode, host.mode, guest.mode)?;
        Some((merge_lines(&whiteout.text, &host_text, &guest_text)?, mode))
    }
}
