//! The flags that set a command's environment, directory and user.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use belljar::{config, printable};
use clap::Args;

#[derive(Args)]
pub struct ProcessFlags {
    /// Set a variable in the guest. Without a value, pass the host's
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    env: Vec<OsString>,
    /// Set the variables in this file
    #[arg(long, value_name = "FILE")]
    pub env_file: Vec<PathBuf>,
    /// Start in this directory of the guest [default: the workspace]
    #[arg(short, long, value_name = "DIR")]
    pub workdir: Option<PathBuf>,
    /// Run as this user, by name or number [default: the image's]
    #[arg(short, long, value_name = "USER[:GROUP]")]
    pub user: Option<String>,
}

impl ProcessFlags {
    /// The variables of the files, then those of `-e`. One that the host lacks is left out.
    pub fn variables(&self) -> Result<Vec<(OsString, OsString)>> {
        let mut named: Vec<(OsString, Option<OsString>)> = Vec::new();
        for path in &self.env_file {
            named.extend(
                config::env_file(path)?
                    .into_iter()
                    .map(|(name, value)| (name.into(), value.map(Into::into))),
            );
        }
        for flag in &self.env {
            let mut parts = flag
                .as_bytes()
                .splitn(2, |byte| *byte == b'=')
                .map(|part| OsStr::from_bytes(part).to_owned());
            let name = parts.next().unwrap_or_default();
            ensure!(
                !name.is_empty(),
                "`-e {}` names no variable. Write -e NAME=VALUE",
                printable(flag)
            );
            named.push((name, parts.next()));
        }
        let with_value = |(name, value): (OsString, Option<OsString>)| {
            let value = value.or_else(|| std::env::var_os(&name))?;
            Some((name, value))
        };
        Ok(named.into_iter().filter_map(with_value).collect())
    }
}
