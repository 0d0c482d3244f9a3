//! `belljar cp`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use belljar::{Dirs, Name, StoredSandbox};
use clap::Args;

#[derive(Args)]
pub struct Cp {
    /// A path on the host, or NAME:PATH in a sandbox
    source: PathBuf,
    /// The other of the two. A directory gets the copy inside it
    target: PathBuf,
}

impl Cp {
    pub async fn run(self, dirs: &Dirs) -> Result<u8> {
        let open = |name: &Name| StoredSandbox::open(dirs, name);
        match (in_sandbox(&self.source), in_sandbox(&self.target)) {
            (Some((name, source)), None) => open(&name)?.copy_out(source, &self.target).await?,
            (None, Some((name, target))) => open(&name)?.copy_in(&self.source, target).await?,
            _ => bail!(
                "exactly one of the paths must be NAME:PATH. Begin a host path that has a colon with ./"
            ),
        }
        Ok(0)
    }
}

fn in_sandbox(argument: &Path) -> Option<(Name, &Path)> {
    let mut parts = argument
        .as_os_str()
        .as_bytes()
        .splitn(2, |byte| *byte == b':')
        .map(OsStr::from_bytes);
    Some((
        parts.next()?.to_str()?.parse().ok()?,
        Path::new(parts.next()?),
    ))
}
