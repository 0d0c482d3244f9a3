//! The process that enters Firecracker's jail and then executes Firecracker.
//!
//! Firecracker passes the guest's vsock connections to Unix sockets. This process creates those
//! sockets, and sends them to the machine process (belljar's jailed child process), which accepts
//! the connections.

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
use tracing::debug;

use super::PORTS;
use super::config::{Config, socket_for};
use crate::backend::GuestConfig;
use crate::descriptors::{self, Fd};
use crate::error::{Context, Error};
use crate::jail::{Jail, Root};
use crate::process::child::Setup;

/// At its start, Firecracker grows its descriptor table to the limit on open files, so that limit
/// is kept low. This is enough for its maximum of 1,023 connections.
const MAX_OPEN_FILES: u64 = 2048;

/// Without these options, Firecracker's log would be mixed into the guest's console.
const LOG_TO_STANDARD_ERROR: [&str; 4] = ["--log-path", "/proc/self/fd/2", "--level", "Error"];

/// The configuration of the process that becomes Firecracker.
#[derive(Serialize, Deserialize)]
pub struct FirecrackerProcess {
    program: OsString,
    /// The VM to run. If this is `None`, Firecracker only prints its version.
    vm: Option<VmConfig>,
    #[serde(skip)]
    root: Root,
}

/// The guest, the disks and the sockets of the VM that Firecracker runs.
#[derive(Serialize, Deserialize)]
pub(super) struct VmConfig {
    pub guest: GuestConfig,
    pub root_disk: Fd,
    pub scratch_disk: Fd,
    /// The socket on which a listener for each of [`PORTS`] is sent to the machine process.
    pub listeners: Fd,
}

impl FirecrackerProcess {
    pub(super) fn new(program: PathBuf, vm: Option<VmConfig>) -> Self {
        Self {
            program: program.into(),
            vm,
            root: Root::default(),
        }
    }

    /// Returns the host's directory for the sockets, or `None` if no VM is run. The directory is
    /// created only if Firecracker gets no private root.
    pub(in crate::backend) fn socket_dir(&self) -> Option<PathBuf> {
        Some(self.vm.as_ref()?.guest.socket_dir.clone().into())
    }

    /// Moves this process to a private root directory and an empty network namespace, if the host
    /// allows that, and records the result for the jail.
    pub(in crate::backend) fn enter_namespaces(&mut self) -> Result<(), Error> {
        self.root = Root::for_firecracker(self.program.as_ref())?;
        Ok(())
    }

    /// Creates the VM's sockets and configuration, enters the jail, and replaces this process with
    /// Firecracker. Without a VM, runs `firecracker --version`. Returns only on failure.
    pub(in crate::backend) fn run(self, setup: Setup) -> Result<Infallible, Error> {
        limit_open_files().context("set Firecracker's limit on open files")?;
        let mut command = Command::new(&self.program);
        command.stdin(File::open("/dev/null").context("open /dev/null")?);
        let mut jail = Jail::for_firecracker(self.program.as_ref(), &self.root);
        let config;
        match &self.vm {
            None => {
                command.arg("--version");
            }
            Some(vm) => {
                vm.create_and_send_listeners(&self.root)?;
                config = vm.write_config()?;
                command.args(["--no-api", "--config-file", &config.inherited_path()?]);
                command.args(LOG_TO_STANDARD_ERROR);
                let GuestConfig {
                    kernel, initramfs, ..
                } = &vm.guest;
                let to_read = [kernel, initramfs, &vm.root_disk].map(Fd::as_fd);
                jail = jail.with_vm(&to_read, vm.scratch_disk.as_fd());
            }
        }

        let _confined = setup.enter_jail(&jail)?;
        // belljar builds this command line, and nothing in it comes from the user's command.
        debug!(?command, "executing Firecracker");
        Err(command.exec()).context(
            "run Firecracker, which must be a binary that needs only the system's libraries",
        )
    }
}

impl VmConfig {
    /// Creates the sockets that Firecracker connects to, in the working directory, and sends them
    /// to the machine process. Without a private root, this first recreates the socket directory
    /// and makes it the working directory.
    fn create_and_send_listeners(&self, root: &Root) -> Result<(), Error> {
        if !matches!(root, Root::Private) {
            debug!(path = ?self.guest.socket_dir, "creating Firecracker's socket directory");
            recreate_and_enter(self.guest.socket_dir.as_ref())
                .context("make the directory for Firecracker's sockets")?;
        }
        let send_listeners = || -> io::Result<()> {
            let machine_process = UnixStream::from(self.listeners.as_fd().try_clone_to_owned()?);
            PORTS.into_iter().try_for_each(|port| {
                let listener = UnixListener::bind(socket_for(port))?;
                descriptors::send(&machine_process, 0, Some(listener.as_fd()))
            })
        };
        send_listeners().context("listen for Firecracker's connections")
    }

    /// Writes Firecracker's configuration to a memfd, and returns the memfd. Keeps the kernel, the
    /// initramfs and the disks open across `exec`, because the configuration names their
    /// descriptors.
    fn write_config(&self) -> Result<Fd, Error> {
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

/// Deletes `directory` with its contents, creates it again for this user only, and makes it the
/// working directory.
fn recreate_and_enter(directory: &Path) -> io::Result<()> {
    // A supervisor that was killed leaves the directory behind.
    if directory.exists() {
        fs::remove_dir_all(directory)?;
    }
    DirBuilder::new().mode(0o700).create(directory)?;
    std::env::set_current_dir(directory)
}

/// Sets both limits on open files to [`MAX_OPEN_FILES`], or to the hard limit if that is lower.
fn limit_open_files() -> rustix::io::Result<()> {
    let allowed = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
    let limit = Some(allowed.min(MAX_OPEN_FILES));
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: limit,
            maximum: limit,
        },
    )
}
