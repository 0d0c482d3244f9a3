//! The flags and commands that concern policy files.

use std::path::PathBuf;

use anyhow::Result;
use belljar::policy::Document;
use clap::{Args, Subcommand};

#[derive(Args)]
#[group(id = "layers")]
pub struct Flags {
    /// Add the rules in this file
    #[arg(long = "policy", value_name = "FILE", id = "policy")]
    pub files: Vec<PathBuf>,
}

impl Flags {
    /// Adds the flags that are policy.
    pub fn write(&self, _document: &mut Document) -> Result<()> {
        Ok(())
    }
}

#[derive(Subcommand)]
pub enum Command {}

impl Command {
    pub async fn run(self) -> Result<u8> {
        match self {}
    }
}
