//! Wraps an image that is being built, so that its disk I/O runs on blocking threads.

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

    /// Runs `work` on this thread. Use it only for quick work, or on a blocking thread.
    pub fn now<T>(&self, work: impl FnOnce(&mut Stage) -> T) -> T {
        work(&mut self.stage.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Runs `work` on a blocking thread.
    pub async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Stage, &dyn Reporter) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let this = self.clone();
        blocking(move || this.now(|stage| work(stage, &*this.reporter))).await
    }

    /// Looks a step up in the cache. On a hit, adds its layer and returns `None`. On a miss, returns
    /// the lock to build it under. See [`Stage::begin`].
    ///
    /// `label` names the step in the log, because `description` can quote a command. Only a step that
    /// runs in a guest needs a `policy`.
    pub async fn begin(
        &self,
        label: &str,
        description: String,
        policy: Option<&Policy>,
        use_cache: bool,
    ) -> Result<Option<StepLock>> {
        let rules = policy.map(rules).unwrap_or_default();
        let lock = self
            .with(move |stage, reporter| {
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
