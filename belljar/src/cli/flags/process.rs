//! The flags that set a command's environment, directory and user.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Result, bail};
use belljar::{config, printable};
use clap::Args;
use tracing::debug;

use crate::command_error::CommandError;

#[derive(Args)]
pub struct ProcessFlags {
    /// Set an environment variable in the guest. Without VALUE, use the host's value
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    env: Vec<OsString>,
    /// Read environment variables from this file
    #[arg(long, value_name = "FILE")]
    pub env_file: Vec<PathBuf>,
    /// The command's working directory in the guest [default: the one that the sandbox was started in]
    #[arg(short, long, value_name = "DIR")]
    pub workdir: Option<PathBuf>,
    /// Run as this user, by name or number [default: the image's user]
    #[arg(short, long, value_name = "USER[:GROUP]")]
    pub user: Option<String>,
}

impl ProcessFlags {
    /// Returns the variables from the env files, followed by those from `-e`.
    ///
    /// A name without a value gets the host's value, and is skipped if the host has none.
    pub fn variables(&self) -> Result<Vec<(OsString, OsString)>> {
        let mut requested: Vec<(OsString, Option<OsString>)> = Vec::new();
        for path in &self.env_file {
            for (name, value) in config::env_file(path)? {
                requested.push((name.into(), value.map(Into::into)));
            }
        }
        for flag in &self.env {
            requested.push(parse_env_flag(flag)?);
        }

        let mut variables = Vec::new();
        for (name, value) in requested {
            match value.or_else(|| std::env::var_os(&name)) {
                Some(value) => variables.push((name, value)),
                // The name is not logged, because it may be a secret that was typed by mistake.
                None => debug!("skipping a variable that is not set on the host"),
            }
        }
        Ok(variables)
    }
}

/// Splits `NAME[=VALUE]`. Fails if the name is empty.
fn parse_env_flag(flag: &OsStr) -> Result<(OsString, Option<OsString>)> {
    let mut parts = flag
        .as_bytes()
        .splitn(2, |byte| *byte == b'=')
        .map(|part| OsStr::from_bytes(part).to_owned());
    let name = parts.next().unwrap_or_default();
    if name.is_empty() {
        let flag = printable(flag);
        let message = format!("`-e {flag}` names no variable. Write -e NAME=VALUE");
        bail!(CommandError::new("env_flag_invalid", message));
    }
    Ok((name, parts.next()))
}
