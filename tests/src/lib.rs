//! The harness of the black-box tests, which drive the `belljar` binary and boot real VMs.
//!
//! `cargo xtask test` builds the binary and fills the cache first. These variables steer the tests:
//!
//! | variable | meaning |
//! |---|---|
//! | `BELLJAR_TEST_BINARY` | the binary; by default the one that cargo built beside the tests |
//! | `BELLJAR_TEST_VMM` | the back end; by default `auto` |
//! | `BELLJAR_TEST_PATIENCE` | a factor for every deadline; by default 1 |

mod command;
pub mod mocks;
mod pty;
mod running;
mod scratch;
pub mod tools;
pub mod usage;

use std::time::{Duration, Instant};

pub use command::Belljar;
pub use pty::Pty;
pub use running::{Ran, Running};
pub use scratch::Scratch;

/// `seconds`, stretched for a slow host such as the lab.
pub fn patience(seconds: u32) -> Duration {
    let factor = std::env::var("BELLJAR_TEST_PATIENCE")
        .map_or(1, |factor| factor.parse().expect("a whole number"));
    Duration::from_secs(1) * seconds * factor
}

/// Waits until `condition` holds, and fails the test if that takes longer than `deadline`.
#[track_caller]
pub fn eventually(what: &str, deadline: Duration, condition: impl FnMut() -> bool) {
    assert!(
        holds_within(deadline, condition),
        "not within {deadline:?}: {what}"
    );
}

fn holds_within(deadline: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let (start, pause) = (Instant::now(), patience(1) / 40);
    while !condition() {
        if start.elapsed() > deadline {
            return false;
        }
        std::thread::sleep(pause);
    }
    true
}
