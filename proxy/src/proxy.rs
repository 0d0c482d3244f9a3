//! The handle that a supervisor holds.

use std::sync::Arc;

use belljar_policy::Rule;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{Semaphore, broadcast};

use crate::audit::{Alarms, Log, Record};
use crate::authority::Authority;
use crate::config::{Config, Limits};
use crate::connection;
use crate::error::Error;
use crate::gate::{Answer, Gate};
use crate::guest::{GuestFile, furnish_git};
use crate::http::Budget;
use crate::secrets::{Redactions, Vault};
use crate::ssh::Agent;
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
    pub vault: Vault,
    pub redactions: Arc<Redactions>,
    ssh: Option<Agent>,
    host_ports: Vec<u16>,
    guest_env: Vec<(String, String)>,
    guest_files: Vec<GuestFile>,
}

impl Proxy {
    /// Opens the audit log, makes the sandbox's certificate authority, and reads the secrets.
    pub async fn new(config: Config) -> Result<Self, Error> {
        let limits = config.limits;
        let redactions = Arc::<Redactions>::default();
        let log = Arc::new(Log::open(
            &config.audit_log,
            limits.audit_bytes,
            Arc::clone(&redactions),
        )?);
        let gate = Arc::new(Gate::new(&config, Arc::clone(&log)));
        for &port in &config.host_ports {
            if let Some(denial) = gate.denies_loopback(port) {
                return Err(Error::Denied {
                    rule: format!("the host's port {port}"),
                    by: denial.to_string(),
                });
            }
        }
        let vault = Vault::open(&config, Arc::clone(&redactions), Arc::clone(&log)).await?;
        let ssh = Agent::new(&config, &gate).await?;

        let (mut guest_env, mut guest_files) = Default::default();
        vault.furnish(&mut guest_env, &mut guest_files)?;
        furnish_git(
            &config.policy,
            &gate,
            &vault,
            &mut guest_env,
            &mut guest_files,
        );
        if let Some(ssh) = &ssh {
            ssh.furnish(&mut guest_env, &mut guest_files);
        }
        Ok(Self(Arc::new(Shared {
            dialer: Arc::new(Dialer::new(&config, Arc::clone(&gate), Arc::clone(&log))),
            authority: Authority::new().map_err(Error::Authority)?,
            budget: Budget::new(),
            connections: Semaphore::new(limits.connections),
            requests: Arc::new(Semaphore::new(limits.requests)),
            log,
            gate,
            vault,
            redactions,
            limits,
            ssh,
            host_ports: config.host_ports,
            guest_env,
            guest_files,
        })))
    }

    /// The certificate that the guest must trust.
    pub fn ca_pem(&self) -> &str {
        self.0.authority.pem()
    }

    /// The variables that the guest's commands get.
    pub fn guest_env(&self) -> Vec<(String, String)> {
        self.0.guest_env.clone()
    }

    /// The files that the guest gets.
    pub fn guest_files(&self) -> Vec<GuestFile> {
        self.0.guest_files.clone()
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

    /// Serves one connection to the guest's [`SSH_AGENT_SOCKET`](crate::SSH_AGENT_SOCKET).
    pub async fn serve_ssh_agent(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    ) {
        if let (Some(agent), Ok(_slot)) = (&self.0.ssh, self.0.connections.try_acquire()) {
            agent.serve(Box::new(stream), &self.0.log).await;
        }
    }

    /// Serves one connection from the guest to `port` on the host's loopback. It is closed
    /// unless that is one of [`Config::host_ports`].
    pub async fn serve_host_port(
        &self,
        port: u16,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    ) {
        if self.0.host_ports.contains(&port) {
            connection::serve_host_port(&self.0, port, Box::new(stream)).await;
        }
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
    pub fn finish(&self) -> Alarms {
        self.0.dialer.settle();
        self.0.log.alarms()
    }
}
