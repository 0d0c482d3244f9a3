//! Launches a machine, and gives the calling process (the "supervisor") a handle on it. A "machine"
//! is one VM, together with the jailed child processes that run it. A template is a snapshot of a
//! booted guest, from which later guests resume.

use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Instant;

use tracing::{debug, error, info, warn};

use crate::backend::firecracker::disk_watch;
use crate::backend::kvm::Template;
use crate::backend::{Backend, GuestConfig, Role};
use crate::config::{MachineConfig, check_resources};
use crate::descriptors::Fd;
use crate::devices::{DeviceConfig, FileServerMessage};
use crate::disk_quota::DiskQuota;
use crate::error::{Context, Error};
use crate::event::{Event, EventSender};
use crate::exit::Exit;
use crate::file_server::FileServerFactory;
use crate::process::child;
use crate::process::monitor::Monitor;

/// If this variable is 1, every back end carries the guest's file requests over vsock, as
/// `firecracker` always does.
const RELAY_VARIABLE: &str = "BELLJAR_RELAY_FILES";

/// Call this first in `main`, before any thread starts.
///
/// A machine's processes are the calling program, run again. In those processes this function does
/// their work and never returns. In any other process it returns at once.
///
/// The machine process calls `file_server` to create the server for the guest's FUSE requests.
pub fn init(file_server: FileServerFactory) {
    child::init(|role: Role, setup| role.run(setup, file_server));
}

/// Starts a machine, and returns once its processes are in their jails. The guest may still be
/// booting. If a template is wanted and none exists, this first boots another guest to create one.
/// If the template cannot be used, the guest boots normally.
///
/// Locks the scratch disk, and fails if another machine holds that lock.
///
/// This function logs in the current span. So do the child processes and the guest's console, until
/// they end.
pub fn launch(config: MachineConfig) -> Result<Machine, Error> {
    info!(
        backend = %config.backend,
        cpus = config.cpus,
        memory_mib = config.memory_bytes >> 20,
        jail = config.jail,
        templates = config.templates.is_some(),
        "launching the machine"
    );
    let started = Instant::now();
    let result = start_machine(config);
    let elapsed = started.elapsed();
    match &result {
        Ok(machine) => info!(?elapsed, pids = ?machine.pids(), "launched the machine"),
        Err(error) => error!(
            ?elapsed,
            error = error.with_causes(),
            "cannot launch the machine"
        ),
    }
    result
}

/// Checks the guest's size, opens the machine's files, and locks the scratch disk. Then starts the
/// processes from a template if possible, and otherwise with a normal ("cold") boot.
fn start_machine(config: MachineConfig) -> Result<Machine, Error> {
    check_resources(config.cpus, config.memory_bytes)?;
    let guest = GuestConfig {
        kernel: Fd::new(open("kernel", &config.kernel, false)?),
        kernel_patches_itself: config.kernel_patches_itself,
        initramfs: Fd::new(open("initramfs", &config.initramfs, false)?),
        cpus: config.cpus,
        memory_mib: config.memory_bytes >> 20,
        socket_dir: config.socket_dir.into(),
    };

    let scratch_disk = open("scratch disk", &config.scratch_disk, true)?;
    // Two guests would corrupt one file system.
    match scratch_disk.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => return Err(Error::DiskInUse(config.scratch_disk)),
        Err(TryLockError::Error(error)) => {
            warn!(%error, "cannot lock the scratch disk, using it without a lock")
        }
    }

    let (events, events_sender) = UnixStream::pair().context("create a socket pair")?;
    let mut watch_events = None;
    if config.backend == Backend::Firecracker {
        watch_events = Some(events_sender.try_clone().context("copy a descriptor")?);
    }
    let devices = DeviceConfig {
        root_disk: Fd::new(open("root disk", &config.root_disk, false)?),
        scratch_disk: Fd::new(scratch_disk),
        disk_reserve_bytes: config.disk_reserve_bytes,
        events: Fd::new(events_sender),
        files: FileServerMessage::new(config.files),
        relay_files: std::env::var_os(RELAY_VARIABLE).is_some_and(|value| value == "1"),
    };

    let launcher = config.backend.launcher();
    let mut origin = Origin::ColdBoot;
    if let Some(templates) = &config.templates {
        match launcher.start_from_template(&guest, &devices, config.jail, templates) {
            Ok(Some((monitor, template))) => {
                return Ok(Machine {
                    monitor,
                    events,
                    origin: Origin::Template(template),
                });
            }
            Ok(None) => {}
            Err(error) => {
                warn!(
                    error = error.with_causes(),
                    "cannot use a template, booting instead"
                );
                origin = Origin::ColdBootAfterError(error);
            }
        }
    }

    let monitor = Monitor::start(launcher.roles(guest, devices)?, config.jail)?;
    if let (Some(sender), Some(&firecracker)) = (watch_events, monitor.pids().last()) {
        // The disk is opened again, because a copy of the descriptor would keep the lock.
        let disk = open("scratch disk", &config.scratch_disk, false)?;
        let quota = DiskQuota::new(config.disk_reserve_bytes);
        disk_watch::spawn(firecracker, disk, quota, EventSender::blocking(sender))
            .context("watch the scratch disk")?;
    }
    Ok(Machine {
        monitor,
        events,
        origin,
    })
}

/// Opens one of the machine's files. `what` names the file in the log and in an error.
fn open(what: &'static str, path: &Path, write: bool) -> Result<File, Error> {
    debug!(?path, "opening the {what}");
    let file = File::options().read(true).write(write).open(path);
    file.map_err(|source| Error::Open {
        what,
        path: path.to_owned(),
        source,
    })
}

/// How a guest was started.
#[derive(Debug)]
pub enum Origin {
    /// The guest booted.
    ColdBoot,
    /// The guest booted, because a template could not be created or used.
    ColdBootAfterError(Error),
    /// The guest resumed from this template.
    Template(Template),
}

/// A running machine. Dropping it kills and reaps its processes. They also die if the supervisor
/// does.
pub struct Machine {
    monitor: Monitor,
    events: UnixStream,
    origin: Origin,
}

impl Machine {
    /// Returns how the guest was started.
    pub fn origin(&self) -> &Origin {
        &self.origin
    }

    /// Waits for the next event. Returns `None` once the machine has ended.
    pub fn next_event(&self) -> io::Result<Option<Event>> {
        Event::receive(&self.events)
    }

    /// Waits until the machine has ended and its processes are reaped.
    pub fn wait(&self) -> Exit {
        self.monitor.wait()
    }

    /// Returns the last 64 KiB of the serial console's lines, without the guest agent's log lines.
    /// The text comes from the guest, and is not escaped.
    pub fn console(&self) -> String {
        self.monitor.console()
    }

    /// Kills the machine's processes, with no shutdown of the guest. Does not wait for them to
    /// exit.
    pub fn kill(&self) {
        self.monitor.kill();
    }

    /// Returns the IDs of the child processes: the machine process first, then QEMU or Firecracker.
    pub fn pids(&self) -> Vec<u32> {
        self.monitor.pids().to_vec()
    }
}
