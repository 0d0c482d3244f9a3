//! The operations that change a [`View`] for the guest. Only the FUSE server uses them.
//!
//! Each operation decides from the path's disposition which layer to write. `edit` creates, copies
//! up and removes single entries, and `rename` moves them. `auto_apply` writes harmless changes to
//! git's files through to the host, although those files are held.

mod auto_apply;
mod edit;
#[cfg(test)]
mod git_test;
pub(crate) mod harmless;
mod rename;

use std::collections::HashSet;
use std::io;
use std::ops::{Deref, DerefMut};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use belljar_policy::paths::{Disposition, Kind};
use tracing::debug;

use super::broker_client::BrokerClient;
use crate::common::config::Role;
use crate::common::git::ReferenceFollower;
use crate::common::view::View;

/// A [`View`], plus the state that the server needs in order to write to it.
#[derive(Debug)]
pub(super) struct ServedView {
    view: View,
    /// The number by which the broker knows this view.
    index: usize,
    broker: Arc<BrokerClient>,
    /// The git configs on the host that the guest created, and that had only harmless keys.
    guest_configs: HashSet<PathBuf>,
    /// Whether [`follow_all_references`](Self::follow_all_references) has finished.
    has_followed_all: bool,
}

impl ServedView {
    pub(super) fn new(view: View, index: usize, broker: Arc<BrokerClient>) -> Self {
        Self {
            view,
            index,
            broker,
            guest_configs: HashSet::new(),
            has_followed_all: false,
        }
    }

    /// Follows the references of the guarded files in every directory. Later calls do nothing.
    ///
    /// This must run before the guest's first write, because a guarded symlink in a directory that
    /// the guest never enters may point to the file that it writes. The walk reads only names, and
    /// a run that writes nothing never waits for it.
    pub(super) fn follow_all_references(&mut self) -> io::Result<()> {
        if self.has_followed_all || self.config.role != Role::Workspace || self.config.review {
            return Ok(());
        }

        let started = Instant::now();
        let mut pending = vec![PathBuf::new()];
        while let Some(dir) = pending.pop() {
            let scope = self.rules.scope(&dir, Kind::Directory);
            let is_local = self.rules.decision(scope).disposition == Disposition::Local;
            if is_local || scope.in_git_dir() {
                continue;
            }

            let mut has_guarded = false;
            let listed = self.host.for_each_name(&dir, |name, may_be_dir| {
                has_guarded |= ReferenceFollower::is_relevant_name(name);
                if may_be_dir {
                    pending.push(dir.join(name));
                }
            });
            // The guest cannot hide references by making a directory unreadable: see
            // `directory_mode`.
            if let Err(error) = listed {
                debug!(%error, ?dir, "skipping a directory in the search for guarded files");
            }
            if has_guarded {
                self.follow_references(&dir)?;
            }
        }
        self.has_followed_all = true;
        debug!(elapsed = ?started.elapsed(), "searched the workspace for guarded files");
        Ok(())
    }

    /// Returns the mode to give a directory when the guest asks for `mode`.
    ///
    /// Some directories stay readable by their owner. The next run must read guarded files through
    /// them, or it would not know what those files point to. A view's top directory is opened
    /// through itself, so its mode could not be restored.
    pub(super) fn directory_mode(&self, path: &Path, mode: u32) -> u32 {
        let is_top = path.as_os_str().is_empty();
        let in_git_dir = self.rules.scope(path, Kind::Directory).in_git_dir();
        if is_top || in_git_dir || self.rules.leads_to_followed(path) {
            mode | 0o500
        } else {
            mode
        }
    }
}

impl Deref for ServedView {
    type Target = View;

    fn deref(&self) -> &View {
        &self.view
    }
}

impl DerefMut for ServedView {
    fn deref_mut(&mut self) -> &mut View {
        &mut self.view
    }
}
