//! The proxy's settings.

use std::collections::HashMap;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use belljar_mask::MaskedValues;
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
    /// Fixed addresses for names. The proxy neither looks these names up nor checks the addresses.
    pub add_hosts: Vec<AddHost>,
    /// The servers that the guest may log in to with the host's SSH agent. The policy has to allow
    /// them as well.
    pub ssh_hosts: Vec<SshHost>,
    /// The ports of the host's loopback that are open to the guest.
    pub host_ports: Vec<u16>,
    /// Determines the placeholders, the fake values that the guest has in place of secrets. Store
    /// the seed with a sandbox to keep its placeholders across restarts.
    pub seed: [u8; 32],
    /// The file that records are appended to.
    pub audit_log: PathBuf,
    /// Where the guest has [`Proxy::ca_pem`](crate::Proxy::ca_pem), for the hint to a client that
    /// does not trust it.
    pub guest_ca_file: String,
    /// The file that keeps, between runs, the download locations that package indexes have listed.
    pub download_record: Option<PathBuf>,
    /// The host's environment: the values of secrets, `HTTPS_PROXY` and related variables, and
    /// `SSL_CERT_FILE`.
    pub env: HashMap<String, String>,
    /// The values of the masked files, which a secret can stand for.
    pub masked: Option<Arc<dyn MaskedValues>>,
    /// Looks up the names that are allowed.
    pub resolver: Arc<dyn Resolver>,
    /// The limits on the guest's use of the host.
    pub limits: Limits,
}

impl Config {
    /// Returns a configuration with this process's environment, the host's resolver and the default
    /// limits. The seed is random.
    pub fn new(sandbox: impl Into<String>, policy: Policy, audit_log: impl Into<PathBuf>) -> Self {
        // A variable that is not UTF-8 is left out, and so counts as unset.
        let env = std::env::vars_os().filter_map(|(name, value)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        });
        Self {
            sandbox: sandbox.into(),
            policy,
            add_hosts: Vec::new(),
            ssh_hosts: Vec::new(),
            host_ports: Vec::new(),
            seed: Self::random_seed(),
            audit_log: audit_log.into(),
            guest_ca_file: "the sandbox's CA".into(),
            download_record: None,
            env: env.collect(),
            masked: None,
            resolver: Arc::new(SystemResolver),
            limits: Limits::default(),
        }
    }

    /// Returns a random value for [`seed`](Self::seed).
    pub fn random_seed() -> [u8; 32] {
        let seed = ring::rand::generate(&ring::rand::SystemRandom::new());
        seed.expect("getrandom(2) does not fail").expose()
    }
}

/// One sandbox's limits. The proxy refuses whatever exceeds a limit, and keeps running.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The maximum number of open connections. Connections from the guest and connections to
    /// servers are counted separately.
    pub connections: usize,
    /// The maximum number of requests in progress, over all connections.
    pub requests: usize,
    /// The maximum size of the audit log. Once the log is full, the proxy refuses everything.
    pub audit_bytes: u64,
    /// The timeout for looking up a name and connecting. The TLS handshake has the same timeout
    /// again.
    pub connect: Duration,
    /// The timeout for a server to begin its response. The response's body has no timeout.
    pub response: Duration,
    /// The timeout for a secret's command or token exchange.
    pub secret_command: Duration,
    /// The timeout for the user's answer in `ask` mode.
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

/// A fixed address for a name: `NAME:IP`, or `NAME:IP:PORT` to send all of the name's ports to one
/// port.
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
    /// The server's name.
    pub name: HostName,
    /// The server's port.
    pub port: u16,
}

impl SshHost {
    /// Returns the rule that lets the guest connect to the server.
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
    fn add_host_round_trips() {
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
    fn malformed_add_host_is_refused() {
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
