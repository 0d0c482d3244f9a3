//! The guest agent: PID 1 of a belljar guest.
//!
//! The guest agent boots every guest in the same way up to the "ready point", where it connects to
//! the host. It then handles the host's requests. It enforces no rule: root in the guest may
//! replace it, and the host's rules still apply.
//!
//! The same binary has other roles when it is not PID 1. It acts as `xdg-open` and the clipboard
//! programs (`desktop`), as git's signing programs (`git`), as a wrapper around `runc` (`docker`),
//! and as `modprobe` (`modules`).

mod boot;
mod clock;
mod console;
mod control;
mod copy;
mod desktop;
mod devices;
mod disk_limit;
mod disks;
mod docker;
mod files;
mod git;
mod host;
mod java;
mod jvms;
mod layer;
mod locks;
mod logical_dir;
mod login;
mod modules;
mod mounts;
mod net;
mod pnpm;
mod process;
mod replay;
mod sandbox;
mod share_cache;
mod step_mounts;
mod threads;
mod trust;
mod users;

use std::process::ExitCode;

use anyhow::Result;

/// Chooses the role from the process id and `argv[0]`, and runs it. Exits with 1 after an error,
/// which for PID 1 ends the guest.
fn main() -> ExitCode {
    let result = if rustix::process::getpid().is_init() {
        run_as_init()
    } else if let Some(code) = desktop::run_if_invoked() {
        return code;
    } else if let Some(code) = git::signer::run_if_invoked() {
        return code;
    } else if let Some(result) = docker::run_if_invoked() {
        result
    } else {
        // The kernel runs this same binary as `modprobe -q -- NAME`.
        let name = std::env::args().next_back().unwrap_or_default();
        modules::modprobe(&name)
    };

    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            console::report_fatal_error(&error);
            ExitCode::FAILURE
        }
    }
}

/// Boots the guest, and handles the host's requests until it powers the guest off.
fn run_as_init() -> Result<()> {
    // Only PID 1 logs. In every other role, stderr belongs to the program that started this one.
    console::init_logging();
    boot::initialize_guest()?;
    control::serve()
}
