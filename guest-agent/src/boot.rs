//! The part of booting that is the same in every guest, and the end of it.

use std::fs;

use anyhow::{Context, Result};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::system::{RebootCommand, reboot};

use crate::{modules, mounts, net};

/// Brings the guest to where it can call the host. No disk or share is touched.
pub fn to_ready_point() -> Result<()> {
    mounts::kernel_filesystems()?;
    modules::load_from_initramfs()?;
    fs::write("/proc/self/oom_score_adj", "-1000")
        .context("shield the agent from the OOM killer")?;
    let open_files = Rlimit {
        current: Some(1 << 16),
        maximum: Some(1 << 20),
    };
    setrlimit(Resource::Nofile, open_files).context("raise the limit on open files")?;
    net::start()
}

/// Switches the machine off.
pub fn power_off() -> Result<()> {
    reboot(RebootCommand::PowerOff).context("power off")
}
