//! The fuzzing harnesses. `cargo xtask fuzz` runs them under libFuzzer. This crate's tests run each
//! harness on its files in `seeds/`, and on reproducible mutations of those files.
//!
//! A harness panics when an invariant is broken. A harness that needs a crate's private items lives
//! in that crate, next to the code that it tests.

mod importers;
mod mask;
mod network;
#[cfg(test)]
mod seeded_test;
mod terminal;

use arbitrary::{Result, Unstructured};
pub use belljar_images::fuzz::layers;
pub use belljar_proxy::fuzz::push;
pub use belljar_sandbox::fuzz::dockerfile;
pub use belljar_share::fuzz::{fuse, git_files};
pub use belljar_supervisor::fuzz::agent;
pub use belljar_vmm::fuzz::{block, mmio, vsock};

pub use crate::importers::importers;
pub use crate::mask::mask;
pub use crate::network::network;
pub use crate::terminal::terminal;

/// A function that tests one input. An error only means that the input was too short.
pub type Harness = fn(&mut Unstructured<'_>) -> Result<()>;

/// Runs `harness` on one input.
pub fn run(harness: Harness, bytes: &[u8]) {
    ignore_broken_pipes();
    // An input that is too short is not a failure.
    let _ = harness(&mut Unstructured::new(bytes));
}

/// Ignores `SIGPIPE`, as Rust's runtime does before `main`. libFuzzer's `main` does not.
#[expect(unsafe_code, reason = "no safe call sets a signal's action")]
fn ignore_broken_pipes() {
    // SAFETY: ignoring a signal involves no handler.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
}
