//! Tells the file server, or a command, by which numbers the journal knows the trees of a view.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::recorder::Recorder;
use crate::common::disk::{Store, TreeId, raw_path};
use crate::common::view::View;

/// The numbers of one view's directory and stores. Changes to a tree without one are not recorded.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct ViewTrees {
    pub(crate) host: Option<TreeId>,
    pub(crate) held: Option<TreeId>,
    pub(crate) local: Option<TreeId>,
}

/// A writable single-file volume, which the journal knows as one name in the file's directory.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct FileTree {
    /// The index of the volume's share.
    pub(crate) share: usize,
    pub(crate) tree: TreeId,
    #[serde(with = "raw_path")]
    pub(crate) name: PathBuf,
}

/// What the file server needs to know of its journal.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct JournalConfig {
    /// The checkpoint that this start made.
    pub(crate) checkpoint: u32,
    /// One for each view, in the same order.
    pub(crate) views: Vec<ViewTrees>,
    pub(crate) files: Vec<FileTree>,
}

impl ViewTrees {
    /// Has `recorder` record every later change to the names in `view`.
    pub(crate) fn observe(&self, view: &mut View, recorder: &Arc<Recorder>) -> io::Result<()> {
        if let Some(tree) = self.host {
            recorder.observe_tree(&mut view.host, tree)?;
        }
        for (slot, tree) in [(&mut view.held, self.held), (&mut view.local, self.local)] {
            if let Some(tree) = tree
                && let Some(Store { mut dir, .. }) = slot.take()
            {
                // Only the subdirectories that are opened afterwards are observed.
                recorder.observe_tree(&mut dir, tree)?;
                *slot = Some(Store::open(dir)?);
            }
        }
        Ok(())
    }
}
