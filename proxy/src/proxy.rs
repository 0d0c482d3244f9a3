//! The proxy's public handle. The supervisor, the host process that owns a sandbox, holds it and
//! passes it each connection from the guest.

use std::sync::Arc;
use std::time::Instant;

use belljar_policy::{HostPattern, Rule, SecretSpec};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{Semaphore, broadcast};
use tracing::{debug, info};

use crate::access::{AccessControl, Answer};
use crate::audit::{Alarms, AuditLog, Record};
use crate::ca::CertificateAuthority;
use crate::config::Config;
use crate::connection::{self, OpenConnection};
use crate::error::Error;
use crate::gitconfig;
use crate::guest::{GuestFile, GuestSetup};
use crate::http::BufferBudget;
use crate::lookup::{self, Lookup};
use crate::scrub::Redactions;
use crate::secrets::{SecretStore, TokenClient};
use crate::shared::Shared;
use crate::ssh::AgentFilter;
use crate::upstream::Dialer;

/// One sandbox's proxy. Clones refer to the same proxy.
#[derive(Clone)]
pub struct Proxy {
    shared: Arc<Shared>,
    ssh: Option<Arc<AgentFilter>>,
    host_ports: Arc<[u16]>,
    guest: Arc<GuestSetup>,
}

impl Proxy {
    /// Opens the audit log, reads the secrets, and makes the sandbox's certificate authority. This
    /// may run a secret's command, and `ssh-keygen`. Fails if a required secret is not available,
    /// if a host port is denied, or if an SSH host cannot be used.
    pub async fn new(config: Config) -> Result<Self, Error> {
        let started = Instant::now();
        let limits = config.limits;
        let redactions = Arc::<Redactions>::default();
        let log = Arc::new(AuditLog::open(
            &config.audit_log,
            limits.audit_bytes,
            Arc::clone(&redactions),
        )?);
        let access = Arc::new(AccessControl::new(&config, Arc::clone(&log)));
        for &port in &config.host_ports {
            if let Some(denial) = access.denies_loopback(port) {
                return Err(Error::Denied {
                    rule: format!("the host's port {port}"),
                    by: denial.to_string(),
                });
            }
        }
        let dialer = Arc::new(Dialer::new(&config, Arc::clone(&access), Arc::clone(&log)));
        let token_client = Arc::new(TokenClient {
            access: Arc::clone(&access),
            dialer: Arc::clone(&dialer),
            log: Arc::clone(&log),
            timeout: limits.secret_command,
        });
        let secret_store = SecretStore::open(
            &config,
            Arc::clone(&redactions),
            Arc::clone(&log),
            token_client,
        )
        .await?;
        let ssh = AgentFilter::new(&config, &access).await?;

        let mut guest = GuestSetup::default();
        secret_store.add_to_guest(&mut guest)?;
        gitconfig::add_to_guest(&config.policy, &access, &secret_store, &mut guest);
        if let Some(ssh) = &ssh {
            ssh.add_to_guest(&mut guest);
        }

        let shared = Shared {
            authority: CertificateAuthority::new().map_err(Error::Authority)?,
            budget: BufferBudget::new(),
            connections: Arc::new(Semaphore::new(limits.connections)),
            requests: Arc::new(Semaphore::new(limits.requests)),
            log,
            access,
            dialer,
            secret_store,
            redactions,
            limits,
            guest_ca_file: config.guest_ca_file,
        };
        info!(
            mode = ?config.policy.network.mode,
            secrets = config.policy.secrets.len(),
            elapsed = ?started.elapsed(),
            "the proxy is ready"
        );
        Ok(Self {
            shared: Arc::new(shared),
            ssh: ssh.map(Arc::new),
            host_ports: config.host_ports.into(),
            guest: Arc::new(guest),
        })
    }

    /// Returns the root certificate that the guest must trust, as PEM.
    pub fn ca_pem(&self) -> &str {
        self.shared.authority.pem()
    }

    /// Returns the environment variables for the guest's commands: the placeholders (fake values
    /// that stand for the secrets), and the settings for git and SSH.
    pub fn guest_env(&self) -> Vec<(String, String)> {
        self.guest.env.clone()
    }

    /// Returns the files to write into the guest: those that hold placeholders or decoy
    /// credentials, and the settings for git and SSH.
    pub fn guest_files(&self) -> Vec<GuestFile> {
        self.guest.files.clone()
    }

