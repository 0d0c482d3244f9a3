//! The harness of the black-box tests, which drive the `belljar` binary and boot real VMs.
//!
//! `cargo xtask test` builds the binary and fills the cache first. These variables configure the
//! tests:
//!
//! | variable | meaning |
//! |---|---|
//! | `BELLJAR_TEST_BINARY` | the binary; by default the one that cargo built beside the tests |
//! | `BELLJAR_TEST_VMM` | the back end; by default `auto`. With `none`, a test that asks for a VM fails |
//! | `BELLJAR_TEST_TIMEOUT_FACTOR` | a whole number that multiplies every timeout; by default 1 |

mod command;
pub mod mocks;
mod pty;
mod running;
mod scratch;
pub mod tools;
pub mod usage;

use std::time::{Duration, Instant};

pub use command::TestCommand;
pub use pty::Pty;
pub use running::{Finished, Running};
pub use scratch::Scratch;

/// Returns `seconds` times `BELLJAR_TEST_TIMEOUT_FACTOR`, which is set on slow hosts such as the
/// lab (the emulated host of `cargo xtask lab`).
pub fn scaled_timeout(seconds: u32) -> Duration {
    let factor = std::env::var("BELLJAR_TEST_TIMEOUT_FACTOR")
        .map_or(1, |factor| factor.parse().expect("a whole number"));
    Duration::from_secs(1) * seconds * factor
}

/// Waits until `condition` is true. Fails the test with the label `what` if that takes longer than
/// `timeout`.
#[track_caller]
pub fn eventually(what: &str, timeout: Duration, condition: impl FnMut() -> bool) {
    assert!(
        poll_until(timeout, condition),
        "not within {timeout:?}: {what}"
    );
}

/// Polls `condition` until it is true or `timeout` has passed. Returns whether it became true.
fn poll_until(timeout: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    let interval = scaled_timeout(1) / 40;
    while !condition() {
        if start.elapsed() > timeout {
            return false;
        }
        std::thread::sleep(interval);
    }
    true
}
