//! `belljar cp`: copies files between the host and a running sandbox.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use belljar::{Dirs, Name, StoredSandbox};
use clap::Args;

#[derive(Args)]
pub struct Cp {
    /// What to copy: a path on the host, or NAME:PATH in a sandbox
    source: PathBuf,
    /// Where to copy it: a path on the host, or NAME:PATH. If this is a directory, the copy goes inside it
    target: PathBuf,
}

impl Cp {
    /// Copies into or out of the sandbox, and returns the exit code 0. Fails unless exactly one of
    /// the two paths is `NAME:PATH`.
    pub async fn run(self, dirs: &Dirs) -> Result<u8> {
        let open = |name: &Name| StoredSandbox::open(dirs, name);
        match (
            parse_sandbox_path(&self.source),
            parse_sandbox_path(&self.target),
        ) {
            (Some((name, source)), None) => open(&name)?.copy_out(source, &self.target).await?,
            (None, Some((name, target))) => open(&name)?.copy_in(&self.source, target).await?,
            _ => bail!(
                "exactly one of the paths must be NAME:PATH. If a host path has a colon, \
                 start it with ./"
            ),
        }
        Ok(0)
    }
}

/// Splits `NAME:PATH`. Returns `None` for any other argument, which is a path on the host.
fn parse_sandbox_path(argument: &Path) -> Option<(Name, &Path)> {
    let bytes = argument.as_os_str().as_bytes();
    let colon = bytes.iter().position(|byte| *byte == b':')?;
    let name = str::from_utf8(&bytes[..colon]).ok()?.parse().ok()?;
    let path = Path::new(OsStr::from_bytes(&bytes[colon + 1..]));
    Some((name, path))
}
