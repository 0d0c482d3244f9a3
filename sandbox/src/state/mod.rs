//! Sandboxes on disk: one private directory each, under `sandboxes/` in the state directory.
//!
//! The supervisor holds a lock on the directory for as long as it runs, so the record alone never
//! has to say whether a sandbox is alive.

pub mod json;
mod name;
mod owned;
mod record;
mod staging;
mod stored;

pub use name::Name;
pub(crate) use owned::OwnedDir;
pub(crate) use record::Record;
pub(crate) use staging::Staging;
pub use stored::{Status, StoredSandbox, Summary};

const SANDBOXES: &str = "sandboxes";
pub(crate) const DISK: &str = "disk.ext4";
pub(crate) const OPTIONS: &str = "options.json";
