//! The boot steps that are the same in every guest, reseeding after a template, and power-off.

use std::fs;
use std::io::Write;

use anyhow::{Context, Result};
use rustix::io::Errno;
use rustix::ioctl::{NoArg, Opcode, ioctl, opcode};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::system::{RebootCommand, reboot};

use crate::{modules, mounts, net};

/// Boots the guest until it can connect to the host. This touches no disk and no share, so the
/// result can be saved as a template.
pub fn to_ready_point() -> Result<()> {
    mounts::mount_kernel_filesystems()?;
    modules::load_from_initramfs()?;
    fs::write("/proc/self/oom_score_adj", "-1000")
        .context("protect the guest agent from the OOM killer")?;
    let open_files = Rlimit {
        current: Some(1 << 16),
        maximum: Some(1 << 20),
    };
    setrlimit(Resource::Nofile, open_files).context("raise the limit on open files")?;
    limit_tasks().context("limit the number of tasks")?;
    net::start()
}

/// Halves the kernel's limit on processes and threads.
///
/// With the default limit, a fork bomb uses up the memory before any `fork` fails. The guest is
/// then too busy reclaiming memory to deliver the host's signals.
fn limit_tasks() -> Result<()> {
    const THREADS_MAX: &str = "/proc/sys/kernel/threads-max";
    let max_tasks = fs::read_to_string(THREADS_MAX)?.trim_end().parse::<u64>()? / 2;
    // The kernel's own threads count too, and it has several for each CPU.
    let running_tasks = u64::from(rustix::system::sysinfo().procs);
    fs::write(THREADS_MAX, (max_tasks + running_tasks).to_string())?;

    // A large guest would otherwise run out of process ids first. A kernel that is configured for
    // small systems refuses this value, and its default is then the best that it can do.
    _ = fs::write("/proc/sys/kernel/pid_max", "4194304");

    // A quarter of the tasks is reserved for root, and so for the guest agent's own threads.
    let per_user = Rlimit {
        current: Some(max_tasks / 4 * 3),
        maximum: Some(max_tasks),
    };
    Ok(setrlimit(Resource::Nproc, per_user)?)
}

/// Reseeds the kernel's random number generator, so that all its later output depends on `seed`.
///
/// A new VM generation ID also causes a reseed, but in the background, and so perhaps only after
/// the first program has started.
#[expect(unsafe_code, reason = "no crate wraps this ioctl")]
pub fn reseed(seed: &[u8]) -> Result<()> {
    const RNDRESEEDCRNG: Opcode = opcode::none(b'R', 7);
    let mut pool = fs::File::create("/dev/urandom").context("open the random pool")?;
    pool.write_all(seed).context("add to the random pool")?;
    // SAFETY: this ioctl takes no argument.
    match unsafe { ioctl(&pool, NoArg::<RNDRESEEDCRNG>::new()) } {
        // `ENODATA` means that the generator is not initialised yet. It will use the pool when it
        // is.
        Ok(()) | Err(Errno::NODATA) => Ok(()),
        Err(error) => Err(error).context("reseed the random generator"),
    }
}

/// Powers the VM off.
pub fn power_off() -> Result<()> {
    reboot(RebootCommand::PowerOff).context("power off")
}
