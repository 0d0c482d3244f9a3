//! Registers runners with GitHub, and removes those that were left behind.
//!
//! A runner is named `NAME-HOST-RANDOM`. `NAME` is from the runner's file. `HOST` is a random ID
//! that is stored on the host, so that a restarted belljar recognises its earlier runners.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Write};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde::Deserialize;
use sha2::{Digest, Sha256};

use super::api::Api;
use super::settings::Settings;
use crate::runner::pool::Pool;
use crate::runner::{Error, Result};
use crate::workdir::{RUNNERS, random_id};

/// The HTTP status with which GitHub refuses to remove a runner that has a job.
const STATUS_RUNNER_BUSY: u16 = 422;

/// A runner, as GitHub's API describes it.
#[derive(Debug, Deserialize)]
pub(super) struct Runner {
    pub id: u64,
    name: String,
    status: String,
    pub busy: bool,
}

/// GitHub's answer to the removal of a runner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Removal {
    Removed,
    /// The runner has a job, so GitHub keeps it.
    Busy,
}

/// Whose stale runners a cleanup removes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CleanupScope {
    ThisHost,
    /// Also the runners of other hosts with the same `name`, if two such cleanups in a row find
    /// them offline. This cleans up after a host, or a pod, that never comes back.
    AllHosts,
}

/// How many stale runners a cleanup removed, and how many GitHub kept.
#[derive(Default)]
pub(super) struct Cleanup {
    pub removed: usize,
    pub still_busy: usize,
}

/// The list of runners of one repository or organization on GitHub.
pub(super) struct Registry {
    pub api: Api,
    pub settings: Settings,
    /// `NAME-HOST-`.
    prefix: String,
    /// The names of the runners that this process runs, or is about to register.
    names_in_use: Mutex<HashSet<String>>,
    /// The IDs of other hosts' runners that were offline at the last cleanup.
    previously_offline: Mutex<HashSet<u64>>,
    /// Stops a second process on this host from using the same prefix.
    _lock: File,
}

/// While this value exists, a cleanup does not treat the runner of this name as stale.
struct ReservedName<'a> {
    registry: &'a Registry,
    name: String,
}

impl Drop for ReservedName<'_> {
    fn drop(&mut self) {
        lock(&self.registry.names_in_use).remove(&self.name);
    }
}

/// A runner that GitHub will give one job.
pub(super) struct Registration<'a> {
    pub id: u64,
    /// The secret with which the runner program signs in as this runner. It grants nothing else.
    pub jit_config: String,
    reserved: ReservedName<'a>,
}

impl Registration<'_> {
    pub fn name(&self) -> &str {
        &self.reserved.name
    }
}

impl Registry {
    /// Locks the file that has this host's ID, and creates the ID on the first run. Fails if
    /// another process has the lock, which means that it manages the same runners.
    pub fn open(pool: &Arc<Pool>, settings: Settings) -> Result<Self> {
        let identity = format!("{} {} {}", settings.api.0, settings.target, settings.name);
        let name = format!("{:.16x}.keeper", Sha256::digest(identity));
        let path = pool.dirs.private_dir(RUNNERS)?.join(name);
        let file_error = || belljar_sandbox::Error::file::<io::Error>("use", &path);
        let mut options = File::options();
        let opened = options.read(true).append(true).create(true).open(&path);
        let mut file = opened.map_err(file_error())?;
        file.try_lock()
            .map_err(|_| Error::NameInUse(settings.name.clone()))?;

        let mut host_id = io::read_to_string(&file).map_err(file_error())?;
        if host_id.is_empty() {
            host_id = random_id();
            file.write_all(host_id.as_bytes()).map_err(file_error())?;
        }
        Ok(Self {
            api: Api::new(Arc::clone(pool), &settings),
            prefix: format!("{}-{host_id}-", settings.name),
            settings,
            names_in_use: Mutex::default(),
            previously_offline: Mutex::default(),
            _lock: file,
        })
    }

    fn runners_path(&self) -> String {
        format!("{}/actions/runners", self.settings.target)
    }

