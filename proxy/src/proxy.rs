//! The handle that a supervisor holds.

use std::sync::Arc;

use belljar_policy::Rule;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{Semaphore, broadcast};

use crate::audit::{Alarms, Log, Record};
use crate::authority::Authority;
use crate::config::Config;
use crate::connection;
use crate::error::Error;
use crate::gate::{Answer, Gate};
use crate::gitconfig;
use crate::guest::{GuestFile, GuestSetup};
use crate::http::Budget;
use crate::scrub::Redactions;
use crate::secrets::{TokenClient, Vault};
use crate::shared::Shared;
use crate::ssh::Agent;
use crate::upstream::Dialer;

/// One sandbox's proxy. Clones share it.
#[derive(Clone)]
pub struct Proxy {
    shared: Arc<Shared>,
    ssh: Option<Arc<Agent>>,
    host_ports: Arc<[u16]>,
    guest: Arc<GuestSetup>,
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
        let dialer = Arc::new(Dialer::new(&config, Arc::clone(&gate), Arc::clone(&log)));
        let token_client = Arc::new(TokenClient {
            gate: Arc::clone(&gate),
            dialer: Arc::clone(&dialer),
            log: Arc::clone(&log),
            timeout: limits.secret_command,
        });
        let vault = Vault::open(
            &config,
            Arc::clone(&redactions),
            Arc::clone(&log),
            token_client,
        )
        .await?;
        let ssh = Agent::new(&config, &gate).await?;

        let mut guest = GuestSetup::default();
        vault.add_to_guest(&mut guest)?;
        gitconfig::add_to_guest(&config.policy, &gate, &vault, &mut guest);
        if let Some(ssh) = &ssh {
            ssh.add_to_guest(&mut guest);
        }

        let shared = Shared {
            authority: Authority::new().map_err(Error::Authority)?,
            budget: Budget::new(),
            connections: Semaphore::new(limits.connections),
            requests: Arc::new(Semaphore::new(limits.requests)),
            log,
            gate,
            dialer,
            vault,
            redactions,
            limits,
        };
        Ok(Self {
            shared: Arc::new(shared),
            ssh: ssh.map(Arc::new),
            host_ports: config.host_ports.into(),
            guest: Arc::new(guest),
        })
    }

    /// The certificate that the guest must trust.
    pub fn ca_pem(&self) -> &str {
        self.shared.authority.pem()
    }

    /// The variables that the guest's commands get.
    pub fn guest_env(&self) -> Vec<(String, String)> {
        self.guest.env.clone()
    }

    /// The files that the guest gets.
    pub fn guest_files(&self) -> Vec<GuestFile> {
        self.guest.files.clone()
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
            Arc::clone(&self.shared),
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
        if let (Some(agent), Ok(_slot)) = (&self.ssh, self.shared.connections.try_acquire()) {
            agent.serve(Box::new(stream), &self.shared.log).await;
        }
    }

    /// Serves one connection from the guest to `port` on the host's loopback. It is closed
    /// unless that is one of [`Config::host_ports`].
    pub async fn serve_host_port(
        &self,
        port: u16,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    ) {
        if self.host_ports.contains(&port) {
            connection::serve_host_port(&self.shared, port, Box::new(stream)).await;
        }
    }

    /// The records from now on, as they are written.
    pub fn subscribe(&self) -> broadcast::Receiver<Record> {
        self.shared.log.subscribe()
    }

    /// Allows more from now on. Deny rules and the machine's ceiling still come first.
    pub fn allow(&self, rule: Rule) -> Result<(), Error> {
        self.shared.gate.allow(rule)
    }

    /// What `ask` mode is holding, oldest first.
    pub fn held(&self) -> Vec<Record> {
        self.shared.gate.held()
    }

    /// Answers the hold whose [`Record::question`] is `question`.
    pub fn answer(&self, question: u64, answer: Answer) -> Result<(), Error> {
        self.shared.gate.answer(question, answer)
    }

    /// Completes the log once the guest has ended, with the bytes of connections still open.
    pub fn finish(&self) -> Alarms {
        self.shared.dialer.settle();
        self.shared.log.alarms()
    }
}
