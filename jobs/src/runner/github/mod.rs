//! Ephemeral runners for GitHub Actions, registered through its just-in-time configuration API.
//!
//! Each *slot* keeps one sandbox booted, with GitHub's runner program waiting in it. Only the host
//! has the token. A guest gets only the configuration of its own runner, which is valid for one
//! job.

mod api;
mod backoff;
mod cache_access;
mod fleet;
mod hook;
mod login;
mod registry;
mod settings;
mod slot;

use std::sync::Arc;

use belljar_sandbox::Diagnostic;
use tokio::task::JoinSet;
use tracing::{Instrument, error, info};

use self::fleet::Fleet;
pub(super) use self::settings::{Keys, Settings};
use super::{Config, Result};
use crate::event::JobEvent;
use crate::host::Host;
use crate::stop::Stop;

/// Runs the runners that `config` describes, and replaces each after its job, until a stop is
/// requested and the running jobs have ended. Meanwhile it serves the metrics, updates the image,
/// and removes runners that were left behind on GitHub.
///
/// It can fail only while it starts. Later failures are reported as events, and retried.
pub async fn run(config: Config, host: Host, stop: Stop) -> Result<()> {
    let fleet = Arc::new(Fleet::open(config, host, stop)?);
    let mut background = JoinSet::new();
    if let Some(address) = fleet.pool.config.metrics {
        let (address, server) = fleet.pool.metrics.listen(address).await?;
        fleet.pool.host.report(&JobEvent::ServingMetrics(address));
        background.spawn(server.in_current_span());
    }
    let Some(prepared) = fleet.stop.unless_requested(fleet.prepare()).await else {
        return Ok(());
    };
    prepared.inspect_err(|error| error!(code = error.code(), "cannot start the runners"))?;

    background.spawn(Arc::clone(&fleet).clean_up_periodically().in_current_span());
    background.spawn(Arc::clone(&fleet).pull_periodically().in_current_span());
    let mut slots = JoinSet::new();
    for _ in 0..fleet.registry.settings.slots {
        let fleet = Arc::clone(&fleet);
        slots.spawn(async move { slot::run(&fleet).await }.in_current_span());
    }
    slots.join_all().await;
    info!("all runners have ended");

    background.shutdown().await;
    fleet.clean_up_before_exit().await;
    Ok(())
}
