//! Tools, such as Node.js or Rust, that are added to a guest's image.
//!
//! A tool is a data file: built in, from `belljar/tools/`, or the user's own.

#![expect(dead_code, reason = "the layers that use the rest come next")]

mod catalog;
mod definition;
mod error;
mod paths;
mod project;
mod setting;

mod version;

pub use self::catalog::providing;
pub use self::error::Error;
pub use self::project::{ProjectTools, Unreadable, Wanted, wanted};
pub(crate) use self::setting::parse as parse_document;
