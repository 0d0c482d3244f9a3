//! Both ends of the control socket's requests about the network. Through that socket, other
//! processes (clients) manage a running sandbox.

use std::sync::Arc;

use belljar_proxy::Proxy;
use belljar_proxy::audit::Record;
use serde::Serialize;
use tokio::sync::broadcast::error::RecvError;
use tracing::debug;

use super::ports::{BoundPort, PublishedPorts};
use crate::control::{Channel, EgressCall};
use crate::error::{Error, Result};
use crate::guest::Guest;

/// Answers [`EgressCall`]s.
#[derive(Clone)]
pub(crate) struct Controller {
    pub(super) proxy: Proxy,
    pub(super) ports: Arc<PublishedPorts>,
    pub(super) guest: Guest,
}

impl Controller {
    /// Carries out one client's request, and replies on `channel`. A `Watch` lasts until the client
    /// disconnects or the proxy ends.
    pub async fn handle_request(&self, request: EgressCall, channel: Channel) -> Result<()> {
        match request {
            EgressCall::Allow(rule) => {
                let result = self.proxy.allow(rule);
                channel.reply(result.map_err(Error::from)).await
            }
            EgressCall::RemoveAllow(rule) => {
                reply_with(&channel, &self.proxy.remove_allow(&rule)).await
            }
            EgressCall::BindMasked { key, host } => {
                let proxy = self.proxy.clone();
                let bound = tokio::task::spawn_blocking(move || proxy.bind_masked(&key, host));
                let result = bound
                    .await
                    .map_err(std::io::Error::from)
                    .map_err(Error::io("bind a masked key"))?;
                channel.reply(result.map_err(Error::from)).await
            }
            EgressCall::Answer { question, answer } => {
                let result = self.proxy.answer(question, answer);
                channel.reply(result.map_err(Error::from)).await
            }
            EgressCall::Publish(ports) => match BoundPort::new(ports) {
                Ok(bound) => {
                    let published = self.ports.serve(bound, self.guest.clone());
                    reply_with(&channel, &published).await
                }
                Err(error) => channel.reply(Err(error)).await,
            },
            EgressCall::NextQuestion => reply_with(&channel, &self.proxy.held().first()).await,
            EgressCall::Watch => self.watch(&channel).await,
        }
    }

    /// Sends each new record of the audit log to the client, until the client disconnects or the
    /// proxy ends. A client that reads too slowly misses records.
    async fn watch(&self, channel: &Channel) -> Result<()> {
        let mut records = self.proxy.subscribe();
        channel.reply(Ok(())).await?;
        loop {
            tokio::select! {
                record = records.recv() => match record {
                    Ok(record) => channel.send(&record).await?,
                    // The audit log still has these records.
                    Err(RecvError::Lagged(count)) => debug!(count, "a slow watcher missed records"),
                    Err(RecvError::Closed) => return Ok(()),
                },
                closed = channel.receive::<()>() => return closed.map(drop),
            }
        }
    }
}

/// Replies with success, and then sends `result`.
async fn reply_with(channel: &Channel, result: &impl Serialize) -> Result<()> {
    channel.reply(Ok(())).await?;
    channel.send(result).await
}

/// A running sandbox's audit records, as they are written.
#[derive(Debug)]
pub struct Watch(Channel);

impl Watch {
    pub(crate) fn new(channel: Channel) -> Self {
        Self(channel)
    }

    /// Returns the next record, or `None` once the sandbox has ended. Safe to cancel.
    pub async fn next(&self) -> Result<Option<Record>> {
        self.0.receive().await
    }
}