    /// Registers a new runner. If GitHub creates it despite an error, the next cleanup removes it.
    ///
    /// Cleanups leave the runner alone until the returned registration is dropped.
    pub async fn add(&self) -> Result<Registration<'_>> {
        #[derive(Deserialize)]
        struct Added {
            runner: Runner,
            encoded_jit_config: String,
        }
        let reserved = ReservedName {
            registry: self,
            name: format!("{}{}", self.prefix, random_id()),
        };
        lock(&self.names_in_use).insert(reserved.name.clone());
        let request = serde_json::json!({
            "name": reserved.name,
            "runner_group_id": self.settings.group,
            "labels": self.settings.labels,
        });
        let path = format!("{}/generate-jitconfig", self.runners_path());
        let added: Added = self.api.post(&path, &request).await?;
        Ok(Registration {
            id: added.runner.id,
            jit_config: added.encoded_jit_config,
            reserved,
        })
    }

    /// Returns the runner, or `None` if GitHub has removed it, as it does after the runner's job.
    pub async fn find(&self, id: u64) -> Result<Option<Runner>> {
        match self.api.get(&format!("{}/{id}", self.runners_path())).await {
            Err(error) if error.http_status() == Some(404) => Ok(None),
            found => found.map(Some),
        }
    }

    /// Removes a runner from GitHub. A runner that is gone already counts as removed.
    pub async fn remove(&self, id: u64) -> Result<Removal> {
        match self
            .api
            .delete(&format!("{}/{id}", self.runners_path()))
            .await
        {
            Ok(()) => Ok(Removal::Removed),
            Err(error) if error.http_status() == Some(404) => Ok(Removal::Removed),
            Err(error) if error.http_status() == Some(STATUS_RUNNER_BUSY) => Ok(Removal::Busy),
            Err(error) => Err(error),
        }
    }

    /// Removes the *stale* runners: those that GitHub still lists, but that have no sandbox.
    pub async fn remove_stale(&self, scope: CleanupScope) -> Result<Cleanup> {
        #[derive(Deserialize)]
        struct Page {
            runners: Vec<Runner>,
        }
        let pages: Vec<Page> = self.api.get_pages(&self.runners_path()).await?;
        let mut stale = Vec::new();
        let mut offline = HashSet::new();
        for runner in pages.into_iter().flat_map(|page| page.runners) {
            if runner.name.starts_with(&self.prefix) {
                if !lock(&self.names_in_use).contains(&runner.name) {
                    stale.push(runner.id);
                }
            } else if runner.status == "offline"
                && is_generated_name(&runner.name, &self.settings.name)
            {
                offline.insert(runner.id);
            }
        }
        if scope == CleanupScope::AllHosts {
            // Another host's runner is offline briefly while it starts, so once is not enough.
            let mut previously_offline = lock(&self.previously_offline);
            stale.extend(offline.intersection(&previously_offline));
            *previously_offline = offline;
        }

        let mut cleanup = Cleanup::default();
        for id in stale {
            match self.remove(id).await? {
                Removal::Removed => cleanup.removed += 1,
                Removal::Busy => cleanup.still_busy += 1,
            }
        }
        Ok(cleanup)
    }
}

/// Returns whether `runner` has the form `NAME-HOST-RANDOM`, where `NAME` is `name`.
fn is_generated_name(runner: &str, name: &str) -> bool {
    let is_id = |id: &str| id.len() == 8 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
    let Some(ids) = runner.strip_prefix(&format!("{name}-")) else {
        return false;
    };
    ids.split_once('-')
        .is_some_and(|(host_id, random)| is_id(host_id) && is_id(random))
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::is_generated_name;

    #[test]
    fn only_generated_names_match() {
        assert!(is_generated_name("ci-0123abcd-89abcdef", "ci"));
        for name in [
            "ci",
            "ci-1",
            "ci-big-0123abcd-89abcdef",
            "ci-builders-machine1",
        ] {
            assert!(!is_generated_name(name, "ci"), "{name}");
        }
    }
}
