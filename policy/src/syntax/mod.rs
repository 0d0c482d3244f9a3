//! Text to typed values, keeping the place of each so that a mistake can be pointed at.

mod de;
mod source;
mod text;
mod tree;

pub use de::At;
pub use source::MAX_FILE_BYTES;
pub(crate) use source::Source;
pub(crate) use text::{expected_one_of, keywords, text_value};
pub(crate) use tree::{Node, Value};
