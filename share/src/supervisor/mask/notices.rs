//! Tells the user which files are masked or hidden: those that the start finds in one notice, and a
//! few more as the guest comes to them.

use std::collections::HashSet;
use std::path::PathBuf;

/// The limit on the files that are named at the start, and again on those that are named later.
const MAX_FILES: usize = 16;

/// A file that the guest does not see as it is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MaskedFile {
    /// The path, relative to the workspace if it is in there. A guest may have chosen it.
    pub path: PathBuf,
    /// Why the file cannot be parsed, if it is hidden for that.
    pub problem: Option<String>,
}

pub(super) type Listener = Box<dyn Fn(Vec<MaskedFile>) + Send + Sync>;

#[derive(Default)]
pub(super) struct Notices {
    named: HashSet<(PathBuf, bool)>,
    /// The files that wait for the listener.
    waiting: Vec<MaskedFile>,
    listener: Option<Listener>,
}

impl Notices {
    pub(super) fn add(&mut self, file: MaskedFile) {
        let limit = MAX_FILES * (1 + usize::from(self.listener.is_some()));
        let key = (file.path.clone(), file.problem.is_some());
        if self.named.len() >= limit || !self.named.insert(key) {
            return;
        }
        match &self.listener {
            Some(listener) => listener(vec![file]),
            None => self.waiting.push(file),
        }
    }

    pub(super) fn take_waiting(&mut self) -> Vec<MaskedFile> {
        std::mem::take(&mut self.waiting)
    }

    pub(super) fn set_listener(&mut self, listener: Listener) {
        if !self.waiting.is_empty() {
            listener(self.take_waiting());
        }
        self.listener = Some(listener);
    }
}
