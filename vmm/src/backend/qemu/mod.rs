//! The `qemu` back end: QEMU emulates the CPUs, and our machine process serves the disks, the
//! socket device and the file system to it over vhost-user. QEMU gets no disk and no workspace.

mod emulator;
mod tsc;
mod vhost_user;

use std::convert::Infallible;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub use self::emulator::{QemuProcess, emulated_cmdline};
use super::{GuestConfig, Launcher, Role, find_program};
use crate::descriptors::Fd;
use crate::devices::DeviceConfig;
use crate::error::{Context, Error};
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
        let (ours, theirs) = Sockets::pair().context("create the devices' sockets")?;
        let has_fs = !devices.relay_files;
        Ok(vec![
            Role::QemuDevices(DeviceProcess {
                devices,
                sockets: ours,
            }),
            Role::Qemu(QemuProcess {
                program: program.canonicalize().context("locate QEMU")?.into(),
                guest,
                sockets: theirs,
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
    fn pair() -> std::io::Result<(Self, Self)> {
        let pair = || UnixStream::pair().map(|(a, b)| (Fd::new(a), Fd::new(b)));
        let (root_disk, scratch_disk, vsock, fs) = (pair()?, pair()?, pair()?, pair()?);
        let ours = Self {
            root_disk: root_disk.0,
            scratch_disk: scratch_disk.0,
            vsock: vsock.0,
            fs: fs.0,
        };
        let theirs = Self {
            root_disk: root_disk.1,
            scratch_disk: scratch_disk.1,
            vsock: vsock.1,
            fs: fs.1,
        };
        Ok((ours, theirs))
    }
}

/// The machine process of this back end.
#[derive(Serialize, Deserialize)]
pub struct DeviceProcess {
    devices: DeviceConfig,
    sockets: Sockets,
}

impl DeviceProcess {
    pub(super) fn run(self, setup: Setup) -> Result<Infallible, Error> {
        let (devices, sockets) = (self.devices.build()?, self.sockets);
        let confined = setup.enter_jail(&Jail::for_machine(&devices.server, &[]))?;
        // QEMU keeps the socket device's third queue, for events, to itself.
        vhost_user::attach(devices.vsock, 2, sockets.vsock.into())?;
        if let Some(fs) = devices.fs {
            vhost_user::attach(fs, 2, sockets.fs.into())?;
        }
        vhost_user::attach(devices.root_disk, 1, sockets.root_disk.into())?;
        vhost_user::attach(devices.scratch_disk, 1, sockets.scratch_disk.into())?;
        confined.wait_for_supervisor()
    }
}
