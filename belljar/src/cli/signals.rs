//! Catches termination signals, so that belljar can forward them to the guest or stop cleanly.

use std::task::Poll;

use anyhow::{Context, Result};
use belljar::ExitStatus;
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::command_error::CommandError;

/// A listener for each caught signal, with the signal's number.
pub struct Signals(Vec<(i32, Signal)>);

impl Signals {
    /// Catches SIGINT, SIGTERM, SIGHUP and SIGQUIT. A signal that the parent process set to be
    /// ignored, as `nohup` does, stays ignored.
    pub fn catch() -> Result<Self> {
        let mut listeners = Vec::new();
        for number in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT] {
            if is_ignored(number) {
                continue;
            }
            let listener = signal(SignalKind::from_raw(number)).with_context(|| {
                CommandError::new("signal_setup_failed", "cannot catch signals")
            })?;
            listeners.push((number, listener));
        }
        Ok(Self(listeners))
    }

    /// Waits for the next signal, and returns its number.
    pub async fn next(&mut self) -> i32 {
        std::future::poll_fn(|cx| {
            for (number, listener) in &mut self.0 {
                if listener.poll_recv(cx).is_ready() {
                    return Poll::Ready(*number);
                }
            }
            Poll::Pending
        })
        .await
    }

    /// Returns the exit code of a program that was killed by `signal`, which is 128 plus its
    /// number.
    pub fn exit_code(signal: i32) -> u8 {
        // Every signal number fits in a byte.
        ExitStatus::Signal(u8::try_from(signal).unwrap_or_default()).code()
    }
}

/// Returns whether this process is set to ignore `signal`.
#[expect(unsafe_code, reason = "no safe call reads a signal's disposition")]
fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeroes are a valid `sigaction`, and without a new one the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &raw mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}
