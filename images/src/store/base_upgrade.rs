//! Replaces a stored `base` image that an earlier release bootstrapped with fewer programs.

use std::fs;
use std::time::Duration;

use tracing::debug;

use super::Store;
use crate::cache;
use crate::digest::Digest;
use crate::error::IoContext;
use crate::index::FinishedImage;
use crate::oci::PendingImage;
use crate::reference::BASE;
use crate::{Image, Progress, Result, base};

/// The name under which an upgrade keeps the image that it replaces.
pub const PREVIOUS_BASE: &str = "base:previous";

/// A file in the old image's directory. Its modification time is that of the last failed upgrade.
const FAILED_UPGRADE_FILE: &str = "upgrade-failed";

/// How long a failed upgrade is not tried again. Without it, every start on a host with no network
/// would wait for apt.
const RETRY_INTERVAL: Duration = Duration::from_secs(24 * 60 * 60);

impl Store {
    /// Bootstraps [`BASE`] again if an earlier release made the stored one, and returns whether it
    /// did. The old image stays, as [`PREVIOUS_BASE`]. An image that the user gave the name is left
    /// alone. After a failure the old image is still [`BASE`], and nothing is tried for a day.
    pub fn upgrade_base(&self, progress: &dyn Progress) -> Result<bool> {
        self.upgrade_base_with(progress, base::create)
    }

    pub(super) fn upgrade_base_with(
        &self,
        progress: &dyn Progress,
        create: impl FnOnce(PendingImage) -> Result<FinishedImage>,
    ) -> Result<bool> {
        if self.outdated_base().is_none() {
            return Ok(false);
        }
        let work = self.lock_name(BASE, progress)?;
        // Another process may have done the work while this one waited for the lock.
        let Some(old) = self.outdated_base() else {
            return Ok(false);
        };

        let new = match create(PendingImage::new(self.index(), &work, progress)?) {
            Ok(new) => new,
            Err(error) => {
                let marker = old.layout().join(FAILED_UPGRADE_FILE);
                fs::write(&marker, error.code()).context("write", &marker)?;
                return Err(error);
            }
        };
        let old = FinishedImage::already_stored(Digest::parse(&old.id)?);
        self.index().insert(&work, &old, PREVIOUS_BASE, None)?;
        self.index().insert(&work, &new, BASE, None)?;
        Ok(true)
    }

    /// Returns the stored [`BASE`] if it is due for an upgrade.
    fn outdated_base(&self) -> Option<Image> {
        let image = self.index().get_by_name(BASE, None)?;
        if !base::is_earlier_edition(&image.config) {
            return None;
        }
        // An image that the user built on `base` inherits its settings, and has more layers.
        let blobs = cache::list_dir(&image.layout().join("blobs/sha256")).ok()?;
        let manifest_config_and_one_layer = 3;
        if blobs.len() != manifest_config_and_one_layer {
            return None;
        }

        let failed_at = fs::metadata(image.layout().join(FAILED_UPGRADE_FILE))
            .and_then(|marker| marker.modified());
        if failed_at.is_ok_and(|time| time.elapsed().is_ok_and(|age| age < RETRY_INTERVAL)) {
            debug!("not upgrading the base image, since the last try failed");
            return None;
        }
        Some(image)
    }
}
