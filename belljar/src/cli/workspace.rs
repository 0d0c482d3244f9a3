//! The flags and commands that concern shared files.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Result, bail};
use belljar::policy::Document;
use belljar::policy::paths::Disposition;
use belljar::workspace::Volume;
use belljar::{Builder, Finished, printable};
use clap::{Args, Subcommand};

#[derive(Args)]
#[group(id = "files")]
pub struct Flags {
    /// Refuse writes to the paths that match this gitignore pattern
    #[arg(long, value_name = "GLOB")]
    readonly: Vec<String>,
    /// Share a further directory or file
    #[arg(short, long, value_name = "SRC:DST[:ro]")]
    volume: Vec<OsString>,
}

impl Flags {
    /// Adds the flags that are policy.
    pub fn write(&self, document: &mut Document) -> Result<()> {
        for pattern in &self.readonly {
            document.files.add(Disposition::Readonly, pattern.clone());
        }
        Ok(())
    }

    /// Applies the flags that are not.
    pub fn apply(&self, builder: Builder) -> Result<Builder> {
        self.volume
            .iter()
            .try_fold(builder, |builder, flag| Ok(builder.volume(volume(flag)?)))
    }
}

/// The target begins at the last `:/`, so the source may hold colons.
fn volume(flag: &OsStr) -> Result<Volume> {
    let text = flag.as_bytes();
    let (paths, readonly) = text.strip_suffix(b":ro").map_or(
        (text.strip_suffix(b":rw").unwrap_or(text), false),
        |paths| (paths, true),
    );
    let Some(colon @ 1..) = paths.windows(2).rposition(|pair| pair == b":/") else {
        bail!(
            "`-v {}` is not SRC:DST[:ro] with an absolute DST",
            printable(flag)
        );
    };
    let path = |bytes| Path::new(OsStr::from_bytes(bytes)).to_owned();
    Ok(Volume {
        source: path(&paths[..colon]),
        target: path(&paths[colon + 1..]),
        readonly,
    })
}

#[derive(Subcommand)]
pub enum Command {}

impl Command {
    pub async fn run(self) -> Result<u8> {
        match self {}
    }
}

/// The workspace's part of the summary at exit.
pub async fn report(_finished: &Finished) -> Result<()> {
    Ok(())
}
