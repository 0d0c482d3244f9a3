//! The part of booting that is the same in every guest, and the end of it.

use std::fs;
use std::io::Write;

use anyhow::{Context, Result};
use rustix::io::Errno;
use rustix::ioctl::{NoArg, Opcode, ioctl, opcode};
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
    limit_tasks().context("limit the number of tasks")?;
    net::start()
}

/// At Linux's own limit, small processes take all the memory first. A fork bomb then sees no error,
/// and the guest is too busy reclaiming to pass on a signal.
fn limit_tasks() -> Result<()> {
    const SETTING: &str = "/proc/sys/kernel/threads-max";
    let room = fs::read_to_string(SETTING)?.trim_end().parse::<u64>()? / 2;
    // The kernel's own threads count too, and it has several for each CPU.
    let present = u64::from(rustix::system::sysinfo().procs);
    fs::write(SETTING, (room + present).to_string())?;
    // A large guest would run out of ids first. A kernel that is built for small machines refuses.
    let _ = fs::write("/proc/sys/kernel/pid_max", "4194304");
    // The rest is for root, and so for our own threads.
    let for_a_user = Rlimit {
        current: Some(room / 4 * 3),
        maximum: Some(room),
    };
    Ok(setrlimit(Resource::Nproc, for_a_user)?)
}

/// Makes every later random byte depend on `seed`. A new generation ID does that too, but in the
/// background, and so perhaps only after the first program has started.
#[expect(unsafe_code, reason = "no crate wraps this request")]
pub fn reseed(seed: &[u8]) -> Result<()> {
    const RNDRESEEDCRNG: Opcode = opcode::none(b'R', 7);
    let mut pool = fs::File::create("/dev/urandom").context("open the random pool")?;
    pool.write_all(seed).context("add to the random pool")?;
    // SAFETY: this request takes no argument.
    match unsafe { ioctl(&pool, NoArg::<RNDRESEEDCRNG>::new()) } {
        // A generator that has not started yet will start from the pool.
        Ok(()) | Err(Errno::NODATA) => Ok(()),
        Err(error) => Err(error).context("reseed the random generator"),
    }
}

/// Switches the machine off.
pub fn power_off() -> Result<()> {
    reboot(RebootCommand::PowerOff).context("power off")
}
