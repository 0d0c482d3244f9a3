//! Reports how far a command on many held changes has got.

use std::fmt;

use super::Held;

/// One pass over the held changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pass {
    /// Compares the guest's files with the host's.
    Comparing,
    /// Copies the guest's files to the host's disk.
    Copying,
    /// Renames the copies into place.
    Renaming,
    /// Removes the applied files from the held ones.
    CleaningUp,
}

/// How many of a pass's entries are done. Each pass reports 0 first, and `total` last unless it
/// fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the type's comment describes its fields")]
pub struct Progress {
    pub pass: Pass,
    pub done: usize,
    pub total: usize,
}

/// Whoever wants the reports.
#[derive(Default)]
pub(super) struct ProgressListener(Option<Box<dyn Fn(Progress) + Send + Sync>>);

impl ProgressListener {
    /// Returns `items`, and reports each as done when the next is asked for.
    pub(super) fn track<I: ExactSizeIterator>(
        &self,
        pass: Pass,
        mut items: I,
    ) -> impl Iterator<Item = I::Item> + use<'_, I> {
        let total = items.len();
        std::iter::from_fn(move || {
            if let Some(listener) = &self.0 {
                let done = total - items.len();
                listener(Progress { pass, done, total });
            }
            items.next()
        })
    }
}

impl fmt::Debug for ProgressListener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProgressListener").finish_non_exhaustive()
    }
}

impl Held {
    /// Has `listener` called for each entry that a later command on these changes handles.
    pub fn on_progress(&mut self, listener: impl Fn(Progress) + Send + Sync + 'static) {
        self.progress = ProgressListener(Some(Box::new(listener)));
    }
}
