//! The boot steps that are the same in every guest, reseeding the random number generator, and
//! power-off.
//!
//! The boot ends at the "ready point", where the guest agent first connects to the host. The host
//! may save a snapshot of the guest there (a "template"), and resume many sandboxes from it.

use std::fs;
use std::io::Write;

use anyhow::{Context, Result};
use rustix::io::Errno;
use rustix::ioctl::{NoArg, Opcode, ioctl, opcode};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::system::{RebootCommand, reboot};
use tracing::warn;

use crate::{devices, jvms, modules, mounts, net};

/// The kernel's settings that desktop distributions raise, or that follow the size of the memory,
/// of which a guest has less. The paths are below `/proc/sys`.
const DESKTOP_SETTINGS: [(&str, &str); 5] = [
    ("fs/file-max", "9223372036854775807"),
    ("fs/inotify/max_user_instances", "1024"),
    ("fs/inotify/max_user_watches", "1048576"),
    ("net/ipv4/ping_group_range", "0 2147483647"),
    ("vm/max_map_count", "1048576"),
];

/// Mounts `/dev`, `/proc` and `/sys`, loads the boot's kernel modules, and starts the threads for
/// the network and for Java. Also exempts this process from the OOM killer, and sets the resource
/// limits, which every later process inherits.
///
/// This uses no disk and no file of the host, so the result can be saved as a template.
pub fn initialize_guest() -> Result<()> {
    mounts::mount_kernel_filesystems()?;
    modules::load_from_initramfs()?;
    fs::write("/proc/self/oom_score_adj", "-1000")
        .context("protect the guest agent from the OOM killer")?;
    let open_files = Rlimit {
        current: Some(1 << 16),
        maximum: Some(1 << 20),
    };
    setrlimit(Resource::Nofile, open_files).context("raise the limit on open files")?;
    set_task_limits().context("limit the number of tasks")?;
    for (name, value) in DESKTOP_SETTINGS {
        if let Err(error) = fs::write(format!("/proc/sys/{name}"), value) {
            warn!(%error, name, "cannot raise a limit");
        }
    }
    devices::create();
    if let Err(error) = jvms::start_watching() {
        warn!(%error, "cannot watch for Java runtimes");
    }
    net::start()
}

/// Sets three limits on tasks (processes and threads): halves the kernel's total, raises the
/// highest process id, and limits each user other than root to three quarters of the new total.
///
/// With the default total, a fork bomb uses up the memory before any `fork` fails. The guest is
/// then too busy reclaiming memory to deliver the host's signals.
fn set_task_limits() -> Result<()> {
    const THREADS_MAX: &str = "/proc/sys/kernel/threads-max";
    let max_tasks = fs::read_to_string(THREADS_MAX)?.trim_end().parse::<u64>()? / 2;
    // The tasks that exist now are nearly all the kernel's own threads, of which each CPU has
    // several. They count against the total, so they are added to leave `max_tasks` for programs.
    let existing_tasks = u64::from(rustix::system::sysinfo().procs);
    fs::write(THREADS_MAX, (max_tasks + existing_tasks).to_string())?;

    // This is the highest value that Linux allows. With the default, a large guest would run out of
    // process ids before it reached `max_tasks`. A kernel that is configured for small systems
    // refuses the value, and keeps its default.
    _ = fs::write("/proc/sys/kernel/pid_max", "4194304");

    // This limit does not apply to root, so the last quarter stays free for the guest agent's
    // threads. A program may raise its own limit up to `maximum`.
    let per_user = Rlimit {
        current: Some(max_tasks / 4 * 3),
        maximum: Some(max_tasks),
    };
    Ok(setrlimit(Resource::Nproc, per_user)?)
}

/// Reseeds the kernel's random number generator, so that all its later output depends on `seed`.
///
/// Guests that resume from one template start with the same generator state. The VMM gives each a
/// new VM generation ID, which also causes a reseed, but in the background, and so perhaps only
/// after the first program has started.
#[expect(unsafe_code, reason = "no crate wraps this ioctl")]
pub fn reseed(seed: &[u8]) -> Result<()> {
    const RNDRESEEDCRNG: Opcode = opcode::none(b'R', 7);
    let mut pool = fs::File::create("/dev/urandom").context("open the random pool")?;
    pool.write_all(seed).context("add to the random pool")?;
    // SAFETY: this ioctl takes no argument.
    match unsafe { ioctl(&pool, NoArg::<RNDRESEEDCRNG>::new()) } {
        // `ENODATA` means that the generator is not initialised yet. The kernel will initialise it
        // from the pool, which now includes `seed`.
        Ok(()) | Err(Errno::NODATA) => Ok(()),
        Err(error) => Err(error).context("reseed the random generator"),
    }
}

/// Powers the VM off at once, without flushing any file system. Returns only if that fails.
pub fn power_off() -> Result<()> {
    reboot(RebootCommand::PowerOff).context("power off")
}
