//! The flags that concern the network.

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
    /// Refuse a host, whatever allows it
    #[arg(long, value_name = "HOST")]
    deny: Vec<Rule>,
    /// Leave an allowed host's TLS uninspected, for a client that pins certificates
    #[arg(long, value_name = "HOST")]
    tunnel: Vec<HostPattern>,
    /// What to do where no rule speaks: enforce, learn, permissive or ask [default: enforce]
    #[arg(long)]
    mode: Option<Mode>,
    /// Give a name this address. It still has to be allowed
    #[arg(long, value_name = "NAME:IP")]
    add_host: Vec<AddHost>,
    /// Let the guest use the host's variable NAME on these hosts, and see only a placeholder
    // Parsed later, because clap would repeat a value that was typed here by mistake.
    #[arg(long, value_name = "NAME@HOST[,HOST]")]
    secret: Vec<String>,
    /// Publish a port of the guest on the host's loopback
    #[arg(short, long, value_name = "[HOST_PORT:]GUEST_PORT")]
    publish: Vec<Publish>,
    /// Open a port of the host's loopback to the guest, as the same port on its own
    #[arg(long, value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    host_port: Vec<u16>,
    /// Allow SSH to a host, with keys that stay in the host's agent and sign for it alone
    #[arg(long, value_name = "HOST[:PORT]")]
    ssh: Vec<SshHost>,
}

impl NetworkFlags {
    /// Adds the flags that are policy.
    pub fn write(&self, document: &mut Document) -> Result<()> {
        for rule in &self.allow {
            document.allow(rule.clone());
        }
        for secret in &self.secret {
            document.bind_secret(secret.parse::<SecretFlag>()?);
        }
        let network = &mut document.network;
        network
            .deny
            .extend(self.deny.iter().cloned().map(Into::into));
        network
            .tunnel
            .extend(self.tunnel.iter().cloned().map(Into::into));
        network.mode = self.mode.map(Into::into);
        Ok(())
    }

    /// Applies the flags that are not.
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
