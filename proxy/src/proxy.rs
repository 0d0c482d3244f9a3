//! The handle that a supervisor holds.

use std::sync::Arc;

use belljar_policy::Rule;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{Semaphore, broadcast};

use crate::audit::{Log, Record};
use crate::authority::Authority;
use crate::config::{Config, Limits};
use crate::connection;
use crate::error::Error;
use crate::gate::{Answer, Gate};
use crate::http::Budget;
use crate::upstream::Dialer;

/// One sandbox's proxy. Clones share it.
#[derive(Clone)]
pub struct Proxy(Arc<Shared>);

/// What all connections of a sandbox have in common.
pub(crate) struct Shared {
    pub log: Arc<Log>,
    pub gate: Arc<Gate>,
    pub dialer: Arc<Dialer>,
    pub authority: Authority,
    pub limits: Limits,
    pub budget: Budget,
    pub connections: Semaphore,
    pub requests: Arc<Semaphore>,
}

/// A file to write into the guest before its command starts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GuestFile {
    /// An absolute path, or one that starts with `~/` for the home of the guest's user.
    pub path: String,
    /// What it holds.
    pub contents: Vec<u8>,
}

impl Proxy {
    /// Opens the audit log and makes the sandbox's certificate authority.
    pub async fn new(config: Config) -> Result<Self, Error> {
        let limits = config.limits;
        let log = Arc::new(Log::open(&config.audit_log, limits.audit_bytes)?);
        let gate = Arc::new(Gate::new(&config, Arc::clone(&log)));
        Ok(Self(Arc::new(Shared {
            dialer: Arc::new(Dialer::new(&config, Arc::clone(&gate), Arc::clone(&log))),
            authority: Authority::new().map_err(Error::Authority)?,
            gate,
            log,
            limits,
            budget: Budget::new(),
            connections: Semaphore::new(limits.connections),
            requests: Arc::new(Semaphore::new(limits.requests)),
        })))
    }

    /// The certificate that the guest must trust.
    pub fn ca_pem(&self) -> &str {
        self.0.authority.pem()
    }

    /// The variables that the guest's commands get.
    pub fn guest_env(&self) -> Vec<(String, String)> {
        Vec::new()
    }

    /// The files that the guest gets.
    pub fn guest_files(&self) -> Vec<GuestFile> {
        Vec::new()
    }

    /// Serves one connection of the guest's to its end. `host` is as the guest gave it, and
    /// `shutdown` on the stream must be a half-close.
    pub async fn serve(
        &self,
        host: &str,
        port: u16,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    ) {
        Box::pin(connection::serve(
            Arc::clone(&self.0),
            host,
            port,
            Box::new(stream),
        ))
        .await;
    }

    /// The records from now on, as they are written.
    pub fn subscribe(&self) -> broadcast::Receiver<Record> {
        self.0.log.subscribe()
    }

    /// Allows more from now on. Deny rules and the machine's ceiling still come first.
    pub fn allow(&self, rule: Rule) -> Result<(), Error> {
        self.0.gate.allow(rule)
    }

    /// What `ask` mode is holding, oldest first.
    pub fn held(&self) -> Vec<Record> {
        self.0.gate.held()
    }

    /// Answers the hold whose [`Record::question`] is `question`.
    pub fn answer(&self, question: u64, answer: Answer) -> Result<(), Error> {
        self.0.gate.answer(question, answer)
    }

    /// Completes the log once the guest has ended, with the bytes of connections still open.
    pub fn finish(&self) {
        self.0.dialer.settle();
    }
}
