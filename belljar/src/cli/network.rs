//! The flags and commands that concern the network.

use anyhow::Result;
use belljar::egress::{AddHost, audit};
use belljar::policy::{Document, Rule};
use belljar::{Builder, Finished, Name};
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
    /// Give a name this address. It still has to be allowed
    #[arg(long, value_name = "NAME:IP")]
    add_host: Vec<AddHost>,
}

impl Flags {
    /// Adds the flags that are policy.
    pub fn write(&self, document: &mut Document) -> Result<()> {
        self.allow
            .iter()
            .cloned()
            .for_each(|rule| document.allow(rule));
        document
            .network
            .deny
            .extend(self.deny.iter().cloned().map(Into::into));
        Ok(())
    }

    /// Applies the flags that are not.
    pub fn apply(&self, builder: Builder) -> Result<Builder> {
        Ok(self
            .add_host
            .iter()
            .cloned()
            .fold(builder, Builder::add_host))
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// Show what a sandbox connected to, and what it was refused
    Audit { name: Name },
}

impl Command {
    pub async fn run(self) -> Result<u8> {
        let Self::Audit { name } = self;
        for record in audit::read(&sandboxes::open(&name)?.audit_log())? {
            output::line(serde_json::to_string(&record?)?)?;
        }
        Ok(0)
    }
}

/// The network's part of the summary at exit.
pub fn report(_finished: &Finished) -> Result<()> {
    Ok(())
}
