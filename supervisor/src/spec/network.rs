//! The network options that are not part of the policy.

use std::collections::HashMap;
use std::fmt;
use std::str::FromStr;

use belljar_policy::PortMapping;
use belljar_proxy::{AddHost, SshHost};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// Fixed addresses, ports and SSH hosts. They are stored with a sandbox that can be started again,
/// so no field can be renamed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct NetworkOptions {
    /// Names that have a fixed address, and are not looked up.
    pub add_hosts: Vec<AddHost>,
    /// The guest's ports that the host can reach.
    pub published: Vec<Publish>,
    /// Like `published`, but a free port is used if the host's port is taken.
    pub published_if_free: Vec<Publish>,
    /// The ports of the host's loopback that the guest can reach.
    pub host_ports: Vec<u16>,
    /// The servers that the host's SSH agent signs logins for.
    pub ssh_hosts: Vec<SshHost>,
}

/// A port of the guest, and where it is on the host: `[HOST_PORT:]GUEST_PORT`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Publish {
    /// The port on the host's loopback. Zero asks for any that is free.
    pub host: u16,
    /// The port in the guest.
    pub guest: u16,
}

impl FromStr for Publish {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.parse() {
            Ok(PortMapping { host, guest }) => Ok(Self { host, guest }),
            Err(_) => Err(Error::BadPorts(text.into())),
        }
    }
}

/// The host's environment variables, for the proxy. They hold secrets, so `Debug` hides them.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ProxyEnv(pub HashMap<String, String>);

impl fmt::Debug for ProxyEnv {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("ProxyEnv(..)")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_published_ports() {
        let parse = |text: &str| {
            let Publish { host, guest } = text.parse().ok()?;
            Some((host, guest))
        };
        assert_eq!(parse("3000"), Some((3000, 3000)));
        assert_eq!(parse("0:3000"), Some((0, 3000)));
        for text in ["", "0", "80:0", "70000", "0.0.0.0:80:80", "80/udp", ":80"] {
            assert_eq!(parse(text), None, "{text}");
        }
    }
}
