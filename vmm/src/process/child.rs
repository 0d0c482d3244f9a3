//! The start of a child process that runs part of a VM: the child closes what it inherited,
//! receives its configuration from its parent (the "supervisor"), drops its privileges and enters
//! its jail.

#![expect(unsafe_code, reason = "closes descriptors that nothing owns")]

use std::convert::Infallible;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::process::{
    Pid, Resource, Rlimit, Signal, getppid, getrlimit, set_parent_process_death_signal, setrlimit,
};
use tracing::level_filters::LevelFilter;
use tracing::{debug, info};
use vmm_sys_util::signal::{Error as SignalError, block_signal};

use super::{CHILD_NAME, ChildConfig, ChildRole, READY};
use crate::error::{Context, Error};
use crate::jail::{self, Jail};
use crate::{descriptors, fatal};

static INIT_CALLED: AtomicBool = AtomicBool::new(false);

/// In a child process, receives the role (the child's job), passes it to `run_role` and never
/// returns. In any other process, records that it was called and returns at once.
pub fn init<R: ChildRole>(run_role: impl FnOnce(R, Setup) -> Result<Infallible, Error>) {
    if std::env::args_os()
        .next()
        .is_some_and(|name| name == CHILD_NAME)
    {
        fatal::exit_on_panic();
        let Err(error) = run(run_role);
        fatal::fail(None, &error, error.child_exit_status());
    }
    INIT_CALLED.store(true, Ordering::Relaxed);
}

/// Fails if [`init`] was not called, because a child would then run the program's own `main`.
pub(super) fn check_init_called() -> Result<(), Error> {
    if !INIT_CALLED.load(Ordering::Relaxed) {
        return Err(Error::InitNotCalled);
    }
    Ok(())
}

/// The `main` of a child process. Blocks the stop signals, closes inherited descriptors, sets the
/// resource limits, and reads the configuration from stdin. Then drops all privileges, arranges to
/// die with the supervisor, and calls `run_role`, which must enter the jail.
fn run<R: ChildRole>(
    run_role: impl FnOnce(R, Setup) -> Result<Infallible, Error>,
) -> Result<Infallible, Error> {
    // A jail applies only to the thread that enters it, and to threads that start later.
    let threads = std::fs::read_dir("/proc/self/task").context("list this process's threads")?;
    if threads.count() != 1 {
        return Err(Error::InitNotCalled);
    }

    block_stop_signals().context("block signals")?;
    close_inherited().context("close inherited descriptors")?;
    set_limits().context("set the machine's resource limits")?;
    // `/proc/self/exe` would otherwise show as "exe".
    rustix::thread::set_name(c"belljar-machine").context("name the machine's process")?;

    let supervisor_socket = io::stdin().as_fd().try_clone_to_owned();
    let supervisor_socket =
        UnixStream::from(supervisor_socket.context("open the socket to the supervisor")?);
    let mut config: ChildConfig<R> = descriptors::receive_message(&supervisor_socket)
        .context("read the machine's configuration")?;
    // The supervisor formatted this level, so it always parses.
    belljar_logging::init_child(config.log_level.parse().unwrap_or(LevelFilter::OFF));

    if config.jail {
        config.role.enter_namespaces()?;
    }
    jail::drop_privileges().context("drop the machine's privileges")?;
    debug!("dropped all capabilities");

    // Have the kernel kill this process when the supervisor dies. This setting survives `exec`, and
    // works even if this process is stopped or compromised. It is tied to the thread that started
    // this process, which is the monitor thread and lives as long as its children.
    set_parent_process_death_signal(Some(Signal::KILL)).context("set the parent death signal")?;
    if u32::try_from(Pid::as_raw(getppid())) != Ok(config.supervisor_pid) {
        // The supervisor died before the signal was set.
        std::process::exit(1);
    }

    run_role(
        config.role,
        Setup {
            supervisor_socket,
            jail: config.jail,
        },
    )
}

/// Blocks the signals that ask a process to stop. A service manager signals every process at once,
/// but the guest must keep running while the supervisor gives the guest's command time to exit. The
/// signals are blocked rather than ignored, because QEMU installs its own handlers.
fn block_stop_signals() -> io::Result<()> {
    for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGTERM] {
        match block_signal(signal) {
            Ok(()) | Err(SignalError::SignalAlreadyBlocked(_)) => {}
            Err(error) => return Err(io::Error::other(error.to_string())),
        }
    }
    Ok(())
}

/// Closes every descriptor except the standard streams.
fn close_inherited() -> io::Result<()> {
    // SAFETY: `main` has only just begun and never resumes, so nothing will use these again.
    match unsafe { libc::syscall(libc::SYS_close_range, 3_u32, u32::MAX, 0_u32) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Raises the limit on open files to its maximum, and disables core dumps.
fn set_limits() -> io::Result<()> {
    // Each of the guest's connections and open files uses a descriptor in this process.
    let maximum = getrlimit(Resource::Nofile).maximum;
    let current = maximum;
    setrlimit(Resource::Nofile, Rlimit { current, maximum })?;
    // A core dump would be a copy of the guest's memory.
    let zero = Rlimit {
        current: Some(0),
        maximum: Some(0),
    };
    Ok(setrlimit(Resource::Core, zero)?)
}

/// A child that is still setting up. It has one thread, and has had no input from the guest.
pub struct Setup {
    supervisor_socket: UnixStream,
    jail: bool,
}

impl Setup {
    /// Enters `jail`, unless the user disabled it, and tells the supervisor that the child is
    /// ready.
    pub fn enter_jail(mut self, jail: &Jail<'_>) -> Result<Confined, Error> {
        if self.jail {
            jail.enter()?;
        } else {
            info!("running without a jail");
        }
        self.supervisor_socket
            .write_all(&READY)
            .context("answer the supervisor")?;
        Ok(Confined {
            supervisor_socket: self.supervisor_socket,
        })
    }
}

/// A child that is set up. It may now start threads and handle input from the guest.
pub struct Confined {
    supervisor_socket: UnixStream,
}

impl Confined {
    /// Blocks this thread until the supervisor closes its socket, and then exits the process.
    pub fn wait_for_supervisor(mut self) -> ! {
        // An error also means that the supervisor is gone.
        let _ = io::copy(&mut self.supervisor_socket, &mut io::sink());
        std::process::exit(0)
    }
}
