//! Images made of steps that run in a guest: layers on top of a sandbox's image, and Dockerfiles.

mod context;
mod copy;
mod dockerfile;
mod ignore;
mod image;
mod instructions;
mod layer;
mod output;
mod overlay;
mod stage;
mod step;

use std::path::PathBuf;

pub use self::dockerfile::Mistake;
#[cfg(feature = "fuzz")]
pub(crate) use self::dockerfile::fuzz;
pub use self::image::ImageBuild;
pub(crate) use self::layer::with_layers;
pub(crate) use self::layer::{Archive, Layer};
use crate::Name;

/// Why an image or a layer could not be built. Text from a guest is already escaped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's message is its description")]
pub enum Error {
    #[error("{}:{}: {}", crate::printable(path), mistake.line, mistake.reason)]
    Dockerfile { path: PathBuf, mistake: Mistake },
    #[error("{}:{line}: {instruction}", crate::printable(path))]
    Instruction {
        path: PathBuf,
        line: usize,
        instruction: String,
        source: Box<crate::Error>,
    },
    #[error("cannot install {name}")]
    Layer {
        name: String,
        source: Box<crate::Error>,
    },
    #[error("{what} {ending}. To see what it connected to: belljar audit {sandbox}{output}")]
    Step {
        what: String,
        ending: String,
        sandbox: Name,
        /// Its last lines, each after a line break.
        output: String,
    },
}

/// The start of a command, on one line, for messages.
fn abridged(text: &str) -> String {
    const MOST_CHARS: usize = 100;
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    match words.char_indices().nth(MOST_CHARS) {
        Some((end, _)) => crate::printable(&words[..end]) + "…",
        None => crate::printable(words),
    }
}
