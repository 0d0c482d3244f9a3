//! The `firecracker` back end: the user's own Firecracker runs the CPUs and every device. The
//! machine process (belljar's jailed child process) accepts the guest's vsock connections from
//! Firecracker, and passes them to the supervisor (the unjailed process that launched the VM).
//!
//! Firecracker has no file system device, so the machine process serves the host's shared
//! directories over some of those connections.

mod config;
pub(crate) mod disk_watch;
mod exec;
mod program;

use std::convert::Infallible;
use std::io;
use std::os::unix::net::{UnixListener, UnixStream};

use serde::{Deserialize, Serialize};
use tracing::warn;

pub use self::exec::FirecrackerProcess;
use self::exec::VmConfig;
use super::{GuestConfig, Launcher, Role, kvm};
use crate::descriptors::{self, Fd};
use crate::devices::{DeviceConfig, FileServerMessage, new_relay};
use crate::error::{Context, Error};
use crate::event::{Event, EventSender};
use crate::fatal;
use crate::file_server::FileServerFactory;
use crate::jail::Jail;
use crate::process::child::Setup;
use crate::relay::FILES_PORT;
use crate::virtio::vsock::HOST_PORT;

const MAX_CPUS: u32 = 32;

/// The host's vsock ports, in the order in which their listeners are sent to the machine process.
const PORTS: [u32; 2] = [HOST_PORT, FILES_PORT];

pub struct Firecracker;

impl Launcher for Firecracker {
    fn probe(&self, jail: bool) -> Result<String, Error> {
        let description = program::check_version(program::find()?, jail)?;
        kvm::probe_kvm()?;
        Ok(description)
    }

    fn roles(&self, guest: GuestConfig, devices: DeviceConfig) -> Result<Vec<Role>, Error> {
        if guest.cpus > MAX_CPUS {
            return Err(Error::FirecrackerCpus {
                given: guest.cpus,
                max: MAX_CPUS,
            });
        }
        let (receiver, sender) = UnixStream::pair().context("create a socket pair")?;
        let vm = VmConfig {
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
            Role::Firecracker(FirecrackerProcess::new(program::find()?, Some(vm))),
        ])
    }
}

/// The machine process of this back end. It holds no disk, and never maps the guest's memory.
#[derive(Serialize, Deserialize)]
pub struct SocketProcess {
    events: Fd,
    files: FileServerMessage,
    /// The socket on which a listener for each of [`PORTS`] arrives. Only Firecracker's jail has a
    /// path to those listeners.
    listeners: Fd,
}

impl SocketProcess {
    /// Creates the file server, enters the jail, and starts a thread for each of [`PORTS`] that
    /// accepts Firecracker's connections. Exits the process when the supervisor closes its socket,
    /// and returns only if the setup fails.
    pub(super) fn run(
        self,
        setup: Setup,
        file_server: FileServerFactory,
    ) -> Result<Infallible, Error> {
        let server = self.files.build(file_server)?;
        let confined = setup.enter_jail(&Jail::for_machine(&*server, &[]).allow_accept())?;

        let source: UnixStream = self.listeners.into();
        let agent = receive_listener(&source)?;
        let files = receive_listener(&source)?;
        let (Some(agent), Some(files)) = (agent, files) else {
            // Firecracker's process has failed. The supervisor reports its error.
            confined.wait_for_supervisor()
        };

        // While the supervisor is behind, connections wait in the listener's queue.
        let events = EventSender::blocking(self.events.into());
        spawn_accept_loop("vsock", agent, move |socket| {
            if let Err(error) = events.send(&Event::Connection(socket)) {
                // The socket is closed, which the guest sees.
                warn!(%error, "cannot pass a vsock connection to the supervisor");
            }
        })?;
        let mut relay = new_relay(server);
        spawn_accept_loop("files", files, move |socket| relay.serve(socket))?;
        confined.wait_for_supervisor()
    }
}

/// Waits for a listener from Firecracker's process. Returns `None` if none arrives.
fn receive_listener(source: &UnixStream) -> Result<Option<UnixListener>, Error> {
    match descriptors::receive(source).context("receive a listening socket")? {
        Some((_, Some(fd))) => Ok(Some(fd.into())),
        _ => Ok(None),
    }
}

/// Starts a thread that passes each connection on `listener` to `handle`. If `accept` fails, the
/// process exits.
fn spawn_accept_loop(
    name: &str,
    listener: UnixListener,
    mut handle: impl FnMut(UnixStream) + Send + 'static,
) -> Result<(), Error> {
    let accept_all = move || -> io::Result<()> {
        loop {
            handle(listener.accept()?.0);
        }
    };
    fatal::spawn(name, accept_all).context("start a socket's thread")?;
    Ok(())
}
