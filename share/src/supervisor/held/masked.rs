//! Merges the guest's edits of *masked* files, in which it saw placeholders for the secret values.
//!
//! The merge goes by key, and puts the real values back. No real value is lost without `--force`,
//! and a patch shows placeholders on both sides.

use std::fmt;
use std::io;
use std::path::Path;

use belljar_mask::{Format, Masked, Merge, Obstacle, secret_values};
use belljar_policy::paths::{Kind, Reason};
use tracing::warn;

use super::scan::{Conflict, HeldTree, Record};
use super::{Held, Selection};
use crate::common::disk::Version;
use crate::common::git::Config;
use crate::common::mask::MaskedName;
use crate::supervisor::mask::{MaskedFiles, read_whole};

/// Why a change to a masked file cannot be applied as it is.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MaskConflict {
    /// The change deletes or replaces a file that has masked values.
    DropsFile,
    /// The change removes, replaces or moves the real value of this key.
    DropsValue(String),
    /// The file has placeholders for which the host's file has no values.
    HasPlaceholders,
    /// The change puts this key's value where it would not be masked. No option overrides this.
    Exposes(String),
}

impl fmt::Display for MaskConflict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::DropsFile => f.write_str("the host would lose secrets that the guest never saw"),
            Self::DropsValue(key) => write!(f, "the host would lose the real value of {key:?}"),
            Self::HasPlaceholders => f.write_str("it has placeholders in place of real values"),
            Self::Exposes(key) => write!(
                f,
                "the real value of {key:?} would no longer be masked. Make that edit yourself"
            ),
        }
    }
}

/// The two sides of a masked file's change, with placeholders. `None` for a side that cannot be
/// shown.
#[derive(Clone, Debug)]
pub(super) struct ShownTexts {
    pub(super) old: Option<Vec<u8>>,
    pub(super) new: Option<Vec<u8>>,
}

impl ShownTexts {
    pub(super) fn len(&self) -> usize {
        self.old.iter().chain(&self.new).map(Vec::len).sum()
    }
}

impl Conflict {
    /// Returns whether the conflict stands even with `force`, since a secret would be exposed.
    pub(super) fn exposes_secret(&self) -> bool {
        matches!(self, Self::Masked(MaskConflict::Exposes(_)))
    }
}

impl HeldTree {
    /// Returns the masked files of this view.
    fn masks(&self) -> io::Result<&MaskedFiles> {
        if let Some(masks) = self.masks.get() {
            return Ok(masks);
        }
        let records = self.held_dir.mask_records().map_err(io::Error::other)?;
        let masks = MaskedFiles::new([&self.view.config], Vec::new(), records, true);
        let masks = masks.map_err(io::Error::other)?;
        Ok(self.masks.get_or_init(|| masks))
    }

    fn masked_name(&self, path: &Path) -> io::Result<Option<MaskedName>> {
        let format = self.masks()?.format_of(&self.absolute(path));
        Ok(format.map(|format| self.view.masked_name(path, format)))
    }

    /// Returns whether the host's file at `path` has values that the guest does not see.
    pub(super) fn has_masked_values(&self, path: &Path) -> io::Result<bool> {
        let Some(name) = self.masked_name(path)? else {
            return Ok(false);
        };
        if !self.view.host.stat(path)?.is_some_and(|it| it.is_file()) {
            return Ok(false);
        }
        let file = self.view.host.open_regular(path)?;
        let rendered = self.masks()?.render(&name, &file)?;
        Ok(rendered.map_or(true, |it| it.has_secrets()))
    }

    /// Reads the guest's regular file. Returns `None` if it is anything else, is too large, or has
    /// changed since `record` was made.
    fn guest_text(&self, record: &Record) -> io::Result<Option<Vec<u8>>> {
        let Some(held) = record.held.as_ref().filter(|held| held.is_regular()) else {
            return Ok(None);
        };
        let text = read_whole(&self.open_held(&record.path)?)?;
        Ok(text.filter(|text| held.has_content(text)))
    }

