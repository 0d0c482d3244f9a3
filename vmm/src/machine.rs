//! The supervisor's handle on a running machine.

use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::net::UnixStream;
use std::path::Path;

use crate::backend::kvm::Template;
use crate::backend::{GuestConfig, Role};
use crate::descriptors::Fd;
use crate::devices::{DeviceConfig, FileServerConfig};
use crate::error::{Context, Error};
use crate::event::Event;
use crate::exit::Exit;
use crate::process::child;
use crate::process::monitor::Monitor;
use crate::spec::{Spec, check_resources};

/// Set to 1, it makes every back end carry the shares over vsock, as Firecracker has to.
const RELAY_VARIABLE: &str = "BELLJAR_RELAY_FILES";

/// Call this first in `main`, before any thread starts.
///
/// A machine's processes are the calling program, run again. In those processes this function does
/// their work and never returns. In any other process it returns at once.
pub fn init() {
    child::init(Role::run);
}

/// Starts a machine, and returns once its processes are in their jails and the guest is booting.
pub fn launch(spec: Spec) -> Result<Machine, Error> {
    check_resources(spec.cpus, spec.memory_bytes)?;
    let guest = GuestConfig {
        kernel: Fd::new(open("kernel", &spec.kernel, false)?),
        kernel_patches_itself: spec.kernel_patches_itself,
        initramfs: Fd::new(open("initramfs", &spec.initramfs, false)?),
        cpus: spec.cpus,
        memory_mib: spec.memory_bytes >> 20,
        socket_dir: spec.socket_dir.into(),
    };
    let scratch_disk = open("scratch disk", &spec.scratch_disk, true)?;
    // Two guests would wreck one file system. A host without locks goes unprotected.
    if let Err(TryLockError::WouldBlock) = scratch_disk.try_lock() {
        return Err(Error::DiskInUse(spec.scratch_disk));
    }
    let (events, events_sender) = UnixStream::pair().context("create a socket pair")?;
    let devices = DeviceConfig {
        root_disk: Fd::new(open("root disk", &spec.root_disk, false)?),
        scratch_disk: Fd::new(scratch_disk),
        events: Fd::new(events_sender),
        files: FileServerConfig::new(spec.files),
        relay_files: std::env::var_os(RELAY_VARIABLE).is_some_and(|value| value == "1"),
    };
    let launcher = spec.backend.launcher();
    let resume = |templates| launcher.resume(&guest, &devices, spec.jail, templates);
    let resumed = spec.templates.as_ref().map_or(Ok(None), resume);
    let boot = || Monitor::start(launcher.roles(guest, devices)?, spec.jail);
    let (monitor, origin) = match resumed {
        Ok(Some((monitor, template))) => (monitor, Origin::Template(template)),
        Ok(None) => (boot()?, Origin::Cold),
        Err(error) => (boot()?, Origin::ColdAfter(error)),
    };
    Ok(Machine {
        monitor,
        events,
        origin,
    })
}

fn open(what: &'static str, path: &Path, write: bool) -> Result<File, Error> {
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
    /// It booted.
    Cold,
    /// It booted, because a template could not be made or used.
    ColdAfter(Error),
    /// It went on from this template.
    Template(Template),
}

/// A running machine. Dropping it kills and reaps its processes, and they die with this one.
pub struct Machine {
    monitor: Monitor,
    events: UnixStream,
    origin: Origin,
}

impl Machine {
    /// How its guest was started.
    pub fn origin(&self) -> &Origin {
        &self.origin
    }

    /// Waits for the next thing that happens. Returns `None` once the machine has ended.
    pub fn next_event(&self) -> io::Result<Option<Event>> {
        Event::receive(&self.events)
    }

    /// Waits until the machine has ended and its processes are reaped.
    pub fn wait(&self) -> Exit {
        self.monitor.wait()
    }

    /// The last 64 KiB of the serial console. This is the guest's text, not escaped.
    pub fn console(&self) -> String {
        self.monitor.console()
    }

    /// Ends the machine at once, as pulling its plug would. Does not wait.
    pub fn kill(&self) {
        self.monitor.kill();
    }

    /// The ids of the machine's processes: the one with the devices, then any other.
    pub fn pids(&self) -> Vec<u32> {
        self.monitor.pids().to_vec()
    }
}
