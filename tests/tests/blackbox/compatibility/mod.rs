//! What earlier versions stored still opens, and what they offered is still there.

mod interface;
mod stored;
mod written;
