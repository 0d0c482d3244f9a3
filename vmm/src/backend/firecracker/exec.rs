//! The process that enters Firecracker's jail and then becomes Firecracker.

use std::convert::Infallible;
use std::ffi::OsString;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};

use super::PORTS;
use super::config::{Config, socket_for};
use crate::backend::GuestConfig;
use crate::descriptors::{self, Fd};
use crate::error::{Context, Error};
use crate::jail::{Jail, Root};
use crate::process::child::Setup;

/// Firecracker grows its table of descriptors to the limit as it starts. This is room for all of
/// its 1,023 connections.
const OPEN_FILES: u64 = 2048;

/// Its log would otherwise be mixed into the guest's console.
const LOG_TO_STANDARD_ERROR: [&str; 4] = ["--log-path", "/proc/self/fd/2", "--level", "Error"];

#[derive(Serialize, Deserialize)]
pub struct FirecrackerProcess {
    program: OsString,
    /// Without one, Firecracker only prints its version.
    machine: Option<Machine>,
    #[serde(skip)]
    root: Root,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Machine {
    pub guest: GuestConfig,
    pub root_disk: Fd,
    pub scratch_disk: Fd,
    /// Takes a listener for each of [`PORTS`] to the machine process.
    pub listeners: Fd,
}

impl FirecrackerProcess {
    pub(super) fn new(program: PathBuf, machine: Option<Machine>) -> Self {
        Self {
            program: program.into(),
            machine,
            root: Root::default(),
        }
    }

    pub(in crate::backend) fn socket_dir(&self) -> Option<PathBuf> {
        Some(self.machine.as_ref()?.guest.socket_dir.clone().into())
    }

    pub(in crate::backend) fn enter_namespaces(&mut self) -> Result<(), Error> {
        self.root = Root::for_firecracker(self.program.as_ref())?;
        Ok(())
    }

    pub(in crate::backend) fn run(self, setup: Setup) -> Result<Infallible, Error> {
        limit_open_files().context("set Firecracker's limit on open files")?;
        let mut command = Command::new(&self.program);
        command.stdin(File::open("/dev/null").context("open /dev/null")?);
        let mut jail = Jail::for_firecracker(self.program.as_ref(), &self.root);
        let config;
        match &self.machine {
            None => {
                command.arg("--version");
            }
            Some(machine) => {
                machine.listen(&self.root)?;
                config = machine.config()?;
                command.args(["--no-api", "--config-file", &config.inherited_path()?]);
                command.args(LOG_TO_STANDARD_ERROR);
                let GuestConfig {
                    kernel, initramfs, ..
                } = &machine.guest;
                let to_read = [kernel, initramfs, &machine.root_disk].map(Fd::as_fd);
                jail = jail.with_vm(&to_read, machine.scratch_disk.as_fd());
            }
        }
        let _confined = setup.enter_jail(&jail)?;
        Err(command.exec()).context(
            "run Firecracker, which must be a binary that needs only the system's libraries",
        )
    }
}

impl Machine {
    /// Makes the sockets that Firecracker connects to, in what becomes its working directory.
    fn listen(&self, root: &Root) -> Result<(), Error> {
        if !matches!(root, Root::Own) {
            enter_afresh(self.guest.socket_dir.as_ref())
                .context("make the directory for Firecracker's sockets")?;
        }
        let pass_on = || -> io::Result<()> {
            let machine = UnixStream::from(self.listeners.as_fd().try_clone_to_owned()?);
            PORTS.into_iter().try_for_each(|port| {
                let listener = UnixListener::bind(socket_for(port))?;
                descriptors::send(&machine, 0, Some(listener.as_fd()))
            })
        };
        pass_on().context("listen for Firecracker's connections")
    }

    fn config(&self) -> Result<Fd, Error> {
        let config = Config {
            kernel: self.guest.kernel.inherited_path()?,
            initramfs: self.guest.initramfs.inherited_path()?,
            root_disk: self.root_disk.inherited_path()?,
            scratch_disk: self.scratch_disk.inherited_path()?,
            cpus: self.guest.cpus,
            memory_mib: self.guest.memory_mib,
        };
        let write = || -> io::Result<Fd> {
            let mut file = File::from(memfd_create("firecracker.json", MemfdFlags::CLOEXEC)?);
            file.write_all(config.to_json().to_string().as_bytes())?;
            Ok(Fd::new(file))
        };
        write().context("write Firecracker's configuration")
    }
}

fn enter_afresh(directory: &Path) -> io::Result<()> {
    // A supervisor that was killed leaves it behind.
    if directory.exists() {
        fs::remove_dir_all(directory)?;
    }
    DirBuilder::new().mode(0o700).create(directory)?;
    std::env::set_current_dir(directory)
}

fn limit_open_files() -> rustix::io::Result<()> {
    let allowed = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
    let (current, maximum) = [Some(allowed.min(OPEN_FILES)); 2].into();
    setrlimit(Resource::Nofile, Rlimit { current, maximum })
}
