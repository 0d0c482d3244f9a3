//! Tells the user, once, that the file server has refused a write in order to protect a checkout
//! which the guest cannot see. Git's own message does not say why.

use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

type Listener = Box<dyn FnOnce(&Path) + Send>;

/// Handles the server's [`OtherCheckout`](crate::common::messages::Call::OtherCheckout) calls.
#[derive(Default)]
pub(super) struct Refusals(Mutex<Option<Listener>>);

impl Refusals {
    fn listener(&self) -> MutexGuard<'_, Option<Listener>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn set_listener(&self, listener: Listener) {
        *self.listener() = Some(listener);
    }

    pub(super) fn report(&self, path: &Path) {
        let listener = self.listener().take();
        if let Some(listener) = listener {
            listener(path);
        }
    }
}
