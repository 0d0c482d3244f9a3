//! Where a rule came from.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::printable::Printable;

/// One of the sources that make up a policy, from the most trusted to the most specific.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Layer {
    /// Built into belljar.
    Default,
    /// The machine's file, a ceiling for all others.
    Machine,
    /// The user's own file.
    User,
    /// The project's `belljar.toml`.
    Project,
    /// A file given with `--policy`.
    File,
    /// The command line, or the library's builder.
    Flags,
}

/// The place where a rule was written.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Origin {
    /// The layer that holds the rule.
    pub layer: Layer,
    /// The file, for a layer that is one.
    pub file: Option<String>,
    /// The line in that file, counted from 1.
    pub line: Option<usize>,
}

impl From<Layer> for Origin {
    fn from(layer: Layer) -> Self {
        Self {
            layer,
            file: None,
            line: None,
        }
    }
}

impl fmt::Display for Layer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Default => "default",
            Self::Machine => "machine",
            Self::User => "user",
            Self::Project => "project",
            Self::File => "--policy",
            Self::Flags => "flags",
        })
    }
}

/// `project: belljar.toml:3`, or the layer alone.
impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.layer)?;
        if let Some(file) = &self.file {
            write!(f, ": {}", Printable(file))?;
        }
        if let Some(line) = self.line {
            write!(f, ":{line}")?;
        }
        Ok(())
    }
}

/// A value, and where it was written.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Sourced<T> {
    /// The value.
    pub value: T,
    /// Where it was written.
    pub origin: Origin,
}
