//! Tools, such as Node.js or Rust, that are added to a guest's image.
//!
//! A tool is a data file: built in, from `belljar/tools/`, or the user's own. Each start reads the
//! project's version files (`project`), finds the host's installations (`installations`) and
//! chooses among them (`selection`). That takes a few small reads, and gives a cache key.
//!
//! Only on a cache miss does `build` list an installation's files (`contents`) and libraries
//! (`libraries`), or install the tool in a guest (`scripts`).

mod catalog;
pub(crate) mod contents;
mod definition;
mod error;
mod installations;
pub(crate) mod libraries;
mod linkage;
mod paths;
mod project;
pub(crate) mod scripts;
mod selection;
mod setting;
#[cfg(test)]
mod tools_test;
pub(crate) mod used;
mod version;

pub use self::catalog::{KnownCommand, commands};
pub use self::error::Error;
pub(crate) use self::project::Project;
pub use self::project::{ProjectTools, Unreadable, Wanted, wanted};
pub(crate) use self::selection::{Choice, HostCopy, Toolset};
pub(crate) use self::setting::parse as parse_document;
pub use self::used::{Obstacle, Source, Used};
