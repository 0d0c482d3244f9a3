//! Why a tool cannot be added to a guest.

use std::path::PathBuf;

use super::used::Obstacle;
use crate::{Details, Diagnostic, printable};

/// Why a tool cannot be added to a guest.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's message is its description")]
pub enum Error {
    #[error("there is no tool `{}`", printable(name))]
    Unknown {
        name: String,
        near: Vec<String>,
        known: Vec<String>,
    },
    #[error("{}:{line}: {}", printable(file), printable(message))]
    Syntax {
        file: PathBuf,
        line: usize,
        message: String,
    },
    #[error("the tool {name} is not usable: {}", printable(problem))]
    Invalid { name: String, problem: String },
    #[error(
        "`{}` is not a version of {name}, such as 1.2 or >=1.2",
        printable(version)
    )]
    InvalidVersion { name: String, version: String },
    #[error("{wanted} is not available. {}", describe(obstacle.as_ref(), available))]
    Unavailable {
        name: String,
        /// The tool, with the version and the file that asks for it.
        wanted: String,
        /// Why the host's own cannot be used, if it has the version.
        obstacle: Option<Obstacle>,
        /// Each version that can be had, with its source. The text is escaped.
        available: Vec<String>,
    },
}

impl Diagnostic for Error {
    fn code(&self) -> &str {
        match self {
            Self::Unknown { .. } => "tool_not_found",
            Self::Syntax { .. } => "tool_syntax",
            Self::Invalid { .. } => "tool_invalid",
            Self::InvalidVersion { .. } => "tool_version_invalid",
            Self::Unavailable { .. } => "tool_unavailable",
        }
    }

    fn details(&self) -> Details {
        match self {
            Self::Unknown { near, known, .. } => Details::default()
                .with_list("similar", near)
                .with_list("known", known),
            Self::Unavailable {
                name, available, ..
            } => Details::default()
                .with("tool", name)
                .with_list("available", available),
            _ => Details::default(),
        }
    }
}

impl From<Error> for crate::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}

fn describe(obstacle: Option<&Obstacle>, available: &[String]) -> String {
    let cause = obstacle.map(|it| format!("The host's cannot be used, as {it}. "));
    let rest = match available {
        [] => "There is no other version".into(),
        _ => format!("There is {}", available.join(", ")),
    };
    cause.unwrap_or_default() + &rest
}
