//! What a guest got of each tool. The image keeps this in a label, so that every start can say it.

use std::fmt;
use std::path::PathBuf;

use belljar_images::Image;
use serde::{Deserialize, Serialize};
use tracing::debug;

use crate::printable;

/// The image's label that lists its tools, as JSON.
pub(crate) const LABEL: &str = "belljar.tools";

/// A tool in a guest's image. Its text is not escaped.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Used {
    /// The tool's name.
    pub tool: String,
    /// The version, if it is known.
    pub version: Option<String>,
    /// Where it came from.
    pub source: Source,
    /// Why the host's own could not be used, if the host has one.
    pub obstacle: Option<Obstacle>,
}

/// Where a tool came from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Source {
    /// It is a copy of the host's, from this directory.
    Host(PathBuf),
    /// The image had it already.
    Image,
    /// The image's package manager installed it.
    Distribution,
    /// The script in the tool's file installed it.
    Script,
}

/// Why the host's installation cannot run in an image.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Obstacle {
    /// The image has another program at this path.
    Occupied(PathBuf),
    /// The image has another C library, such as musl.
    OtherLibc,
    /// The image's copy of a library lacks a symbol version.
    OlderLibrary {
        /// The library's name, such as `libc.so.6`.
        library: String,
        /// The version, such as `GLIBC_2.38`.
        version: String,
    },
}

impl fmt::Display for Obstacle {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Occupied(path) => write!(formatter, "the image has its own {}", printable(path)),
            Self::OtherLibc => write!(formatter, "the image has another C library"),
            Self::OlderLibrary { library, version } => write!(
                formatter,
                "the image's {} lacks {}",
                printable(library),
                printable(version)
            ),
        }
    }
}

/// Returns the tools that were added to `image`.
pub(crate) fn in_image(image: &Image) -> crate::Result<Vec<Used>> {
    let label = image.label(LABEL)?.unwrap_or_default();
    Ok(serde_json::from_str(&label).unwrap_or_else(|error| {
        debug!(%error, "cannot tell which tools the image has");
        Vec::new()
    }))
}