    /// Decides whether the guest's `connect` to `host` and `port` succeeds. On an allowed port that
    /// passes raw bytes, this dials the server, and returns `None` if that fails. A connection that
    /// the policy refuses is accepted, so that an HTTP client can be told why.
    ///
    /// `host` is the guest's own text, which the proxy validates. Refusals and failures go to the
    /// audit log.
    pub async fn open(&self, host: &str, port: u16) -> Option<OpenConnection> {
        Box::pin(connection::open(&self.shared, host, port)).await
    }

    /// [Opens](Self::open) a connection that the guest has already established, and serves it until
    /// it ends.
    pub async fn serve(
        &self,
        host: &str,
        port: u16,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    ) {
        if let Some(connection) = self.open(host, port).await {
            connection.serve(stream).await;
        }
    }

    /// Answers a guest's DNS query for records of another type than addresses, if a rule names
    /// `name` exactly. `name` is the guest's own text.
    pub async fn look_up(&self, name: &str, record_type: u16) -> Lookup {
        lookup::look_up(&self.shared, name, record_type).await
    }

    /// Serves one connection to the guest's [`SSH_AGENT_SOCKET`](crate::SSH_AGENT_SOCKET). Closes
    /// the connection if no SSH host is configured, or if too many connections are open.
    pub async fn serve_ssh_agent(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    ) {
        let Some(agent) = &self.ssh else {
            debug!("closing an SSH agent connection: no SSH host is allowed");
            return;
        };
        let Ok(_slot) = self.shared.connections.try_acquire() else {
            debug!("closing an SSH agent connection: too many connections are open");
            return;
        };
        agent.serve(Box::new(stream), &self.shared.log).await;
    }

    /// Dials `port` on the host's loopback for the guest. Returns `None` if that fails, or if `port`
    /// is not in [`Config::host_ports`].
    pub async fn open_host_port(&self, port: u16) -> Option<OpenConnection> {
        if !self.host_ports.contains(&port) {
            debug!(port, "refusing a host port that is not allowed");
            return None;
        }
        connection::open_host_port(&self.shared, port).await
    }

    /// Replaces `text` in the audit log and the debug log from now on. Traffic is not changed.
    pub fn keep_out_of_logs(&self, text: &str) {
        self.shared.log.keep_out(text);
    }

    /// Returns a receiver for each audit record from now on. A receiver that falls behind misses
    /// records.
    pub fn subscribe(&self) -> broadcast::Receiver<Record> {
        self.shared.log.subscribe()
    }

    /// Adds an allow rule to the running proxy, and releases the waiting traffic that the rule
    /// matches. Deny rules and the system policy's limits still take precedence, and this fails if
    /// they cover the rule's one host.
    pub fn allow(&self, rule: Rule) -> Result<(), Error> {
        self.shared.access.allow(rule)
    }

    /// Removes an allow rule that has no limits, and closes the connections that no other rule
    /// allows.
    pub fn remove_allow(&self, rule: &Rule) -> belljar_policy::Removal {
        self.shared.access.remove_allow(rule)
    }

    /// Sends `host` the real values of the masked files' `key` from now on, and allows that host as
    /// a secret's. Fails if no masked file has the key, or if a deny rule or the system policy
    /// covers the host. This may search the shares, and so block.
    pub fn bind_masked(&self, key: &str, host: HostPattern) -> Result<(), Error> {
        let spec = SecretSpec::for_host(key, host.clone()).map_err(Error::Binding)?;
        let Shared {
            access,
            secret_store,
            ..
        } = &*self.shared;
        access.check_not_denied(&host.clone().into())?;
        secret_store.bind_masked(key, spec)?;
        access.add_secret_host(key, &host);
        Ok(())
    }

    /// Returns the connections and requests that wait for an answer in `ask` mode, oldest first.
    pub fn held(&self) -> Vec<Record> {
        self.shared.access.held()
    }

    /// Answers the waiting connection or request whose [`Record::question`] is `question`. Fails if
    /// it is no longer waiting.
    pub fn answer(&self, question: u64, answer: Answer) -> Result<(), Error> {
        self.shared.access.answer(question, answer)
    }

    /// Records the byte counts of the connections that are still open, and returns the run's
    /// refusals, failures and leaks. Call this after the guest has ended. It closes nothing.
    pub fn finish(&self) -> Alarms {
        self.shared.dialer.record_open_connections();
        self.shared.log.alarms()
    }
}
