//! Carries a job's caches into its guest and out again.

use belljar_sandbox::{Command, StoredSandbox};

use super::{CACHE, Executor};
use crate::job::pipe;
use crate::runner::cache::User;
use crate::runner::{Result, metrics};

/// What is newer than this file in the cache is the job's.
const RESTORED: &str = "/var/tmp/belljar-restored";

impl Executor {
    pub(super) async fn restore_caches(&self, sandbox: &StoredSandbox) -> Result<()> {
        if self.job.caches().is_empty() {
            return Ok(());
        }
        let caches = &self.pool.caches;
        let first_saved = |scopes: Vec<_>| {
            scopes
                .into_iter()
                .find(|scope| caches.saved(scope).is_some())
        };
        let mut scopes: Vec<_> = self.job.caches_to_read().filter_map(first_saved).collect();
        // A job with two keys saves both files under each, so the newest copy has to land last.
        scopes.sort_by_key(|scope| caches.saved(scope));
        let mut count = metrics::CACHE_MISSES;
        for scope in &scopes {
            if caches.restore(sandbox, scope, User::Root).await? {
                count = metrics::CACHE_HITS;
            }
        }
        self.pool.metrics.count(count);
        // An earlier job may have had another user.
        let script = format!("chmod -R a+rwX {CACHE} && touch {RESTORED}");
        let mark = User::Root.runs(Command::new(["sh", "-c", &script]));
        pipe::output("restore the cache", sandbox.exec(mark).await?).await?;
        Ok(())
    }

    pub(super) async fn save_caches(&self, sandbox: &StoredSandbox) -> Result<()> {
        let scopes = self.job.caches();
        if scopes.is_empty() {
            return Ok(());
        }
        let find = ["find", CACHE, "-type", "f", "-newer", RESTORED];
        let find = sandbox.exec(User::Root.runs(Command::new(find))).await?;
        if pipe::output("save the cache", find).await?.is_empty() {
            return Ok(());
        }
        let caches = &self.pool.caches;
        caches.save(sandbox, &scopes, &[CACHE], User::Root).await
    }
}
