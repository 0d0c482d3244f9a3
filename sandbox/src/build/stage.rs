//! Wraps a stage, which is an image that is being built, so that its disk I/O runs on blocking
//! threads.

use std::sync::{Arc, Mutex, PoisonError};

use belljar_images::{Stage, StepLock};
use belljar_policy::Policy;
use tracing::debug;

use super::cache_key::rules;
use crate::{Error, Reporter, Result};

/// A [`Stage`] that async code and blocking threads can both use.
#[derive(Clone)]
pub(super) struct SharedStage {
    stage: Arc<Mutex<Stage>>,
    reporter: Arc<dyn Reporter>,
}

impl SharedStage {
    /// Creates the stage by running `open` on a blocking thread.
    pub async fn open(
        reporter: &Arc<dyn Reporter>,
        open: impl FnOnce(&dyn Reporter) -> Result<Stage> + Send + 'static,
    ) -> Result<Self> {
        let for_thread = Arc::clone(reporter);
        let stage = blocking(move || open(&*for_thread)).await?;
        Ok(Self {
            stage: Arc::new(Mutex::new(stage)),
            reporter: Arc::clone(reporter),
        })
    }

    /// Locks the stage, and runs `work` on this thread. Use it only for quick work, or on a
    /// blocking thread.
    pub fn with_lock<T>(&self, work: impl FnOnce(&mut Stage) -> T) -> T {
        work(&mut self.stage.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Locks the stage and runs `work`, both on a blocking thread.
    pub async fn run_blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Stage, &dyn Reporter) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let this = self.clone();
        blocking(move || this.with_lock(|stage| work(stage, &*this.reporter))).await
    }

    /// Looks a build step up in the cache, and waits while another process builds the same step. On
    /// a hit, adds the step's layer and returns `None`. On a miss, returns the lock to build the
    /// layer under. See [`Stage::begin`].
    ///
    /// `label` names the step in the log, because `description` can quote a command. Only a step
    /// that runs in a guest needs a `policy`.
    pub async fn begin(
        &self,
        label: &str,
        description: String,
        policy: Option<&Policy>,
        use_cache: bool,
    ) -> Result<Option<StepLock>> {
        let rules = policy.map(rules).unwrap_or_default();
        let lock = self
            .run_blocking(move |stage, reporter| {
                Ok(stage.begin(&description, &rules, use_cache, reporter)?)
            })
            .await?;
        debug!(
            step = label,
            cached = lock.is_none(),
            use_cache,
            "looked up a build step"
        );
        Ok(lock)
    }
}

/// Runs `work` on a thread that may block, in the current log span.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let span = tracing::Span::current();
    let done = tokio::task::spawn_blocking(move || span.in_scope(work)).await;
    done.map_err(Error::io("prepare the image"))?
}
