//! Both ends of the control socket's requests about the network.

use std::sync::Arc;

use belljar_proxy::Proxy;
use belljar_proxy::audit::Record;
use serde::Serialize;
use tokio::sync::broadcast::error::RecvError;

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
    pub async fn handle_request(&self, request: EgressCall, channel: Channel) -> Result<()> {
        match request {
            EgressCall::Allow(rule) => {
                channel
                    .reply(self.proxy.allow(rule).map_err(Error::from))
                    .await
            }
            EgressCall::Answer { question, answer } => {
                channel
                    .reply(self.proxy.answer(question, answer).map_err(Error::from))
                    .await
            }
            EgressCall::Publish(ports) => match BoundPort::new(ports) {
                Ok(bound) => grant(&channel, &self.ports.serve(bound, self.guest.clone())).await,
                Err(error) => channel.reply(Err(error)).await,
            },
            EgressCall::NextQuestion => grant(&channel, &self.proxy.held().first()).await,
            EgressCall::Watch => self.watch(&channel).await,
        }
    }

    async fn watch(&self, channel: &Channel) -> Result<()> {
        let mut records = self.proxy.subscribe();
        channel.reply(Ok(())).await?;
        loop {
            tokio::select! {
                record = records.recv() => match record {
                    Ok(record) => channel.send(&record).await?,
                    // A slow watcher misses records, which the log still has.
                    Err(RecvError::Lagged(_)) => {}
                    Err(RecvError::Closed) => return Ok(()),
                },
                gone = channel.receive::<()>() => return gone.map(drop),
            }
        }
    }
}

async fn grant(channel: &Channel, result: &impl Serialize) -> Result<()> {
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

    /// The next record, or `None` once the sandbox has ended. Safe to cancel.
    pub async fn next(&self) -> Result<Option<Record>> {
        self.0.receive().await
    }
}
