//! Both ends of the control socket's requests about the network.

use std::sync::Arc;

use belljar_policy::Rule;
use belljar_proxy::audit::Record;
use belljar_proxy::{Answer, Proxy};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::broadcast::error::RecvError;

use super::ports::{Ports, Publish};
use crate::control::{self, Channel};
use crate::{Error, Result, StoredSandbox};

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Request {
    Allow(Rule),
    /// The ports that were bound follow.
    Publish(Publish),
    /// Records follow, until one side goes.
    Watch,
    /// The oldest hold follows, if there is one.
    NextQuestion,
    Answer {
        question: u64,
        answer: Answer,
    },
}

/// Answers [`Request`]s.
#[derive(Clone)]
pub(crate) struct Controller {
    pub(super) proxy: Proxy,
    pub(super) ports: Arc<Ports>,
}

impl Controller {
    pub async fn attend(&self, request: Request, channel: Channel) -> Result<()> {
        match request {
            Request::Allow(rule) => {
                channel
                    .reply(self.proxy.allow(rule).map_err(Error::from))
                    .await
            }
            Request::Answer { question, answer } => {
                channel
                    .reply(self.proxy.answer(question, answer).map_err(Error::from))
                    .await
            }
            Request::Publish(ports) => match self.ports.add(ports) {
                Ok(ports) => grant(&channel, &ports).await,
                Err(error) => channel.reply(Err(error)).await,
            },
            Request::NextQuestion => grant(&channel, &self.proxy.held().first()).await,
            Request::Watch => self.watch(&channel).await,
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
    /// The next record, or `None` once the sandbox has ended. Safe to cancel.
    pub async fn next(&self) -> Result<Option<Record>> {
        self.0.receive().await
    }
}

impl StoredSandbox {
    /// Allows more for as long as it runs. Deny rules and the machine's ceiling still come first.
    pub async fn allow(&self, rule: Rule) -> Result<()> {
        self.call_egress(Request::Allow(rule)).await.map(drop)
    }

    /// Publishes a port for as long as it runs, and says where.
    pub async fn publish(&self, ports: Publish) -> Result<Publish> {
        self.ask_egress(Request::Publish(ports)).await
    }

    /// Follows its audit log.
    pub async fn watch(&self) -> Result<Watch> {
        self.call_egress(Request::Watch).await.map(Watch)
    }

    /// What `ask` mode has held the longest.
    pub async fn next_question(&self) -> Result<Option<Record>> {
        self.ask_egress(Request::NextQuestion).await
    }

    /// Answers the hold whose [`Record::question`] is `question`.
    pub async fn answer(&self, question: u64, answer: Answer) -> Result<()> {
        self.call_egress(Request::Answer { question, answer })
            .await
            .map(drop)
    }

    async fn call_egress(&self, request: Request) -> Result<Channel> {
        self.call(control::Request::Egress(request)).await
    }

    async fn ask_egress<T: DeserializeOwned>(&self, request: Request) -> Result<T> {
        let result = self.call_egress(request).await?.receive().await?;
        result.ok_or_else(|| Error::NotRunning(self.name().clone()))
    }
}
