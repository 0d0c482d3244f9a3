//! Tells the journal of the changes that it cannot see for itself. It observes every change to a
//! name, but not a write to a file, or a change of its mode or times.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use rustix::io::Errno;

use super::nodes::NodeId;
use super::state::{Location, State};
use crate::common::disk::TreePath;
use crate::common::journal::{FileTree, InPlaceChange, Overwritten, Recorder};
use crate::common::view::Layer;

/// An open file up to this size is copied to the journal when it is deleted. A larger one is
/// linked there, so the guest goes on seeing one link to it.
const MAX_COPIED_OPEN_BYTES: u64 = 16 << 20;

/// The range of a change that destroys all of a file's content.
pub(super) const WHOLE_FILE: Range<u64> = 0..u64::MAX;

/// The server's handle on the journal.
#[derive(Debug)]
pub(super) struct Journal {
    pub(super) recorder: Arc<Recorder>,
    pub(super) files: Vec<FileTree>,
}

impl State {
    pub(super) fn recorder(&self) -> Option<Arc<Recorder>> {
        Some(Arc::clone(&self.journal.as_ref()?.recorder))
    }

    /// Call this before a request that may write.
    pub(super) fn begin_recording(&self) {
        if let Some(journal) = &self.journal {
            let thin = || self.broker.thin_journal();
            journal.recorder.begin_request(thin);
        }
    }

    /// Call this after such a request.
    pub(super) fn finish_recording(&self) {
        if let Some(journal) = &self.journal {
            journal.recorder.finish();
        }
    }

    /// Returns the journal's name for `location`, unless its changes are not recorded.
    fn tree_path(&self, location: &Location) -> Option<TreePath> {
        let view = self.view(location.view).ok()?;
        view.root(location.entry.layer)
            .ok()?
            .tree_path(&location.path)
    }

    /// Returns the journal's names for a node. A file that has been deleted has none.
    fn tree_paths(&self, id: NodeId, location: Option<&Location>) -> io::Result<Vec<TreePath>> {
        let node = self.nodes.get(id)?;
        Ok(match location {
            Some(location) if node.names.len() <= 1 => {
                self.tree_path(location).into_iter().collect()
            }
            Some(_) => {
                let links = self.locations(id)?.flatten();
                let links = links.filter(|link| node.is_backed_by(&link.entry));
                links.filter_map(|link| self.tree_path(&link)).collect()
            }
            None => {
                let files = self.journal.iter().flat_map(|journal| &journal.files);
                let own = files.filter(|file| file.share == node.share);
                own.map(|file| TreePath::new(file.tree, &file.name))
                    .collect()
            }
        })
    }

    /// Records that a node is about to be changed in place. `location` is what
    /// [`make_writable`](Self::make_writable) returned.
    pub(super) fn record_change(
        &mut self,
        id: NodeId,
        location: Option<&Location>,
        overwritten: Overwritten,
    ) -> io::Result<()> {
        let names = self.tree_paths(id, location)?;
        let Some(recorder) = self.recorder().filter(|_| !names.is_empty()) else {
            return Ok(());
        };
        let is_file = self.nodes.get(id)?.file_type.is_file();
        let is_read = matches!(overwritten, Overwritten::Bytes(_)) || location.is_none();
        let file = (is_file && is_read).then(|| self.file_at(id, location, false));
        let file: Option<Arc<File>> = file.transpose()?;
        let before = match (location, &file) {
            (Some(location), _) => (&location.entry.meta).into(),
            (None, file) => (&file.as_ref().ok_or(Errno::STALE)?.metadata()?).into(),
        };
        recorder.before_write(&InPlaceChange {
            names: &names,
            before,
            overwritten,
            file,
        })
    }

    /// Call this when the last writer of a node has closed it, while its descriptor is still open.
    pub(super) fn record_close(&mut self, id: NodeId) {
        let is_on_host = self
            .nodes
            .get(id)
            .is_ok_and(|node| node.backing.layer == Layer::Host);
        // A file that has lost its name or its descriptor gets no checksum.
        if let Some(recorder) = self.recorder().filter(|_| is_on_host)
            && let Some(file) = self.descriptors.get(id).map(|open| Arc::clone(&open.file))
            && let Ok(location) = self.locate_if_named(id)
            && let Ok(names) = self.tree_paths(id, location.as_ref())
        {
            recorder.after_close(&names, &file);
        }
    }

    /// Makes a checkpoint if the guest's deletion of `location` may begin a burst.
    pub(super) fn record_deletion(&self, location: &Location) -> io::Result<()> {
        match (&self.journal, self.tree_path(location)) {
            (Some(journal), Some(at)) if location.entry.layer != Layer::Local => {
                journal.recorder.before_deletion(&at)
            }
            _ => Ok(()),
        }
    }

    /// Copies a file that is about to lose its last name, if the journal should not or could not
    /// save it by itself: a link would make an open file look undeleted, and only the server can
    /// open an unreadable one.
    pub(super) fn save_before_unlink(&mut self, id: NodeId, location: &Location) -> io::Result<()> {
        let meta = &location.entry.meta;
        let is_open = self.nodes.get(id)?.opens > 0 && meta.len() <= MAX_COPIED_OPEN_BYTES;
        let is_unreadable = meta.mode() & 0o400 == 0;
        if meta.is_file()
            && (is_open || is_unreadable)
            && self.descriptors.has(id)
            && !location.entry.is_guarded_original()
        {
            self.record_change(id, Some(location), Overwritten::Bytes(WHOLE_FILE))?;
        }
        Ok(())
    }
}
