//! State that earlier versions stored still opens, and their interface still exists.

mod interface;
mod stored;
mod written;
