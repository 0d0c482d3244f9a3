//! The runners that GitHub knows of: adding ours, and removing those that were left behind.
//!
//! A runner is named `NAME-KEEPER-RANDOM`. `KEEPER` stays the same over this host's restarts.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Write};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde::Deserialize;
use sha2::{Digest, Sha256};

use super::api::Api;
use super::settings::Settings;
use crate::job::workdir::{RUNNERS, random_id};
use crate::runner::pool::Pool;
use crate::runner::{Error, Result};

/// GitHub's answer to the removal of a runner that has a job.
const BUSY: u16 = 422;

#[derive(Debug, Deserialize)]
pub(super) struct Runner {
    pub id: u64,
    name: String,
    status: String,
    pub busy: bool,
}

pub(super) struct Registry {
    pub api: Api,
    pub settings: Settings,
    /// `NAME-KEEPER-`.
    prefix: String,
    /// The names that a slot uses, or is about to.
    live: Mutex<HashSet<String>>,
    /// Other keepers' runners that were offline at the last look.
    suspects: Mutex<HashSet<u64>>,
    _lock: File,
}

/// Keeps a name from being taken for one that was left behind.
struct Lease<'a> {
    registry: &'a Registry,
    name: String,
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        lock(&self.registry.live).remove(&self.name);
    }
}

/// A runner that GitHub will give one job.
pub(super) struct Registration<'a> {
    pub id: u64,
    /// Lets its holder be this runner, and nothing else.
    pub jit_config: String,
    lease: Lease<'a>,
}

impl Registration<'_> {
    pub fn name(&self) -> &str {
        &self.lease.name
    }
}

impl Registry {
    pub fn open(pool: &Arc<Pool>, settings: Settings) -> Result<Self> {
        let identity = format!("{} {} {}", settings.api.0, settings.target, settings.name);
        let name = format!("{:.16x}.keeper", Sha256::digest(identity));
        let path = pool.dirs.private(RUNNERS)?.join(name);
        let failed = || belljar_sandbox::Error::file::<io::Error>("use", &path);
        let mut options = File::options();
        let opened = options.read(true).append(true).create(true).open(&path);
        let mut file = opened.map_err(failed())?;
        file.try_lock()
            .map_err(|_| Error::AlreadyKept(settings.name.clone()))?;
        let mut keeper = io::read_to_string(&file).map_err(failed())?;
        if keeper.is_empty() {
            keeper = random_id();
            file.write_all(keeper.as_bytes()).map_err(failed())?;
        }
        Ok(Self {
            api: Api::new(Arc::clone(pool), &settings),
            prefix: format!("{}-{keeper}-", settings.name),
            settings,
            live: Mutex::default(),
            suspects: Mutex::default(),
            _lock: file,
        })
    }

    fn runners(&self) -> String {
        format!("{}/actions/runners", self.settings.target)
    }

    /// Adds a runner. If GitHub made it in spite of an error, the next sweep removes it.
    pub async fn add(&self) -> Result<Registration<'_>> {
        #[derive(Deserialize)]
        struct Added {
            runner: Runner,
            encoded_jit_config: String,
        }
        let lease = Lease {
            registry: self,
            name: format!("{}{}", self.prefix, random_id()),
        };
        lock(&self.live).insert(lease.name.clone());
        let request = serde_json::json!({
            "name": lease.name,
            "runner_group_id": self.settings.group,
            "labels": self.settings.labels,
        });
        let path = format!("{}/generate-jitconfig", self.runners());
        let added: Added = self.api.post(&path, &request).await?;
        Ok(Registration {
            id: added.runner.id,
            jit_config: added.encoded_jit_config,
            lease,
        })
    }

    /// `None` means that GitHub has removed it, as it does after its job.
    pub async fn find(&self, id: u64) -> Result<Option<Runner>> {
        match self.api.get(&format!("{}/{id}", self.runners())).await {
            Err(error) if error.status() == Some(404) => Ok(None),
            found => found.map(Some),
        }
    }

    /// Says whether it is gone. GitHub keeps a runner that has a job.
    pub async fn remove(&self, id: u64) -> Result<bool> {
        match self.api.delete(&format!("{}/{id}", self.runners())).await {
            Err(error) if error.status() == Some(BUSY) => Ok(false),
            Err(error) if error.status() != Some(404) => Err(error),
            _ => Ok(true),
        }
    }

    /// Removes the runners that no sandbox stands behind. Returns how many, and how many remain.
    ///
    /// Another keeper's runner is offline for a moment while it starts, so it has to be found
    /// offline twice. That clears up after a host, or a pod, that never comes back.
    pub async fn sweep(&self, others_too: bool) -> Result<(usize, usize)> {
        #[derive(Deserialize)]
        struct Page {
            runners: Vec<Runner>,
        }
        let pages: Vec<Page> = self.api.pages(&self.runners()).await?;
        let (mut left, mut offline) = (Vec::new(), HashSet::new());
        for runner in pages.into_iter().flat_map(|page| page.runners) {
            if runner.name.starts_with(&self.prefix) {
                left.extend((!lock(&self.live).contains(&runner.name)).then_some(runner.id));
            } else if runner.status == "offline" && is_named(&runner.name, &self.settings.name) {
                offline.insert(runner.id);
            }
        }
        if others_too {
            let mut suspects = lock(&self.suspects);
            left.extend(offline.intersection(&suspects));
            *suspects = offline;
        }
        let mut removed = 0;
        for &id in &left {
            removed += usize::from(self.remove(id).await?);
        }
        Ok((removed, left.len() - removed))
    }
}

/// Whether some belljar with this `name` made up the runner's.
fn is_named(runner: &str, name: &str) -> bool {
    let is_id = |id: &str| id.len() == 8 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
    let ids = runner
        .strip_prefix(name)
        .and_then(|rest| rest.strip_prefix('-'));
    ids.and_then(|ids| ids.split_once('-'))
        .is_some_and(|(keeper, random)| is_id(keeper) && is_id(random))
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::is_named;

    #[test]
    fn only_names_of_our_own_making_are_swept() {
        assert!(is_named("ci-0123abcd-89abcdef", "ci"));
        for name in [
            "ci",
            "ci-1",
            "ci-big-0123abcd-89abcdef",
            "ci-builders-machine1",
        ] {
            assert!(!is_named(name, "ci"), "{name}");
        }
    }
}
