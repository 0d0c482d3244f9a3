//! The call that every program which embeds belljar makes first.

/// Call this first in `main`, before any thread starts.
///
/// A sandbox's machine process, and a detached sandbox's supervisor, are this same program run
/// again. In those processes `init` never returns.
pub fn init() {
    belljar_supervisor::init(crate::messages::run_event);
}