    /// If `record` is a change to a masked file, finds its result and its conflict, and returns
    /// true. Returns false if the change has nothing to do with a masked value.
    pub(super) fn merge_masked(&self, record: &mut Record) -> io::Result<bool> {
        if !record.differs {
            return Ok(false);
        }
        let Some(name) = self.masked_name(&record.path)? else {
            return Ok(false);
        };
        let masks = self.masks()?;
        let guest = self.guest_text(record)?;
        let host = match &record.host {
            Some(host) if host.is_regular() => {
                // A file that cannot be read may have secrets, like one that cannot be parsed.
                let file = self.view.host.open_regular(&record.path).ok();
                let rendered = file.map(|file| masks.render(&name, &file)).transpose()?;
                let masked = rendered.and_then(Result::ok);
                Some(masked.filter(|it| host.has_content(it.real_text())))
            }
            _ => None,
        };

        match (host, guest) {
            (Some(Some(host)), Some(guest)) if host.has_secrets() => {
                self.merge_values(record, masks, &host, &guest)?;
            }
            (Some(host), guest) if host.as_ref().is_none_or(|it| it.has_secrets()) => {
                record.conflict = Some(Conflict::Masked(MaskConflict::DropsFile));
                record.masked = Some(ShownTexts {
                    old: host.map(|host| host.text().to_vec()),
                    new: guest,
                });
            }
            (_, Some(guest)) if masks.has_placeholder(name.format, &guest) => {
                // `force` must not override another conflict.
                if record.conflict != Some(Conflict::Occupied) {
                    record.conflict = Some(Conflict::Masked(MaskConflict::HasPlaceholders));
                }
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// Merges the `guest`'s text into the `host`'s, and puts the result in `record`.
    fn merge_values(
        &self,
        record: &mut Record,
        masks: &MaskedFiles,
        host: &Masked,
        guest: &[u8],
    ) -> io::Result<()> {
        let whiteout = self.store()?.whiteout(&record.path);
        let base = match &whiteout {
            Some(whiteout) if !whiteout.text.is_empty() => &whiteout.text,
            // The file was too large for its text to be kept.
            Some(whiteout) if Some(&whiteout.base) == record.host.as_ref() => host.text(),
            _ => &[],
        };
        // The project's records may be gone, as after a move of the workspace.
        let in_base = secret_values(host.format(), base).unwrap_or_default();
        let is_placeholder =
            |value: &[u8]| masks.is_placeholder(value) || in_base.iter().any(|it| it.1 == value);
        let merge = match self.merge_git_config(record, base, host, guest) {
            Some(edited) => host.merge(host.text(), edited.text(), is_placeholder),
            None => host.merge(base, guest, is_placeholder),
        };

        let (conflict, merged) = match merge {
            Merge::Clean(merged) => (None, Some(merged)),
            Merge::NeedsForce(obstacle, merged) => {
                let conflict = match obstacle {
                    Obstacle::DropsValue(key) => Conflict::Masked(MaskConflict::DropsValue(key)),
                    Obstacle::SameKey(key) => Conflict::Key(format!("{key:?}")),
                    Obstacle::SameLines => Conflict::File,
                };
                (Some(conflict), Some(merged))
            }
            Merge::Refused(key) => (Some(Conflict::Masked(MaskConflict::Exposes(key))), None),
        };
        let (real, shown) = merged.map(|it| (it.real, it.shown)).unzip();
        let base_mode = whiteout.as_ref().map(|whiteout| whiteout.base.mode);
        let [host_mode, guest_mode] =
            [&record.host, &record.held].map(|it| it.as_ref().map(|it| it.mode));
        let mode = guest_mode.filter(|_| base_mode.is_some() && guest_mode != base_mode);
        let mode = mode.or(host_mode);
        if let Some((real, mode)) = real.as_ref().zip(mode) {
            record.differs = record.host != Some(Version::of_text(real, mode));
        }
        record.conflict = conflict.filter(|_| record.differs);
        record.merged_mode = mode.filter(|_| real.is_some());
        record.merged = real;
        record.masked = Some(ShownTexts {
            old: Some(host.text().to_vec()),
            new: Some(shown.unwrap_or_else(|| guest.to_vec())),
        });
        if record.conflict.is_none()
            && record.differs
            && self.is_too_large_to_review(&record.path)?
        {
            record.conflict = Some(Conflict::Unseen);
        }
        Ok(())
    }

    /// If the file is a git config that the host has changed too, returns the host's masked config
    /// with the guest's edits, unless they conflict.
    fn merge_git_config(
        &self,
        record: &Record,
        base: &[u8],
        host: &Masked,
        guest: &[u8],
    ) -> Option<Config> {
        let guard = self.view.rules.scope(&record.path, Kind::File).guard();
        if guard != Some(Reason::GitConfig) || base == host.text() {
            return None;
        }
        let base = Config::parse(base)?;
        let host = Config::parse(host.text())?;
        let edits = Config::parse(guest)?.edits_since(&base);
        if edits.iter().any(|edit| host.conflicts_with(edit, &base)) {
            return None;
        }
        host.edited(&edits)
    }

    /// Records the values that the guest wrote in a masked file, so that they stay readable.
    fn record_own_values(&self, record: &Record) -> io::Result<()> {
        if let Some(name) = self.masked_name(&record.path)?
            && name.format != Format::GitLog
            && let Some(text) = self.guest_text(record)?
        {
            self.masks()?.record_own(&name, &text)?;
        }
        Ok(())
    }
}

impl Held {
    /// Call this before applying `selection`. What the guest wrote in masked files is not masked
    /// afterwards. A failure only leaves it masked.
    pub(super) fn record_own_values(&self, selection: &Selection) {
        for tree in &self.trees {
            let records = tree.selected_records(selection).into_iter();
            for record in records.filter(|record| record.differs) {
                if let Err(error) = tree.record_own_values(record) {
                    warn!(%error, path = ?record.path, "the guest's own values will be masked");
                }
            }
        }
    }
}
