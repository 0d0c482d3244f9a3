//! The progress bars of `diff`, `apply` and `discard`.

use std::sync::{Mutex, PoisonError};

use belljar::workspace::{Held, Pass, Progress};

use crate::console::CountBar;

/// Shows a bar for each slow pass over `held`.
pub fn show_progress(held: &mut Held) {
    let current = Mutex::new(None);
    held.on_progress(move |Progress { pass, done, total }| {
        let mut current = current.lock().unwrap_or_else(PoisonError::into_inner);
        if done == total {
            *current = None;
        } else if done == 0 {
            *current = Some(CountBar::new(match pass {
                Pass::Comparing => "comparing",
                Pass::Copying => "copying",
                Pass::Renaming => "renaming",
                _ => "cleaning up",
            }));
        } else if let Some(bar) = &mut *current {
            bar.set(done as u64, total as u64);
        }
    });
}
