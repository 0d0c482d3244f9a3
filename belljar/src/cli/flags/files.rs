//! The flags for the files that the guest sees.
//!
//! Most give matching paths in the workspace a *disposition*, which says whether the guest sees a
//! path and where its writes go. A *volume* is a host directory or file that is shared in addition.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, bail};
use belljar::policy::Document;
use belljar::policy::paths::{Disposition, check_pattern, split_list};
use belljar::workspace::Volume;
use belljar::{Builder, printable};
use clap::Args;

use crate::command_error::CommandError;

#[derive(Args)]
#[group(id = "files")]
pub struct FileFlags {
    /// Hide the paths that match this gitignore pattern, or any of a comma-separated list, from the guest
    #[arg(long, value_name = "GLOB")]
    hide: Vec<String>,
    /// Show the guest the matching files with placeholders for their secret values, like .env
    #[arg(long, value_name = "GLOB")]
    mask: Vec<String>,
    /// Show the guest the real values in the matching files, which would be masked
    #[arg(long, value_name = "GLOB")]
    unmask: Vec<String>,
    /// Make the matching paths read-only
    #[arg(long, value_name = "GLOB")]
    readonly: Vec<String>,
    /// Hold writes to the matching paths until you run `belljar apply`
    #[arg(long, value_name = "GLOB")]
    hold: Vec<String>,
    /// Keep writes to the matching paths for later runs, but never write them to the workspace
    #[arg(long, value_name = "GLOB")]
    local: Vec<String>,
    /// Write the matching paths straight to the workspace, even if they would be held or local by default
    #[arg(long, value_name = "GLOB")]
    share: Vec<String>,
    /// Hold every write until you run `belljar apply`
    #[arg(long)]
    review: bool,
    /// Keep no journal. The run cannot be undone, and its summary lists only held changes
    #[arg(long)]
    no_undo: bool,
    /// Share another host directory or file (SRC) at the guest path DST. Add :ro for read-only
    #[arg(short, long, value_name = "SRC:DST[:ro]")]
    volume: Vec<OsString>,
}

impl FileFlags {
    /// Adds the flags that correspond to policy keys to `document`. Fails if a pattern is invalid.
    pub fn add_to_policy(&self, document: &mut Document) -> Result<()> {
        for (disposition, patterns) in [
            (Disposition::Hide, &self.hide),
            (Disposition::Mask, &self.mask),
            (Disposition::Unmask, &self.unmask),
            (Disposition::Readonly, &self.readonly),
            (Disposition::Hold, &self.hold),
            (Disposition::Local, &self.local),
            (Disposition::Share, &self.share),
        ] {
            for pattern in patterns {
                // A name may have a comma, so a list also counts as one pattern.
                let mut parts = split_list(pattern);
                if parts != [pattern] && (parts.is_empty() || check_pattern(pattern).is_ok()) {
                    parts.insert(0, pattern);
                }
                for part in parts {
                    check_pattern(part).with_context(|| format!("--{disposition}"))?;
                    document.files.add(disposition, part.to_owned());
                }
            }
        }
        Ok(())
    }

    /// Applies the flags that have no policy key to `builder`.
    pub fn apply(&self, builder: Builder) -> Result<Builder> {
        let mut builder = builder.review(self.review).undo(!self.no_undo);
        for flag in &self.volume {
            builder = builder.volume(parse_volume(flag)?);
        }
        Ok(builder)
    }
}

/// Parses `SRC:DST[:ro]`. The target starts after the last `:` that a `/` follows, so the source
/// may contain colons.
fn parse_volume(flag: &OsStr) -> Result<Volume> {
    let text = flag.as_bytes();
    let readonly = text.ends_with(b":ro");
    let suffix = if readonly { b":ro" } else { b":rw" };
    let paths = text.strip_suffix(suffix).unwrap_or(text);

    let Some(colon @ 1..) = paths.windows(2).rposition(|pair| pair == b":/") else {
        let flag = printable(flag);
        let message = format!("`-v {flag}` is not SRC:DST[:ro] with an absolute DST");
        bail!(CommandError::new("volume_flag_invalid", message));
    };
    let path = |bytes| Path::new(OsStr::from_bytes(bytes)).to_owned();
    Ok(Volume {
        source: path(&paths[..colon]),
        target: path(&paths[colon + 1..]),
        readonly,
    })
}
