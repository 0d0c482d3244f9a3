//! Records the layer, file and line that a rule came from. A layer is one source of a policy, such
//! as the user's file or the flags.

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
    /// The system policy, `/etc/belljar/policy.toml`, which limits all other layers.
    Machine,
    /// The user's own policy file.
    User,
    /// The project's `belljar.toml`.
    Project,
    /// A file given with `--policy`.
    File,
    /// The command line, or the library's builder.
    Flags,
}

/// The layer, file and line where a rule was written.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Origin {
    /// The layer that contains the rule.
    pub layer: Layer,
    /// The file name, if the layer is a file.
    pub file: Option<String>,
    /// The line in that file, counted from 1.
    pub line: Option<usize>,
}

/// What stands in place of a file's name in the origin of a recipe's rules.
const RECIPE_PREFIX: &str = "recipe ";

impl Origin {
    /// Returns the origin of the rules that the recipe `name` adds.
    pub fn recipe(name: &str) -> Self {
        Self {
            file: Some(format!("{RECIPE_PREFIX}{name}")),
            ..Layer::Flags.into()
        }
    }

    /// Returns whether a recipe added the rule.
    pub fn is_recipe(&self) -> bool {
        let file = self.file.as_deref().unwrap_or_default();
        self.layer == Layer::Flags && file.starts_with(RECIPE_PREFIX)
    }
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

/// Displays as `project: belljar.toml:3`, or as the layer's name if there is no file.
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

/// A value with its origin.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Sourced<T> {
    /// The value.
    pub value: T,
    /// Where the value was written.
    pub origin: Origin,
}
