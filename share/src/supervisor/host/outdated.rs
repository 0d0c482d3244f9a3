//! Tells the user, once for each shared directory, that the guest uses its own installed packages
//! although the host's are newer.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::{Mutex, OnceLock, PoisonError};

use crate::common::view::View;

/// A `local` file that the host has changed since a guest wrote or removed its own copy.
#[derive(Debug)]
pub struct OutdatedLocal {
    /// The workspace or volume.
    pub shared_dir: PathBuf,
    /// The file's path in it. The guest chose it.
    pub path: PathBuf,
    /// Whether the copy belongs to this sandbox alone, as under `--review`.
    pub is_private: bool,
}

type Listener = Box<dyn Fn(OutdatedLocal) + Send + Sync>;

/// Handles the server's [`OutdatedLocal`](crate::common::messages::Call::OutdatedLocal) calls.
#[derive(Default)]
pub(super) struct OutdatedReports {
    pub(super) listener: OnceLock<Listener>,
    reported_views: Mutex<HashSet<usize>>,
}

impl OutdatedReports {
    pub(super) fn report(&self, views: &[View], index: usize, path: PathBuf) {
        let reported = self.reported_views.lock();
        let mut reported = reported.unwrap_or_else(PoisonError::into_inner);
        if let Some((view, listener)) = views.get(index).zip(self.listener.get())
            && reported.insert(index)
        {
            listener(OutdatedLocal {
                shared_dir: view.config.path.clone(),
                path,
                is_private: views
                    .iter()
                    .any(|view| view.config.review && view.local.is_some()),
            });
        }
    }
}
