//! The flags and commands that concern the network.

mod audit;
mod watch;

use anyhow::Result;
use belljar::egress::{AddHost, Publish, SshHost};
use belljar::policy::{Document, HostPattern, Mode, Rule, SecretFlag};
use belljar::{Builder, Dirs, Finished, Name, config, printable};
use clap::{Args, Subcommand};

use crate::{output, sandboxes};

#[derive(Args)]
#[group(id = "network")]
pub struct Flags {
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

impl Flags {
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
    pub fn apply(&self, builder: Builder) -> Result<Builder> {
        let builder = self
            .add_host
            .iter()
            .cloned()
            .fold(builder, Builder::add_host);
        let builder = self.publish.iter().copied().fold(builder, Builder::publish);
        let builder = self
            .host_port
            .iter()
            .copied()
            .fold(builder, Builder::host_port);
        Ok(self.ssh.iter().cloned().fold(builder, Builder::ssh))
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// Show what a sandbox connected to, and what it was refused
    Audit(audit::Audit),
    /// Follow the connections of running sandboxes, and answer for those in `ask` mode
    Watch(watch::Watch),
    /// Allow a host in a running sandbox
    Allow {
        /// Also allow it in later sandboxes in the same directory
        #[arg(long)]
        save: bool,
        name: Name,
        /// a.com, a.com:5432 or *.a.com
        host: Rule,
    },
    /// Publish a port of a running sandbox on the host's loopback, and print its address
    Port {
        name: Name,
        /// A host port of 0 is any that is free
        #[arg(value_name = "[HOST_PORT:]GUEST_PORT")]
        ports: Publish,
    },
}

impl Command {
    pub async fn run(self) -> Result<u8> {
        match self {
            Self::Audit(audit) => audit.run()?,
            Self::Watch(watch) => watch.run().await?,
            Self::Allow { save, name, host } => allow(&name, host, save).await?,
            Self::Port { name, ports } => {
                let ports = sandboxes::open(&name)?.publish(ports).await?;
                output::line(format_args!("127.0.0.1:{}", ports.host))?;
            }
        }
        Ok(0)
    }
}

async fn allow(name: &Name, rule: Rule, save: bool) -> Result<()> {
    let sandbox = sandboxes::open(name)?;
    match sandbox.allow(rule.clone()).await {
        Ok(()) => output::say(&format!("{name} may now reach {rule}")),
        Err(belljar::Error::NotRunning(_)) if save => {}
        Err(belljar::Error::NotRunning(_)) => {
            anyhow::bail!(
                "{name} is not running. To allow {rule} in later sandboxes in its directory, add --save"
            )
        }
        Err(error) => return Err(error.into()),
    }
    if save {
        let workspace = sandbox.summary()?.workspace;
        let file = config::save_allow(&Dirs::from_env()?, workspace.as_ref(), &rule)?;
        output::say(&format!(
            "later sandboxes in {} may reach {rule}; it is saved in {}",
            printable(workspace),
            printable(file)
        ));
    }
    Ok(())
}

/// The network's part of the summary at exit.
pub fn report(Finished { name, egress, .. }: &Finished) -> Result<()> {
    for leak in &egress.leaks {
        output::say(leak);
    }
    if egress.refused > 0 || !egress.leaks.is_empty() {
        let (refused, leaks) = (egress.refused, egress.leaks.len());
        output::say(&format!(
            "network: {refused} refused, {leaks} leaked. For details: belljar audit {name}"
        ));
    }
    if egress.unruled > 0 {
        output::say(&format!(
            "for a policy that allows what no rule did: belljar policy suggest {name}"
        ));
    }
    Ok(())
}
