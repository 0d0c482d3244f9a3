//! The `firecracker` back end: the user's own Firecracker runs the CPUs and every device, and our
//! machine process takes the guest's vsock connections from it. Firecracker has no file system
//! device, so the shares travel over some of those.

mod config;
mod exec;
mod program;

use std::convert::Infallible;
use std::io;
use std::os::unix::net::{UnixListener, UnixStream};

use serde::{Deserialize, Serialize};

pub use self::exec::FirecrackerProcess;
use self::exec::Machine;
use super::{GuestConfig, Launcher, Role, kvm};
use crate::descriptors::{self, Fd};
use crate::devices::{DeviceConfig, FileServerConfig, relay_to};
use crate::error::{Context, Error};
use crate::event::{Event, EventSender};
use crate::fatal;
use crate::jail::Jail;
use crate::process::child::Setup;
use crate::relay::FILES_PORT;
use crate::virtio::vsock::HOST_PORT;

const MAX_CPUS: u32 = 32;

/// The host's ports, in the order in which their listeners are passed to the machine.
const PORTS: [u32; 2] = [HOST_PORT, FILES_PORT];

pub struct Firecracker;

impl Launcher for Firecracker {
    fn probe(&self, jail: bool) -> Result<String, Error> {
        let description = program::describe(program::find()?, jail)?;
        kvm::probe_kvm()?;
        Ok(description)
    }

    fn roles(&self, guest: GuestConfig, devices: DeviceConfig) -> Result<Vec<Role>, Error> {
        if guest.cpus > MAX_CPUS {
            return Err(Error::FirecrackerCpus {
                given: guest.cpus,
                most: MAX_CPUS,
            });
        }
        let (receiver, sender) = UnixStream::pair().context("create a socket pair")?;
        let machine = Machine {
            guest,
            root_disk: devices.root_disk,
            scratch_disk: devices.scratch_disk,
            listeners: Fd::new(sender),
        };
        Ok(vec![
            Role::FirecrackerSockets(SocketProcess {
                events: devices.events,
                files: devices.files,
                listeners: Fd::new(receiver),
            }),
            Role::Firecracker(FirecrackerProcess::new(program::find()?, Some(machine))),
        ])
    }
}

/// The machine process of this back end. It holds no disk, and never maps the guest's memory.
#[derive(Serialize, Deserialize)]
pub struct SocketProcess {
    events: Fd,
    files: FileServerConfig,
    /// Brings a listener for each of [`PORTS`], which only Firecracker's jail has a path to.
    listeners: Fd,
}

impl SocketProcess {
    pub(super) fn run(self, setup: Setup) -> Result<Infallible, Error> {
        let server = self.files.build()?;
        let confined = setup.enter_jail(&Jail::for_machine(&server, &[]).accepting())?;

        let source: UnixStream = self.listeners.into();
        let listener = || descriptors::receive(&source).context("receive a listening socket");
        let (Some((_, Some(agent))), Some((_, Some(files)))) = (listener()?, listener()?) else {
            // Firecracker's process has failed, and the supervisor hears from it how.
            confined.wait_for_supervisor()
        };
        // While the supervisor is behind, connections wait in the listener's queue.
        let events = EventSender::blocking(self.events.into());
        take_connections("vsock", agent.into(), move |socket| {
            // A connection that cannot be passed on is closed, which tells the guest.
            let _ = events.send(&Event::Connection(socket));
        })?;
        let mut relay = relay_to(server);
        take_connections("files", files.into(), move |socket| relay.serve(socket))?;
        confined.wait_for_supervisor()
    }
}

fn take_connections(
    name: &str,
    listener: UnixListener,
    mut take: impl FnMut(UnixStream) + Send + 'static,
) -> Result<(), Error> {
    let accept_all = move || -> io::Result<()> {
        loop {
            take(listener.accept()?.0);
        }
    };
    fatal::spawn(name, accept_all).context("start a socket's thread")?;
    Ok(())
}
