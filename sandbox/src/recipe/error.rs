//! Why a recipe, which says how to install and start a coding agent, cannot be used.

use std::path::PathBuf;

use crate::{Details, Diagnostic, printable};

/// Why a recipe cannot be loaded or started.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's message is its description")]
pub enum Error {
    #[error("there is no recipe `{}`", printable(name))]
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
    #[error("the recipe {name} is not usable: {}", printable(problem))]
    Invalid { name: String, problem: String },
    #[error("this host has no key or login for {name}. {advice}")]
    NoLogin { name: String, advice: String },
    #[error("the login in {} expired {ago} ago. {advice}", printable(file))]
    Expired {
        file: PathBuf,
        ago: String,
        advice: String,
    },
    #[error("cannot fetch {package}: {reason}")]
    Fetch { package: String, reason: String },
}

impl Diagnostic for Error {
    fn code(&self) -> &str {
        match self {
            Self::Unknown { .. } => "recipe_not_found",
            Self::Syntax { .. } => "recipe_syntax",
            Self::Invalid { .. } => "recipe_invalid",
            Self::NoLogin { .. } => "no_login",
            Self::Expired { .. } => "login_expired",
            Self::Fetch { .. } => "agent_fetch_failed",
        }
    }

    fn details(&self) -> Details {
        match self {
            Self::Unknown { near, known, .. } => Details::default()
                .with_list("similar", near)
                .with_list("known", known),
            _ => Details::default(),
        }
    }
}

impl From<Error> for crate::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}
