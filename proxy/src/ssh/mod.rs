//! Lets the guest use the host's SSH agent to log in to the servers given with `--ssh`, and for
//! nothing else.
//!
//! An SSH agent holds private keys, and signs data on request. Each message is a 32-bit length, a
//! type byte and that type's fields, and each request gets one reply. A plain agent signs anything,
//! so the proxy sits between the two and forwards only three requests:
//!
//! 1. List the public keys.
//! 2. `session-bind@openssh.com`, with which OpenSSH 8.9 and later tell the agent which server they
//!    have reached. It holds the server's key, and that key's signature over the session id. The
//!    proxy verifies the signature, and that `known_hosts` has the key for an allowed server.
//! 3. Sign a login request that holds that same session id.
//!
//! A session id is unique to one connection, so the resulting signature is useless on any other
//! server.

#![cfg_attr(
    not(test),
    deny(
        clippy::unwrap_used,
        clippy::expect_used,
        clippy::indexing_slicing,
        clippy::panic
    )
)]

#[cfg(feature = "fuzz")]
pub(crate) mod fuzz;
mod known_hosts;
mod wire;

use std::convert::Infallible;
use std::io;
use std::path::PathBuf;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tracing::{debug, warn};

use crate::access::AccessControl;
use crate::audit::{AuditLog, Decision, Kind, Record};
use crate::config::Config;
use crate::error::Error;
use crate::guest::GuestSetup;
use crate::refusal::Refusal;
use crate::stream::{BoxStream, Stream};
use crate::target::Target;
use known_hosts::KnownHost;
use wire::{Bind, Request};

/// The path of the socket in the guest whose connections go to
/// [`Proxy::serve_ssh_agent`](crate::Proxy::serve_ssh_agent).
pub const SSH_AGENT_SOCKET: &str = "/run/belljar-ssh-agent";
/// ssh reads this file in addition to `ssh_known_hosts`, which the image may already have.
const GUEST_KNOWN_HOSTS: &str = "/etc/ssh/ssh_known_hosts2";
/// The limit of OpenSSH's own agent.
const MAX_MESSAGE_BYTES: u32 = 256 << 10;

/// The filter in front of the host's SSH agent.
pub(crate) struct AgentFilter {
    socket: PathBuf,
    hosts: Vec<KnownHost>,
}

/// An SSH session that the guest has proved to be with one of the allowed servers.
struct Session<'a> {
    target: &'a Target,
    id: Vec<u8>,
}

impl AgentFilter {
    /// Returns `None` if the configuration has no SSH hosts. Fails if the host has no agent, or if
    /// a server is refused or has no known key. Also fails for a server to which only HTTP may
    /// pass. This does not connect to the agent.
    pub async fn new(config: &Config, access: &AccessControl) -> Result<Option<Self>, Error> {
        let mut hosts = Vec::new();
        let mut socket = None;
        for ssh in &config.ssh_hosts {
            let target = Target {
                host: ssh.name.clone(),
                port: ssh.port,
            };
            let failed = |reason: String| Error::Ssh {
                host: ssh.to_string(),
                reason,
            };
            let path = config
                .env
                .get("SSH_AUTH_SOCK")
                .filter(|path| !path.is_empty());
            socket = Some(path.ok_or_else(|| {
                failed("SSH_AUTH_SOCK is not set; start ssh-agent and run ssh-add".into())
            })?);

            if let Some(refusal) = access.connection_refusal(&target) {
                return Err(failed(refusal.reason));
            }
            if access.requires_http(&target) {
                return Err(failed(
                    "it has a secret or a narrowed rule, so only HTTP may pass to it".into(),
                ));
            }
            hosts.push(KnownHost::find(target, &config.env).await.map_err(failed)?);
        }
        Ok(socket.map(|socket| Self {
            socket: socket.into(),
            hosts,
        }))
    }

    /// Gives the guest the agent's socket path and the servers' public keys.
    pub fn add_to_guest(&self, guest: &mut GuestSetup) {
        guest.set_env("SSH_AUTH_SOCK", SSH_AGENT_SOCKET);
        let entries: String = self.hosts.iter().map(KnownHost::lines).collect();
        guest.add_file(GUEST_KNOWN_HOSTS, entries);
    }

