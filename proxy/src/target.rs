//! The host and port that the guest dialled, and the addresses that they may resolve to.

use std::fmt;

use belljar_policy::{HostName, HostPattern};
use rustls::pki_types::{InvalidDnsNameError, ServerName};

pub(crate) const SSH_PORT: u16 = 22;
pub(crate) const HTTP_PORT: u16 = 80;
pub(crate) const HTTPS_PORT: u16 = 443;

/// A canonical name and a port.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Target {
    pub host: HostName,
    pub port: u16,
}

impl Target {
    /// Returns whether the port is 80 or 443, the two that a rule without a port allows.
    pub fn is_web(&self) -> bool {
        matches!(self.port, HTTP_PORT | HTTPS_PORT)
    }

    /// Returns the shortest host pattern that allows this target.
    pub fn pattern(&self) -> HostPattern {
        HostPattern::for_connection(&self.host, self.port)
    }

    /// Returns the name that a TLS certificate for this target must have.
    pub fn server_name(&self) -> Result<ServerName<'static>, InvalidDnsNameError> {
        match self.host.ip() {
            Some(ip) => Ok(ip.into()),
            None => self.host.to_string().try_into(),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host.bracketed(), self.port)
    }
}

/// The addresses that an allowed name may resolve to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AddressScope {
    /// Only public addresses.
    Public,
    /// Private addresses too, because the rule names the host exactly.
    Private,
}
