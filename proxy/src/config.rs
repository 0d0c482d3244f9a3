//! What a proxy is built from.

use std::collections::HashMap;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use belljar_policy::{HostName, HostPattern, Policy, Ports, Rule};
use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::resolver::{Resolver, SystemResolver};
use crate::target::SSH_PORT;

/// Everything that a [`Proxy`](crate::Proxy) needs. It has no `Debug`: `env` holds secrets.
pub struct Config {
    /// The sandbox's name, for the commands that refusals suggest.
    pub sandbox: String,
    /// The rules to enforce.
    pub policy: Policy,
    /// Names that are not looked up, and whose addresses are not checked.
    pub add_hosts: Vec<AddHost>,
    /// The hosts that the host's SSH agent signs for. The policy has to allow them as well.
    pub ssh_hosts: Vec<SshHost>,
    /// The ports of the host's loopback that are open to the guest.
    pub host_ports: Vec<u16>,
    /// Determines the placeholders. Keep it with a sandbox, and they outlast a restart.
    pub seed: [u8; 32],
    /// The file that records are appended to.
    pub audit_log: PathBuf,
    /// The host's variables: the values of secrets, `HTTPS_PROXY` and its kin, and `SSL_CERT_FILE`.
    pub env: HashMap<String, String>,
    /// Looks up the names that are allowed.
    pub resolver: Arc<dyn Resolver>,
    /// What the guest may use of the host.
    pub limits: Limits,
}

impl Config {
    /// A configuration with this process's environment, the host's resolver and the usual limits.
    pub fn new(sandbox: impl Into<String>, policy: Policy, audit_log: impl Into<PathBuf>) -> Self {
        let env = std::env::vars_os().filter_map(|(name, value)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        });
        Self {
            sandbox: sandbox.into(),
            policy,
            add_hosts: Vec::new(),
            ssh_hosts: Vec::new(),
            host_ports: Vec::new(),
            seed: Self::fresh_seed(),
            audit_log: audit_log.into(),
            env: env.collect(),
            resolver: Arc::new(SystemResolver),
            limits: Limits::default(),
        }
    }

    /// A random value for [`seed`](Self::seed).
    pub fn fresh_seed() -> [u8; 32] {
        let seed = ring::rand::generate(&ring::rand::SystemRandom::new());
        seed.expect("getrandom(2) does not fail").expose()
    }
}

/// Bounds on one sandbox. Past one of them the guest is refused, and the host goes on.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Connections open at once, counted separately from the guest and to servers.
    pub connections: usize,
    /// Requests in progress at once, over all connections.
    pub requests: usize,
    /// The size of the audit log. Once it is full, everything is refused.
    pub audit_bytes: u64,
    /// The time to look a name up and connect, and again to finish the TLS handshake.
    pub connect: Duration,
    /// The time that a server may stay silent before its response begins. A body has no deadline.
    pub response: Duration,
    /// The time that a secret's command or token exchange may take.
    pub secret_command: Duration,
    /// The time that `ask` mode holds a connection for an answer.
    pub answer: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            connections: 768,
            requests: 2048,
            audit_bytes: 256 << 20,
            connect: Duration::from_secs(30),
            response: Duration::from_mins(15),
            secret_command: Duration::from_secs(20),
            answer: Duration::from_mins(15),
        }
    }
}

/// A fixed address for a name: `NAME:IP`, or `NAME:IP:PORT` to send every port of it to one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct AddHost {
    /// The name that the guest dials.
    pub name: HostName,
    /// The address that the proxy dials for it.
    pub ip: IpAddr,
    /// The port that the proxy dials, if not the guest's.
    pub port: Option<u16>,
}

impl FromStr for AddHost {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let invalid = || Error::AddHost(text.to_owned());
        let (name, address) = text.split_once(':').ok_or_else(invalid)?;
        let name = name.parse().map_err(|_| invalid())?;
        let (ip, port) = match address.parse::<SocketAddr>() {
            Ok(address) if address.port() == 0 => return Err(invalid()),
            Ok(address) => (address.ip(), Some(address.port())),
            Err(_) => {
                let bracketed = address.strip_prefix('[').and_then(|a| a.strip_suffix(']'));
                let ip = bracketed.unwrap_or(address).parse();
                (ip.map_err(|_| invalid())?, None)
            }
        };
        Ok(Self { name, ip, port })
    }
}

impl fmt::Display for AddHost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.port {
            Some(port) => write!(f, "{}:{}", self.name, SocketAddr::new(self.ip, port)),
            None => write!(f, "{}:{}", self.name, self.ip),
        }
    }
}

impl TryFrom<String> for AddHost {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl From<AddHost> for String {
    fn from(entry: AddHost) -> Self {
        entry.to_string()
    }
}

/// A server to log in to with the host's SSH keys: `HOST` or `HOST:PORT`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SshHost {
    /// Its name.
    pub name: HostName,
    /// Its port.
    pub port: u16,
}

impl SshHost {
    /// The rule that lets the guest connect to it.
    pub fn rule(&self) -> Rule {
        HostPattern::for_connection(&self.name, self.port).into()
    }
}

impl FromStr for SshHost {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let invalid = || Error::SshHost(text.to_owned());
        let pattern: HostPattern = text.parse().map_err(|_| invalid())?;
        let port = match pattern.ports {
            Ports::Unstated => SSH_PORT,
            Ports::One(port) => port,
            Ports::Range(..) | Ports::Any => return Err(invalid()),
        };
        Ok(Self {
            name: pattern.exact().ok_or_else(invalid)?.clone(),
            port,
        })
    }
}

impl fmt::Display for SshHost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.name.bracketed(), self.port)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn add_host_reads_back_what_it_prints() {
        for (text, printed) in [
            ("A.test:127.0.0.1", "a.test:127.0.0.1"),
            ("a.test:127.0.0.1:8443", "a.test:127.0.0.1:8443"),
            ("a.test:::1", "a.test:::1"),
            ("a.test:[::1]", "a.test:::1"),
            ("a.test:[::1]:8443", "a.test:[::1]:8443"),
        ] {
            let entry: AddHost = text.parse().unwrap();
            assert_eq!(entry.to_string(), printed);
            assert_eq!(printed.parse::<AddHost>().unwrap(), entry);
        }
    }

    #[test]
    fn add_host_without_a_name_and_an_address_is_refused() {
        for text in [
            "",
            "a.test",
            ":127.0.0.1",
            "a.test:b.test",
            "a.test:127.0.0.1:0",
        ] {
            assert!(text.parse::<AddHost>().is_err(), "{text}");
        }
    }
}
