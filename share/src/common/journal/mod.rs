//! Writes the journal, from which `undo` takes back what a guest did. `supervisor/journal/` reads
//! it.
//!
//! # What is recorded
//!
//! A *tree* is a shared directory or a store of held or local files. A *checkpoint* is a moment to
//! which the trees can be returned. The first time that a path changes after a checkpoint, the log
//! gets an *entry* record with what the path had before. So the state of a path at a checkpoint is
//! in its first entry from there on, and a path without one has not changed. No record depends on
//! the success of the change that follows it, or on another path's records.
//!
//! An entry identifies a file by its inode, size and modification time, and holds no content. A
//! rename or a `chmod` therefore copies nothing. Content is saved only when it is about to be
//! destroyed, in a numbered *blob* beside the log:
//!
//! | the change | the blob | its record |
//! |---|---|---|
//! | a file loses its only name, and nobody has it open for writing | a hard link to it | content |
//! | a small file is written, or any file is emptied or loses a name otherwise | a copy | content |
//! | part of a large file is written | the blocks that are replaced | blocks |
//!
//! A file that was created or saved since the checkpoint needs nothing more. A change to an extended
//! attribute has a record of its own, with both values.
//!
//! Each record also has a *slot*, which is rewritten in place with what the latest change left. If
//! a path no longer matches its slot, the host has changed it. The recorder then writes another
//! entry, so that the host's version is kept too, and `undo` reports a conflict.
//!
//! # Layout
//!
//! | path | contains | written by |
//! |---|---|---|
//! | `guest/N/` | the log and the blobs of the guest's changes after checkpoint N | the file server |
//! | `commands/N/` | the same for the `undo`, `apply` or `discard` that made checkpoint N, which come first | that command |
//!
//! Whoever makes checkpoint N creates `guest/N/`, and the file server moves on to it at its next
//! write. The jail lets the server write only in `guest/`.

mod blocks;
mod change;
mod checksum;
mod log;
mod record;
mod recorder;
mod schedule;
mod segment;
mod trees;

pub(crate) use self::blocks::restore_blocks;
pub(crate) use self::change::{InPlaceChange, Overwritten};
pub(crate) use self::checksum::{MAX_CHECKSUMMED_BYTES, checksum_of_bytes, checksum_of_file};
pub(crate) use self::log::{Log, LogEnd, read_log};
pub use self::record::CheckpointKind;
pub(crate) use self::record::{CheckpointRecord, Fingerprint, Record, Slot, Stat};
pub(crate) use self::recorder::Recorder;
pub(crate) use self::segment::{LOG_FILE, is_scratch, number_name};
pub(crate) use self::trees::{FileTree, JournalConfig, ViewTrees};
