//! The first steps of a child process: it sheds what it inherited and takes its order.

#![expect(unsafe_code, reason = "closes descriptors that nothing owns")]

use std::convert::Infallible;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::process::{
    Pid, Resource, Rlimit, Signal, getppid, getrlimit, set_parent_process_death_signal, setrlimit,
};
use vmm_sys_util::signal::{Error as SignalError, block_signal};

use super::{CHILD_NAME, ChildConfig, ChildRole, READY};
use crate::error::{Context, Error};
use crate::jail::{self, Jail};
use crate::{descriptors, fatal};

static INITIALISED: AtomicBool = AtomicBool::new(false);

/// In a child process, receives the role, passes it to `run_role` and never returns. In any other
/// process, returns at once.
pub fn init<R: ChildRole>(run_role: impl FnOnce(R, Setup) -> Result<Infallible, Error>) {
    if std::env::args_os()
        .next()
        .is_some_and(|name| name == CHILD_NAME)
    {
        fatal::exit_on_panic();
        let Err(error) = run(run_role);
        fatal::fail(None, &error);
    }
    INITIALISED.store(true, Ordering::Relaxed);
}

/// Without [`init`], a child would run the program's own `main`.
pub(super) fn check_initialised() -> Result<(), Error> {
    INITIALISED
        .load(Ordering::Relaxed)
        .then_some(())
        .ok_or(Error::NotInitialised)
}

fn run<R: ChildRole>(
    run_role: impl FnOnce(R, Setup) -> Result<Infallible, Error>,
) -> Result<Infallible, Error> {
    // A jail holds the thread that enters it and those that start later, and no others.
    let threads = std::fs::read_dir("/proc/self/task").context("list this process's threads")?;
    if threads.count() != 1 {
        return Err(Error::NotInitialised);
    }
    block_stop_signals().context("block signals")?;
    close_inherited().context("close inherited descriptors")?;
    set_limits().context("set the machine's resource limits")?;
    // `/proc/self/exe` would otherwise show as "exe".
    rustix::thread::set_name(c"belljar-machine").context("name the machine's process")?;

    let link = io::stdin().as_fd().try_clone_to_owned();
    let link = UnixStream::from(link.context("reach the supervisor")?);
    let mut order: ChildConfig<R> =
        descriptors::receive_message(&link).context("read the machine's plan")?;
    if order.jail {
        order.role.enter_namespaces()?;
    }
    jail::drop_privileges().context("drop the machine's privileges")?;

    // This outlasts `exec`, and works on a process that is stopped or taken over. It follows the
    // thread that started us, which is the monitor's and lives as long as we do.
    set_parent_process_death_signal(Some(Signal::KILL)).context("follow the supervisor")?;
    if u32::try_from(Pid::as_raw(getppid())) != Ok(order.supervisor) {
        std::process::exit(1);
    }
    run_role(
        order.role,
        Setup {
            link,
            jail: order.jail,
        },
    )
}

/// A service manager signals every process at once, but the machine must outlast the command's
/// grace period. QEMU installs handlers of its own, so these are blocked rather than ignored.
fn block_stop_signals() -> io::Result<()> {
    for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGTERM] {
        match block_signal(signal) {
            Ok(()) | Err(SignalError::SignalAlreadyBlocked(_)) => {}
            Err(error) => return Err(io::Error::other(error.to_string())),
        }
    }
    Ok(())
}

fn close_inherited() -> io::Result<()> {
    // SAFETY: `main` has only just begun and never resumes, so nothing will use these again.
    match unsafe { libc::syscall(libc::SYS_close_range, 3_u32, u32::MAX, 0_u32) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

fn set_limits() -> io::Result<()> {
    // Each connection and each open file of the guest's is a descriptor here.
    let maximum = getrlimit(Resource::Nofile).maximum;
    let current = maximum;
    setrlimit(Resource::Nofile, Rlimit { current, maximum })?;
    // A core dump would be a copy of the guest's memory.
    let (current, maximum) = (Some(0), Some(0));
    Ok(setrlimit(Resource::Core, Rlimit { current, maximum })?)
}

/// A child that is still setting up. It has one thread, and has seen nothing from the guest.
pub struct Setup {
    link: UnixStream,
    jail: bool,
}

impl Setup {
    /// Enters `jail`, unless the user did without, and tells the supervisor that all is well.
    pub fn enter_jail(mut self, jail: &Jail<'_>) -> Result<Confined, Error> {
        if self.jail {
            jail.enter()?;
        }
        self.link
            .write_all(&READY)
            .context("answer the supervisor")?;
        Ok(Confined { link: self.link })
    }
}

/// A child that may start threads and face the guest.
pub struct Confined {
    link: UnixStream,
}

impl Confined {
    /// Leaves the work to the other threads, and exits when the supervisor lets go.
    pub fn wait_for_supervisor(mut self) -> ! {
        // An error means the same as the end.
        let _ = io::copy(&mut self.link, &mut io::sink());
        std::process::exit(0)
    }
}
