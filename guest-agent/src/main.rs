//! PID 1 of a belljar guest.
//!
//! It boots every guest to the same ready point, then does what the host asks. It enforces
//! nothing: guest root may replace it, and the host's rules hold all the same.

mod boot;
mod copy;
mod desktop;
mod disks;
mod docker;
mod edits;
mod files;
mod host;
mod java;
mod layer;
mod modules;
mod mounts;
mod net;
mod process;
mod serve;
mod trust;
mod users;

use std::process::ExitCode;

fn main() -> ExitCode {
    let result = if rustix::process::getpid().is_init() {
        boot::to_ready_point().and_then(|()| serve::until_power_off())
    } else if let Some(code) = desktop::stand_in() {
        return code;
    } else if let Some(result) = docker::stand_in() {
        result
    } else {
        // The kernel runs this same binary as its `modprobe -q -- NAME`.
        modules::modprobe(std::env::args().next_back().unwrap_or_default().as_str())
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // This reaches the console, which the host shows when a guest dies.
            eprintln!("guest agent: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// Runs `work` on a thread of its own, with a stack small enough to have thousands.
fn spawn(work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    std::thread::Builder::new()
        .stack_size(256 << 10)
        .spawn(work)
        .map(drop)
        .map_err(explain_start)
}

/// Linux says only "try again" when there is no room for a process or a thread.
fn explain_start(error: std::io::Error) -> std::io::Error {
    match error.kind() {
        std::io::ErrorKind::WouldBlock => std::io::Error::other(
            "the guest has too many processes. End some, or give it more with --memory",
        ),
        _ => error,
    }
}
