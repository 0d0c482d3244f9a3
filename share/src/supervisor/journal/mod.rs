//! Creates, reads, thins and expires journals. `common/journal/` explains what one records, and
//! writes the records. `supervisor/undo/` acts on them.
//!
//! A sandbox has one journal for all its runs. It is kept apart from the sandbox's own directory,
//! and outlives that. Part of it is written by the jailed file server, which a guest may have taken
//! over. So nothing here lets a record reach further than that server could.

mod changes;
mod committed;
mod dir;
mod expire;
mod links;
mod manifest;
mod moves;
mod reader;
mod repository;
mod running;
mod thin;
mod timeline;

pub(crate) use self::changes::{Landed, is_git_internal, landed_since, last_changed_run};
pub(crate) use self::committed::staged_or_committed;
pub use self::dir::JournalSpec;
pub(crate) use self::dir::{JournalDir, Recording};
pub use self::expire::{Expired, Expiry};
pub(crate) use self::expire::{drop_older_than, expire};
pub(crate) use self::manifest::Tree;
pub(crate) use self::moves::{pass_on_held_changes, relocate_journals};
pub use self::reader::Unrestorable;
pub(crate) use self::reader::{Base, Reader, Source, have_same_bytes};
pub(crate) use self::repository::{damaged_repositories, lost_files};
pub(crate) use self::running::RunningJournal;
pub(crate) use self::timeline::{
    Author, Entry, Saved, Timeline, XattrEvent, entry_at, last_host_entry, read_checkpoint,
};
