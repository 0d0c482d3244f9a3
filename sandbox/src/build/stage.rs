//! An image in the making, whose disk work is kept off the runtime's threads.

use std::sync::{Arc, Mutex, PoisonError};

use belljar_images::{Stage, StepLock};
use belljar_policy::Policy;

use super::cache_key::rules;
use crate::{Error, Reporter, Result};

#[derive(Clone)]
pub(super) struct SharedStage {
    stage: Arc<Mutex<Stage>>,
    reporter: Arc<dyn Reporter>,
}

impl SharedStage {
    pub async fn open(
        reporter: &Arc<dyn Reporter>,
        open: impl FnOnce(&dyn Reporter) -> Result<Stage> + Send + 'static,
    ) -> Result<Self> {
        let theirs = Arc::clone(reporter);
        let stage = blocking(move || open(&*theirs)).await?;
        Ok(Self {
            stage: Arc::new(Mutex::new(stage)),
            reporter: Arc::clone(reporter),
        })
    }

    /// For what is quick, or is on a blocking thread already.
    pub fn now<T>(&self, work: impl FnOnce(&mut Stage) -> T) -> T {
        work(&mut self.stage.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Stage, &dyn Reporter) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let this = self.clone();
        blocking(move || this.now(|stage| work(stage, &*this.reporter))).await
    }

    /// See [`Stage::begin`]. A step that runs in a guest has a policy.
    pub async fn begin(
        &self,
        description: String,
        policy: Option<&Policy>,
        reuse: bool,
    ) -> Result<Option<StepLock>> {
        let rules = policy.map(rules).unwrap_or_default();
        self.with(move |stage, reporter| Ok(stage.begin(&description, &rules, reuse, reporter)?))
            .await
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
