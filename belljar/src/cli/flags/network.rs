//! The flags for the network.

use anyhow::Result;
use belljar::Builder;
use belljar::egress::{AddHost, Publish, SshHost};
use belljar::policy::{Document, HostPattern, Mode, Rule, SecretFlag};
use clap::Args;

#[derive(Args)]
#[group(id = "network")]
pub struct NetworkFlags {
    /// Allow a host: a.com, a.com:5432 or *.a.com
    #[arg(long, value_name = "HOST")]
    allow: Vec<Rule>,
    /// Deny a host, even if another rule allows it
    #[arg(long, value_name = "HOST")]
    deny: Vec<Rule>,
    /// Do not inspect an allowed host's TLS traffic, for a client that pins certificates
    #[arg(long, value_name = "HOST")]
    tunnel: Vec<HostPattern>,
    /// What to do when no rule matches: enforce, learn, permissive or ask [default: enforce]
    #[arg(long)]
    mode: Option<Mode>,
    /// Resolve a host name to this address. The host must still be allowed
    #[arg(long, value_name = "NAME:IP")]
    add_host: Vec<AddHost>,
    /// Let the guest use your variable NAME, or that key of a masked file, on these hosts, while it sees only a placeholder
    // Parsed later, because clap's error would print a secret that was typed here by mistake.
    #[arg(long, value_name = "NAME@HOST[,HOST]")]
    pub secret: Vec<String>,
    /// Publish a guest port on the host's 127.0.0.1 and ::1
    #[arg(short, long, value_name = "[HOST_PORT:]GUEST_PORT")]
    publish: Vec<Publish>,
    /// Let the guest reach this port of the host's 127.0.0.1, as the same port on its own localhost
    #[arg(long, value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    host_port: Vec<u16>,
    /// Allow SSH to a server. Your keys stay in your SSH agent, and sign only for that server
    #[arg(long, value_name = "HOST[:PORT]")]
    ssh: Vec<SshHost>,
}

impl NetworkFlags {
    /// Adds the flags that correspond to policy keys to `document`. Fails if a `--secret` is
    /// malformed.
    pub fn add_to_policy(&self, document: &mut Document) -> Result<()> {
        for rule in &self.allow {
            document.allow(rule.clone());
        }
        for secret in &self.secret {
            document.bind_secret(secret.parse::<SecretFlag>()?);
        }
        for rule in &self.deny {
            document.network.deny.push(rule.clone().into());
        }
        for host in &self.tunnel {
            document.network.tunnel.push(host.clone().into());
        }
        document.network.mode = self.mode.map(Into::into);
        Ok(())
    }

    /// Applies the flags that have no policy key to `builder`.
    pub fn apply(&self, mut builder: Builder) -> Builder {
        for host in &self.add_host {
            builder = builder.add_host(host.clone());
        }
        for &ports in &self.publish {
            builder = builder.publish(ports);
        }
        for &port in &self.host_port {
            builder = builder.host_port(port);
        }
        for host in &self.ssh {
            builder = builder.ssh(host.clone());
        }
        builder
    }
}
