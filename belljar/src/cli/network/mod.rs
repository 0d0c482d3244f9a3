//! The commands for a sandbox's network: `audit`, `watch`, `allow` and `port`.

mod audit;
mod remove;
mod watch;

use anyhow::Result;
use belljar::egress::Publish;
use belljar::egress::audit::Alarms;
use belljar::policy::Rule;
use belljar::{Dirs, Name, StoredSandbox, config, printable};
use clap::Subcommand;

use crate::output;

#[derive(Subcommand)]
pub enum Command {
    /// Show a sandbox's allowed and denied connections
    Audit(audit::Audit),
    /// Follow the connections of running sandboxes, and approve or deny those waiting in `ask` mode
    Watch(watch::Watch),
    /// Allow a host in a running sandbox, or take that back
    #[command(allow_missing_positional = true)]
    Allow {
        /// Also allow it in later sandboxes in the same directory
        #[arg(long)]
        save: bool,
        /// Also send the host the real value of this key of a masked file, in place of its placeholder
        #[arg(long, value_name = "KEY", conflicts_with = "save")]
        secret: Vec<String>,
        /// Remove the rule from the sandbox, and from those saved for its directory. Without NAME, from those saved for this directory
        #[arg(long, conflicts_with_all = ["save", "secret"])]
        remove: bool,
        /// The sandbox's name
        #[arg(required_unless_present = "remove")]
        name: Option<Name>,
        /// The host to allow: a.com, a.com:5432 or *.a.com
        host: Rule,
    },
    /// Publish a port of a running sandbox on the host's localhost, and print its address
    Port {
        /// The sandbox's name
        name: Name,
        /// The ports to connect. A HOST_PORT of 0 picks a free port
        #[arg(value_name = "[HOST_PORT:]GUEST_PORT")]
        ports: Publish,
    },
}

impl Command {
    /// Runs the subcommand, and returns the exit code 0.
    pub async fn run(self, dirs: &Dirs) -> Result<u8> {
        match self {
            Self::Audit(audit) => audit.run(dirs)?,
            Self::Watch(watch) => watch.run(dirs).await?,
            Self::Allow {
                save,
                secret,
                remove,
                name,
                host,
            } => match &name {
                Some(name) if !secret.is_empty() => bind(dirs, name, &host, &secret).await?,
                Some(name) if !remove => allow(dirs, name, host, save).await?,
                _ => remove::run(dirs, name.as_ref(), &host).await?,
            },
            Self::Port { name, ports } => {
                let ports = StoredSandbox::open(dirs, &name)?.publish(ports).await?;
                output::line(format_args!("127.0.0.1:{}", ports.host))?;
            }
        }
        Ok(0)
    }
}

/// Allows `rule` in the running sandbox. With `save`, also stores the rule for later sandboxes in
/// the same workspace, which works even if this sandbox has ended.
async fn allow(dirs: &Dirs, name: &Name, rule: Rule, save: bool) -> Result<()> {
    let sandbox = StoredSandbox::open(dirs, name)?;
    match sandbox.allow(rule.clone()).await {
        Ok(()) => output::message(&format!("{name} may now reach {rule}")),
        Err(belljar::Error::NotRunning(_)) if save => {}
        Err(belljar::Error::NotRunning(_)) => {
            anyhow::bail!(
                "{name} is not running. To allow {rule} in later sandboxes in its directory, \
                 add --save"
            )
        }
        Err(error) => return Err(error.into()),
    }
    if save {
        let workspace = sandbox.summary()?.workspace;
        let file = config::save_allow(dirs, workspace.as_ref(), &rule)?;
        output::message(&format!(
            "later sandboxes in {} may reach {rule}; it is saved in {}",
            printable(workspace),
            printable(file)
        ));
    }
    Ok(())
}

/// Binds `keys` of the running sandbox's masked files to the host of `rule`.
async fn bind(dirs: &Dirs, name: &Name, rule: &Rule, keys: &[String]) -> Result<()> {
    let sandbox = StoredSandbox::open(dirs, name)?;
    let host = &rule.host;
    for key in keys {
        match sandbox.bind_masked(key, host.clone()).await {
            Err(belljar::Error::NotRunning(_)) => {
                anyhow::bail!(
                    "{name} is not running. Start the next sandbox with --secret KEY@{host}"
                )
            }
            other => other?,
        }
        output::message(&format!("{name} may now use {key} on {host}"));
    }
    Ok(())
}

/// Prints the network part of the summary at the end of a run: each leak of a fake credential, the
/// count of refusals, and how to generate missing rules. Prints nothing if there were none.
///
/// The proxy can recognise only its own fake credentials, so the summary never says that nothing
/// leaked.
pub fn print_summary(name: &Name, egress: &Alarms) {
    for leak in &egress.leaks {
        output::message(leak);
    }
    if egress.refused > 0 || !egress.leaks.is_empty() {
        let refused = egress.refused;
        let leaks = match egress.leaks.len() {
            0 => String::new(),
            1 => ", 1 fake credential seen leaving".into(),
            count => format!(", {count} fake credentials seen leaving"),
        };
        output::message(&format!(
            "network: {refused} refused{leaks}. For details: belljar audit {name}"
        ));
    }
    if egress.unruled > 0 {
        output::message(&format!(
            "to generate rules for the hosts that no rule matched: belljar policy suggest {name}"
        ));
    }
}
