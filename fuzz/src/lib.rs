//! The fuzzing harnesses. `cargo xtask fuzz` gives them to libFuzzer, and the tests here run each on
//! its files in `seeds/` and on seeded changes of those.
//!
//! A harness panics where a promise is broken. One that needs a crate's private parts lives in that
//! crate, beside what it tests.

mod importers;
mod network;
#[cfg(test)]
mod seeded_test;
mod terminal;

use arbitrary::{Result, Unstructured};
pub use belljar_images::fuzz::layers;
pub use belljar_proxy::fuzz::push;
pub use belljar_sandbox::fuzz::{agent, dockerfile};
pub use belljar_share::fuzz::{fuse, git_files};
pub use belljar_vmm::fuzz::{block, mmio, vsock};

pub use crate::importers::importers;
pub use crate::network::network;
pub use crate::terminal::terminal;

/// Takes what it needs from the input. An error says only that the input ran out.
pub type Harness = fn(&mut Unstructured<'_>) -> Result<()>;

/// Runs `harness` on one input.
pub fn run(harness: Harness, bytes: &[u8]) {
    ignore_broken_pipes();
    let _ = harness(&mut Unstructured::new(bytes));
}

/// As Rust's own `main` does. libFuzzer's does not.
#[expect(unsafe_code, reason = "no safe call sets a signal's action")]
fn ignore_broken_pipes() {
    // SAFETY: ignoring a signal involves no handler.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
}
