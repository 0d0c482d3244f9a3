//! The signals that belljar passes on.

use std::io;
use std::task::Poll;

use anyhow::{Context, Result};
use belljar::ExitStatus;
use tokio::signal::unix::{Signal, SignalKind, signal};

/// The signals that ask a command to end.
pub struct Signals(Vec<(i32, Signal)>);

impl Signals {
    /// Catches them, but for those that the caller has chosen to ignore, as `nohup` does.
    pub fn catch() -> Result<Self> {
        let heeded = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT]
            .into_iter()
            .filter(|number| !is_ignored(*number));
        let caught = heeded.map(|number| Ok((number, signal(SignalKind::from_raw(number))?)));
        caught
            .collect::<io::Result<_>>()
            .map(Self)
            .context("cannot catch signals")
    }

    pub async fn next(&mut self) -> i32 {
        std::future::poll_fn(|cx| {
            let arrived = self
                .0
                .iter_mut()
                .find_map(|(number, signal)| signal.poll_recv(cx).is_ready().then_some(*number));
            arrived.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// The exit code of a program that `signal` ended.
    pub fn exit_code(signal: i32) -> u8 {
        ExitStatus::Signal(u8::try_from(signal).unwrap_or_default()).code()
    }
}

#[expect(unsafe_code, reason = "no safe call reads a signal's disposition")]
fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeroes are a valid `sigaction`, and without a new one the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &raw mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}
