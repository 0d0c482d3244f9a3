//! The flags that concern shared files.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, bail};
use belljar::policy::Document;
use belljar::policy::paths::{Disposition, check_pattern};
use belljar::workspace::Volume;
use belljar::{Builder, printable};
use clap::Args;

#[derive(Args)]
#[group(id = "files")]
pub struct FileFlags {
    /// Hide the paths that match this gitignore pattern
    #[arg(long, value_name = "GLOB")]
    hide: Vec<String>,
    /// Refuse writes to the paths that match
    #[arg(long, value_name = "GLOB")]
    readonly: Vec<String>,
    /// Hold writes to the paths that match, until `belljar apply`
    #[arg(long, value_name = "GLOB")]
    hold: Vec<String>,
    /// Keep writes to the paths that match for the next run, and never give them to the host
    #[arg(long, value_name = "GLOB")]
    local: Vec<String>,
    /// Share the paths that match, although belljar would hold them or keep them local
    #[arg(long, value_name = "GLOB")]
    share: Vec<String>,
    /// Hold every write, until `belljar apply`
    #[arg(long)]
    review: bool,
    /// Share a further directory or file
    #[arg(short, long, value_name = "SRC:DST[:ro]")]
    volume: Vec<OsString>,
}

impl FileFlags {
    /// Adds the flags that are policy.
    pub fn write(&self, document: &mut Document) -> Result<()> {
        for (disposition, patterns) in [
            (Disposition::Hide, &self.hide),
            (Disposition::Readonly, &self.readonly),
            (Disposition::Hold, &self.hold),
            (Disposition::Local, &self.local),
            (Disposition::Share, &self.share),
        ] {
            for pattern in patterns {
                check_pattern(pattern).with_context(|| format!("--{disposition}"))?;
                document.files.add(disposition, pattern.clone());
            }
        }
        Ok(())
    }

    /// Applies the flags that are not.
    pub fn apply(&self, builder: Builder) -> Result<Builder> {
        let builder = builder.review(self.review);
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