    /// Connects to the host's agent, and filters the requests of one connection from the guest
    /// until either side closes. If the agent does not answer, records that and closes the
    /// connection.
    pub async fn serve(&self, mut guest: BoxStream, log: &AuditLog) {
        let mut agent = match UnixStream::connect(&self.socket).await {
            Ok(agent) => agent,
            Err(error) => {
                warn!(
                    kind = ?error.kind(),
                    "cannot connect to the host's SSH agent"
                );
                let reason = format!("the host's SSH agent does not answer: {error}");
                let attempt = Record::new(Kind::Ssh, Decision::Allow);
                return log.record_refusal(attempt, &Refusal::bad_gateway(reason));
            }
        };

        // A normal close by the guest shows as the end of the stream.
        let Err(error) = self.forward_requests(&mut guest, &mut agent, log).await;
        if error.kind() != io::ErrorKind::UnexpectedEof {
            debug!(kind = ?error.kind(), "an SSH agent connection failed");
        }
    }

    /// Forwards the allowed requests, until I/O fails or a stream ends. Records each other request
    /// as refused, and answers it with a failure.
    async fn forward_requests(
        &self,
        guest: &mut BoxStream,
        agent: &mut UnixStream,
        log: &AuditLog,
    ) -> io::Result<Infallible> {
        let mut session = None;
        loop {
            let message = read_message(guest).await?;
            let reply = match self.check_request(&message, &mut session, log) {
                Ok(()) => {
                    write_message(agent, &message).await?;
                    read_message(agent).await?
                }
                Err(refusal) => {
                    let attempt = match &session {
                        Some(session) => Record::at(Kind::Ssh, session.target),
                        None => Record::new(Kind::Ssh, Decision::Allow),
                    };
                    log.record_refusal(attempt, &refusal);
                    vec![wire::FAILURE]
                }
            };
            write_message(guest, &reply).await?;
        }
    }

    /// Fails unless `message` may be forwarded to the host's agent. Updates `session` on a
    /// `session-bind`, and records each login.
    fn check_request<'a>(
        &'a self,
        message: &[u8],
        session: &mut Option<Session<'a>>,
        log: &AuditLog,
    ) -> Result<(), Refusal> {
        match Request::parse(message) {
            Some(Request::ListKeys) => Ok(()),
            Some(Request::Bind(bind)) => {
                // A failed bind must also end the previous session.
                *session = None;
                *session = Some(self.verify_session(&bind)?);
                Ok(())
            }
            Some(Request::SignLogin { session_id }) => match session {
                Some(Session { target, id }) if id == session_id => log.record_or_refuse(Record {
                    rule: Some(format!("ssh {target}")),
                    ..Record::at(Kind::Ssh, target)
                }),
                _ => Err(Refusal::forbidden(
                    "the client did not prove that the login is to a host given with --ssh; \
                     that needs OpenSSH 8.9 or later",
                )),
            },
            None => Err(Refusal::forbidden(
                "the guest may only list keys and sign logins",
            )),
        }
    }

    /// Verifies a `session-bind` request, and returns its session. Fails unless an allowed server's
    /// key has signed the session, and the agent is not being forwarded to that server.
    fn verify_session(&self, bind: &Bind<'_>) -> Result<Session<'_>, Refusal> {
        let Some(host) = self.hosts.iter().find(|host| host.has_key(bind.host_key)) else {
            return Err(Refusal::forbidden(
                "the server's key is not that of a host given with --ssh",
            )
            .hint("run with --ssh HOST"));
        };
        if bind.forwarded {
            return Err(Refusal::forbidden(
                "the agent cannot be forwarded to a server",
            ));
        }
        if !bind.is_signed_by_host() {
            return Err(Refusal::forbidden("the server has not signed the session"));
        }
        Ok(Session {
            target: &host.target,
            id: bind.session_id.to_vec(),
        })
    }
}

/// Reads one length-prefixed message. Fails if it is longer than [`MAX_MESSAGE_BYTES`].
async fn read_message(from: &mut impl Stream) -> io::Result<Vec<u8>> {
    let len = from.read_u32().await?;
    if len > MAX_MESSAGE_BYTES {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut message = vec![0; len as usize];
    from.read_exact(&mut message).await?;
    Ok(message)
}

/// Writes one length-prefixed message.
async fn write_message(to: &mut impl Stream, message: &[u8]) -> io::Result<()> {
    let len = u32::try_from(message.len()).map_err(io::Error::other)?;
    to.write_all(&[&len.to_be_bytes(), message].concat())
        .await?;
    to.flush().await
}
