//! The indexes that package managers use when no setting names one.
//!
//! Each comes from the host's copy of the manager. Where the host has none, it comes from the copy
//! in belljar's own image: `base`, with the layers of the sandbox's tools.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use super::installed::{Installed, Setting};
use super::record::Record;
use crate::host_tools::HostTools;

/// Looks up built-in settings, and notes which of them the host could not give.
pub(super) struct BuiltIn<'a> {
    host: &'a HostTools,
    image: Option<&'a Record>,
    /// What the host's `pip --version` prints.
    pip_version: OnceLock<Option<String>>,
    /// Each setting that was needed and is not on the host, with the image's value.
    not_on_host: Mutex<BTreeMap<Setting, Option<String>>>,
}

impl<'a> BuiltIn<'a> {
    pub fn new(host: &'a HostTools, image: Option<&'a Record>) -> Self {
        Self {
            host,
            image,
            pip_version: OnceLock::new(),
            not_on_host: Mutex::default(),
        }
    }

    /// Returns the value of a setting that the guest is going to use.
    pub fn get(&self, setting: Setting) -> Option<String> {
        self.on_host(setting).or_else(|| {
            let value = self.in_image(setting);
            self.not_on_host().insert(setting, value.clone());
            value
        })
    }

    /// Returns whether `url` is the built-in value of `setting`.
    pub fn is_built_in(&self, setting: Setting, url: &str) -> bool {
        let value = self.on_host(setting).or_else(|| self.in_image(setting));
        value.is_some_and(|value| value.trim_end_matches('/') == url.trim_end_matches('/'))
    }

    /// Returns each setting that [`get`](Self::get) did not find on the host, with its result.
    pub fn not_on_host(&self) -> MutexGuard<'_, BTreeMap<Setting, Option<String>>> {
        let locked = self.not_on_host.lock();
        locked.unwrap_or_else(PoisonError::into_inner)
    }

    fn in_image(&self, setting: Setting) -> Option<String> {
        self.image?.settings.get(&setting).cloned()
    }

    fn on_host(&self, setting: Setting) -> Option<String> {
        let installed = Installed::on_host(self.host.search_path());
        if !matches!(setting, Setting::PipIndex | Setting::PipFiles) {
            return installed.read_setting(setting);
        }
        // The `pip` on the `PATH` is often a version manager's script, so only pip knows where it is.
        let ask = || {
            self.host
                .stdout(&[pip_program(self.host)?, "--version"])
                .ok()
        };
        // The output is `pip 24.0 from PATH (python 3.12)`.
        let (_, rest) = self
            .pip_version
            .get_or_init(ask)
            .as_ref()?
            .split_once(" from ")?;
        let (package, _) = rest.rsplit_once(" (python")?;
        installed.pip_setting(Path::new(package), setting)
    }
}

/// Returns the name of the host's pip, if it has one.
pub(super) fn pip_program(host: &HostTools) -> Option<&'static str> {
    ["pip3", "pip"].into_iter().find(|name| host.has(name))
}
