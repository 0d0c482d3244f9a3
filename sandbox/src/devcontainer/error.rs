//! Why a `devcontainer.json` cannot be used.

use std::path::PathBuf;

use crate::{Details, Diagnostic, printable};

/// Why a `devcontainer.json` cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's message is its description")]
pub enum Error {
    #[error("there is no devcontainer.json in {} or in its .devcontainer", printable(.0))]
    NotFound(PathBuf),
    #[error("there are several dev containers: {}", list(.0))]
    Ambiguous(Vec<PathBuf>),
    #[error("{}:{line}: {}", printable(path), printable(reason))]
    Invalid {
        path: PathBuf,
        line: usize,
        reason: String,
    },
    #[error("{} leads out of the project", printable(.0))]
    LeadsOut(PathBuf),
    #[error("{} builds its image from files outside the project, and is not trusted", printable(.0))]
    BuildNeedsTrust(PathBuf),
    #[error("the dev container needs {}, which the policy hides or masks", printable(.0))]
    FileHidden(PathBuf),
}

impl Diagnostic for Error {
    fn code(&self) -> &str {
        match self {
            Self::NotFound(_) => "devcontainer_not_found",
            Self::Ambiguous(_) => "devcontainer_ambiguous",
            Self::Invalid { .. } => "devcontainer_invalid",
            Self::LeadsOut(_) => "devcontainer_leads_out",
            Self::BuildNeedsTrust(_) => "devcontainer_needs_trust",
            Self::FileHidden(_) => "devcontainer_file_hidden",
        }
    }

    fn details(&self) -> Details {
        match self {
            Self::BuildNeedsTrust(path) => Details::default().with("path", printable(path)),
            _ => Details::default(),
        }
    }
}

impl From<Error> for crate::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}

fn list(paths: &[PathBuf]) -> String {
    Vec::from_iter(paths.iter().map(printable)).join(", ")
}
