//! A sandbox's way out: the proxy, and what the user hears from it.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use belljar_protocol::GuestFile;
pub use belljar_proxy::{AddHost, Error, audit};
use belljar_proxy::{Config, Proxy};
use serde::{Deserialize, Serialize};
use tokio::sync::broadcast::error::RecvError;
use tokio::task::JoinSet;

use crate::control::Channel;
use crate::guest::{EgressHandler, Guest};
use crate::start::Context;
use crate::{Builder, Reporter, Result, StoredSandbox};

const AUDIT_LOG: &str = "audit.jsonl";

/// How many different refusals the user is shown. The audit log has the rest.
const MOST_NOTICES: usize = 20;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Options {
    add_hosts: Vec<AddHost>,
}

impl Builder {
    /// Gives a name an address without looking it up or checking it. This allows nothing.
    pub fn add_host(mut self, host: AddHost) -> Self {
        self.launch.options.network.add_hosts.push(host);
        self
    }
}

impl StoredSandbox {
    /// The file that [`audit::read`] reads.
    pub fn audit_log(&self) -> PathBuf {
        self.path().join(AUDIT_LOG)
    }
}

/// What happened on the network.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Summary {}

/// What the control socket can ask about the network.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Request {}

/// Answers [`Request`]s.
#[derive(Clone)]
pub(crate) struct Controller;

impl Controller {
    pub async fn attend(&self, request: Request, _channel: Channel) -> Result<()> {
        match request {}
    }
}

/// The proxy of one running sandbox.
pub(crate) struct Egress {
    proxy: Proxy,
    reporter: Arc<dyn Reporter>,
}

impl Egress {
    pub async fn prepare(context: &Context<'_>) -> Result<Self> {
        let options = context.options;
        let mut config = Config::new(
            context.name.as_str(),
            options.policy.clone(),
            context.dir.join(AUDIT_LOG),
        );
        config.add_hosts.clone_from(&options.network.add_hosts);
        Ok(Self {
            proxy: Proxy::new(config).await?,
            reporter: Arc::clone(context.reporter),
        })
    }

    pub fn handler(&self) -> EgressHandler {
        let proxy = self.proxy.clone();
        Arc::new(move |host, port, stream| {
            let proxy = proxy.clone();
            tokio::spawn(async move { proxy.serve(&host, port, stream).await });
        })
    }

    pub fn ca_pem(&self) -> String {
        self.proxy.ca_pem().into()
    }

    pub fn guest_env(&self) -> Vec<(String, String)> {
        self.proxy.guest_env()
    }

    pub fn guest_files(&self) -> impl Iterator<Item = GuestFile> {
        self.proxy.guest_files().into_iter().map(|file| GuestFile {
            path: file.path,
            contents: file.contents,
        })
    }

    /// Starts what runs beside a guest that has been set up.
    pub async fn attach(&mut self, _guest: &Guest, tasks: &mut JoinSet<()>) -> Result<()> {
        let (mut records, reporter) = (self.proxy.subscribe(), Arc::clone(&self.reporter));
        tasks.spawn(async move {
            let mut shown = HashSet::new();
            while shown.len() < MOST_NOTICES {
                match records.recv().await.map(|record| record.notice()) {
                    Ok(Some(notice)) if shown.insert(notice.clone()) => reporter.notice(&notice),
                    Err(RecvError::Closed) => return,
                    _ => {}
                }
            }
            reporter.notice("further refusals are only in the audit log");
        });
        Ok(())
    }

    pub fn controller(&self) -> Controller {
        Controller
    }

    /// Called once the machine has gone.
    pub fn finish(&self) -> Summary {
        self.proxy.finish();
        Summary {}
    }
}
