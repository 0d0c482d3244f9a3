//! The commands that concern the network.

mod audit;
mod watch;

use anyhow::Result;
use belljar::egress::Publish;
use belljar::policy::Rule;
use belljar::{Dirs, Finished, Name, StoredSandbox, config, printable};
use clap::Subcommand;

use crate::output;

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
    pub async fn run(self, dirs: &Dirs) -> Result<u8> {
        match self {
            Self::Audit(audit) => audit.run(dirs)?,
            Self::Watch(watch) => watch.run(dirs).await?,
            Self::Allow { save, name, host } => allow(dirs, &name, host, save).await?,
            Self::Port { name, ports } => {
                let ports = StoredSandbox::open(dirs, &name)?.publish(ports).await?;
                output::line(format_args!("127.0.0.1:{}", ports.host))?;
            }
        }
        Ok(0)
    }
}

async fn allow(dirs: &Dirs, name: &Name, rule: Rule, save: bool) -> Result<()> {
    let sandbox = StoredSandbox::open(dirs, name)?;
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
        let file = config::save_allow(dirs, workspace.as_ref(), &rule)?;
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
