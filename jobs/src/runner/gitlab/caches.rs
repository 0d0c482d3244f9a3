//! Copies a job's caches into its guest and out again.

use belljar_sandbox::{Command, StoredSandbox};
use tracing::debug;

use super::job::Job;
use super::paths::CACHE_DIR;
use crate::runner::cache::User;
use crate::runner::pool::Pool;
use crate::runner::{Result, metrics};
use crate::step;

/// A file that is created after the restore. The job has written any cached file that is newer.
const RESTORED_MARKER: &str = "/var/tmp/belljar-restored";

/// For each of the job's `cache:` entries, restores the first of its keys that has a cache. Then
/// makes the files writable for every user, and creates [`RESTORED_MARKER`] for [`save`].
pub(super) async fn restore(pool: &Pool, sandbox: &StoredSandbox, job: &Job) -> Result<()> {
    if job.cache_scopes().is_empty() {
        return Ok(());
    }
    let caches = &pool.caches;
    let mut scopes = Vec::new();
    for candidates in job.cache_scopes_with_fallbacks() {
        if let Some(scope) = candidates
            .into_iter()
            .find(|scope| caches.saved_at(scope).is_some())
        {
            scopes.push(scope);
        }
    }
    // A job with two keys saves both archives under each key, so the newest must be unpacked last.
    scopes.sort_by_key(|scope| caches.saved_at(scope));

    let mut counter = metrics::CACHE_MISSES;
    for scope in &scopes {
        if caches.restore(sandbox, scope, User::Root).await? {
            counter = metrics::CACHE_HITS;
        }
    }
    pool.metrics.increment(counter);

    // The job that saved the files may have run as another user.
    let script = format!("chmod -R a+rwX {CACHE_DIR} && touch {RESTORED_MARKER}");
    let command = User::Root.apply_to(Command::new(["sh", "-c", &script]));
    step::output("restore the cache", sandbox.exec(command).await?).await?;
    Ok(())
}

/// Saves the guest's cache directory under each of the job's keys, if the job has changed it.
pub(super) async fn save(pool: &Pool, sandbox: &StoredSandbox, job: &Job) -> Result<()> {
    let scopes = job.cache_scopes();
    if scopes.is_empty() {
        return Ok(());
    }
    let find = Command::new(["find", CACHE_DIR, "-type", "f", "-newer", RESTORED_MARKER]);
    let find = sandbox.exec(User::Root.apply_to(find)).await?;
    if step::output("save the cache", find).await?.is_empty() {
        debug!("the job has not changed its cache");
        return Ok(());
    }
    pool.caches
        .save(sandbox, &scopes, &[CACHE_DIR], User::Root)
        .await
}
