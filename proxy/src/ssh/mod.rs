//! Lends the guest the host's SSH agent, for logging in to some hosts and for nothing else.
//!
//! OpenSSH 8.9 and later show their agent which server they have reached: its host key, and that
//! key's signature over the session's id (`session-bind@openssh.com`). A login signs the same id.
//! So a signature that is given only for such a session is of no use on any other server.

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

use std::io;
use std::path::PathBuf;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::audit::{Decision, Kind, Log, Record};
use crate::config::Config;
use crate::error::Error;
use crate::gate::Gate;
use crate::guest::GuestSetup;
use crate::refusal::Refusal;
use crate::stream::{BoxStream, Stream};
use crate::target::Target;
use known_hosts::KnownHost;
use wire::{Bind, Request};

/// Where in the guest to listen for what [`Proxy::serve_ssh_agent`](crate::Proxy::serve_ssh_agent) serves.
pub const SSH_AGENT_SOCKET: &str = "/run/belljar-ssh-agent";
/// ssh reads this beside `ssh_known_hosts`, which the image may have.
const GUEST_KNOWN_HOSTS: &str = "/etc/ssh/ssh_known_hosts2";
/// The limit of OpenSSH's own agent.
const MAX_MESSAGE_BYTES: u32 = 256 << 10;

pub(crate) struct Agent {
    socket: PathBuf,
    hosts: Vec<KnownHost>,
}

/// A session that the guest has shown to be with one of the hosts.
struct Session<'a> {
    target: &'a Target,
    id: Vec<u8>,
}

impl Agent {
    /// `None` if no host is named.
    pub async fn new(config: &Config, gate: &Gate) -> Result<Option<Self>, Error> {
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
            if let Some(refusal) = gate.refusal(&target) {
                return Err(failed(refusal.reason));
            }
            if gate.inspects(&target) {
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

    pub async fn serve(&self, mut guest: BoxStream, log: &Log) {
        let attempt = || Record::new(Kind::Ssh, Decision::Allow);
        let mut agent = match UnixStream::connect(&self.socket).await {
            Ok(agent) => agent,
            Err(error) => {
                let reason = format!("the host's SSH agent does not answer: {error}");
                return log.record_refusal(attempt(), &Refusal::bad_gateway(reason));
            }
        };
        let mut session = None;
        while let Ok(message) = read(&mut guest).await {
            let reply = match self.judge(&message, &mut session, log) {
                Ok(()) => {
                    async {
                        write(&mut agent, &message).await?;
                        read(&mut agent).await
                    }
                    .await
                }
                Err(refusal) => {
                    let attempt = session
                        .as_ref()
                        .map_or_else(attempt, |session| Record::at(Kind::Ssh, session.target));
                    log.record_refusal(attempt, &refusal);
                    Ok(vec![wire::FAILURE])
                }
            };
            if async { write(&mut guest, &reply?).await }.await.is_err() {
                break;
            }
        }
    }

    /// Whether the host's agent may see `message`.
    fn judge<'a>(
        &'a self,
        message: &[u8],
        session: &mut Option<Session<'a>>,
        log: &Log,
    ) -> Result<(), Refusal> {
        match Request::parse(message) {
            Some(Request::ListKeys) => Ok(()),
            Some(Request::Bind(bind)) => {
                *session = None;
                *session = Some(self.session(&bind)?);
                Ok(())
            }
            Some(Request::SignLogin { session_id }) => match session {
                Some(Session { target, id }) if id == session_id => log.permit(Record {
                    rule: Some(format!("ssh {target}")),
                    ..Record::at(Kind::Ssh, target)
                }),
                _ => Err(Refusal::forbidden(
                    "the login is not shown to be to a host given with --ssh, which takes OpenSSH 8.9",
                )),
            },
            None => Err(Refusal::forbidden("it only lists keys and signs logins")),
        }
    }

    fn session(&self, bind: &Bind<'_>) -> Result<Session<'_>, Refusal> {
        let Some(host) = self.hosts.iter().find(|host| host.has_key(bind.host_key)) else {
            return Err(Refusal::forbidden(
                "the server's key is not that of a host given with --ssh",
            )
            .hint("run with --ssh HOST"));
        };
        if bind.forwarded {
            return Err(Refusal::forbidden("it cannot be forwarded to a server"));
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

async fn read(from: &mut impl Stream) -> io::Result<Vec<u8>> {
    let len = from.read_u32().await?;
    if len > MAX_MESSAGE_BYTES {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut message = vec![0; len as usize];
    from.read_exact(&mut message).await?;
    Ok(message)
}

async fn write(to: &mut impl Stream, message: &[u8]) -> io::Result<()> {
    let len = u32::try_from(message.len()).map_err(io::Error::other)?;
    to.write_all(&[&len.to_be_bytes(), message].concat())
        .await?;
    to.flush().await
}
