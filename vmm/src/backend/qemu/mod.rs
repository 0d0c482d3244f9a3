//! The `qemu` back end: QEMU emulates the CPUs. The machine process (belljar's own jailed child
//! process) serves the disks, the socket device and the file system to QEMU over vhost-user. So
//! QEMU itself can open no disk and none of the user's files.

mod emulator;
mod tsc;
mod vhost_user;

use std::convert::Infallible;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use tracing::debug;

pub use self::emulator::{QemuProcess, emulated_cmdline};
use super::{GuestConfig, Launcher, Role, find_program};
use crate::descriptors::Fd;
use crate::devices::DeviceConfig;
use crate::error::{Context, Error};
use crate::file_server::FileServerFactory;
use crate::jail::Jail;
use crate::process::child::Setup;

const PROGRAM: &str = "qemu-system-x86_64";

/// Looks for QEMU on the `PATH`.
pub fn find_qemu() -> Option<PathBuf> {
    find_program(PROGRAM)
}

pub struct Qemu;

impl Launcher for Qemu {
    fn probe(&self, _jail: bool) -> Result<String, Error> {
        Ok(find_qemu().ok_or(Error::QemuMissing)?.display().to_string())
    }

    fn roles(&self, guest: GuestConfig, devices: DeviceConfig) -> Result<Vec<Role>, Error> {
        let program = find_qemu().ok_or(Error::QemuMissing)?;
        debug!(?program, "found QEMU");
        let (machine_ends, qemu_ends) = Sockets::pair().context("create the devices' sockets")?;
        let has_fs = !devices.relay_files;
        Ok(vec![
            Role::QemuDevices(DeviceProcess {
                devices,
                sockets: machine_ends,
            }),
            Role::Qemu(QemuProcess {
                program: program.canonicalize().context("locate QEMU")?.into(),
                guest,
                sockets: qemu_ends,
                has_fs,
            }),
        ])
    }
}

/// One end of each device's vhost-user connection.
#[derive(Serialize, Deserialize)]
struct Sockets {
    root_disk: Fd,
    scratch_disk: Fd,
    vsock: Fd,
    fs: Fd,
}

impl Sockets {
    /// Creates the connections. Returns the machine process's ends, then QEMU's.
    fn pair() -> std::io::Result<(Self, Self)> {
        let pair = || UnixStream::pair().map(|(a, b)| (Fd::new(a), Fd::new(b)));
        let root_disk = pair()?;
        let scratch_disk = pair()?;
        let vsock = pair()?;
        let fs = pair()?;
        let machine_ends = Self {
            root_disk: root_disk.0,
            scratch_disk: scratch_disk.0,
            vsock: vsock.0,
            fs: fs.0,
        };
        let qemu_ends = Self {
            root_disk: root_disk.1,
            scratch_disk: scratch_disk.1,
            vsock: vsock.1,
            fs: fs.1,
        };
        Ok((machine_ends, qemu_ends))
    }
}

/// The machine process of this back end.
#[derive(Serialize, Deserialize)]
pub struct DeviceProcess {
    devices: DeviceConfig,
    sockets: Sockets,
}

impl DeviceProcess {
    /// Builds the devices, enters the jail, and starts a thread for each device that serves it to
    /// QEMU. Exits the process when the supervisor closes its socket, and returns only if the setup
    /// fails.
    pub(super) fn run(
        self,
        setup: Setup,
        file_server: FileServerFactory,
    ) -> Result<Infallible, Error> {
        let devices = self.devices.build(file_server)?;
        let sockets = self.sockets;
        let confined = setup.enter_jail(&Jail::for_machine(&*devices.server, &[]))?;
        // QEMU handles the socket device's third queue, for events, itself.
        vhost_user::attach(devices.vsock, 2, sockets.vsock.into())?;
        if let Some(fs) = devices.fs {
            vhost_user::attach(fs, 2, sockets.fs.into())?;
        }
        vhost_user::attach(devices.root_disk, 1, sockets.root_disk.into())?;
        vhost_user::attach(devices.scratch_disk, 1, sockets.scratch_disk.into())?;
        confined.wait_for_supervisor()
    }
}
