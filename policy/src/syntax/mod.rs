//! Parses TOML and JSON into typed values. Each value keeps its position, so that an error can
//! point at it.

mod de;
mod source;
mod text;
mod tree;

pub use de::At;
pub use source::MAX_FILE_BYTES;
pub(crate) use source::Source;
pub(crate) use text::{impl_keyword_enum, impl_string_serde, spelling_hint};
pub(crate) use tree::{Node, Value};
