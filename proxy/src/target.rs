//! The place that a guest has dialled.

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
    /// Whether this is one of the two ports that a rule without a port opens.
    pub fn is_web(&self) -> bool {
        matches!(self.port, HTTP_PORT | HTTPS_PORT)
    }

    /// The shortest rule that allows this target.
    pub fn pattern(&self) -> HostPattern {
        HostPattern::for_connection(&self.host, self.port)
    }

    /// The name that a certificate for this target carries.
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

/// How far the rule that allowed a name opens the host's surroundings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reach {
    Public,
    /// The rule names the host exactly, so private ranges are open too.
    Private,
}
