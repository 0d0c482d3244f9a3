//! Why a recipe cannot be used.

use std::path::PathBuf;

use crate::printable;

/// Why a recipe cannot be loaded or started.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's message is its description")]
pub enum Error {
    #[error("there is no recipe `{}`. {}", printable(name), suggest(near, known))]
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

fn suggest(near: &[String], known: &[String]) -> String {
    match near {
        [] => format!(
            "Choose one of {}, or put a command after `--`",
            known.join(", ")
        ),
        near => format!("Did you mean {}?", near.join(" or ")),
    }
}
