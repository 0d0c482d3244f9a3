//! Images made of steps that run in a guest: layers on top of a sandbox's image, and Dockerfiles.

mod boot;
mod cache_key;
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

pub(crate) use self::boot::{fetch_kernel, probe_backend};
pub use self::dockerfile::Mistake;
#[cfg(feature = "fuzz")]
pub(crate) use self::dockerfile::fuzz;
pub use self::image::ImageBuild;
pub(crate) use self::image::build_image;
pub(crate) use self::layer::{Layer, with_layers};
pub(crate) use self::stage::blocking;
pub(crate) use self::step::StepRunner;
use crate::{Details, Diagnostic, Name, Outcome};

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
    #[error("{what} {}{output}", describe(*outcome))]
    Step {
        what: String,
        outcome: Outcome,
        sandbox: Name,
        /// Its last lines, each after a line break.
        output: String,
    },
}

impl Diagnostic for Error {
    fn code(&self) -> &str {
        match self {
            Self::Dockerfile { .. } => "invalid_dockerfile",
            Self::Instruction { source, .. } | Self::Layer { source, .. } => source.code(),
            Self::Step { .. } => "build_step_failed",
        }
    }

    fn details(&self) -> Details {
        match self {
            Self::Instruction { source, .. } | Self::Layer { source, .. } => source.details(),
            Self::Step { sandbox, .. } => Details::default().with("sandbox", sandbox),
            Self::Dockerfile { .. } => Details::default(),
        }
    }
}

impl From<Error> for crate::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}

/// Returns the end of the sentence that says how a step's command failed.
fn describe(outcome: Outcome) -> String {
    match outcome {
        Outcome::TimedOut => "ran past the time limit".into(),
        Outcome::Signalled(signal) => format!("was ended by signal {signal}"),
        Outcome::OutOfMemory => "ran out of memory".into(),
        other => format!("exited with {}", other.exit_code()),
    }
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
