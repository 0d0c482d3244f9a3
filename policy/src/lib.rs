//! Rule types, layering and matching: text in, decisions out.

mod origin;
pub mod paths;

pub use origin::{Layer, Origin};
