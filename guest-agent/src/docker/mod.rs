//! The guest's Docker engine.
//!
//! The guest agent listens on the engine's socket, and starts the engine only when a client
//! connects (socket activation). A sandbox that never uses Docker never runs the engine.

mod runtime;

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use tracing::{debug, warn};

pub use self::runtime::run_if_invoked;
use crate::disks::Disks;
use crate::process::{DEFAULT_PATH, Processes};
use crate::{mounts, threads};

const SOCKET: &str = "/run/docker.sock";
const DATA_DIRECTORY: &str = "/var/lib/docker";
const LOG: &str = "/var/log/dockerd.log";
const LOG_LINES_SHOWN: usize = 5;

/// An engine that is ready to be started.
pub struct Engine {
    listener: UnixListener,
    log: File,
    /// Whether an earlier run left containers. Those may have a restart policy, so the engine then
    /// starts without waiting for a client.
    has_containers: bool,
}

impl Engine {
    /// Mounts Docker's data directory from the writable disk, installs the `runc` wrapper, listens
    /// on the engine's socket, and creates or empties the engine's log. Does not start the engine.
    ///
    /// Call this before the shares (the host's directories) are mounted, so that none of these
    /// files can be written to the host.
    pub fn prepare(disks: &Disks, ca_pem: &str, env: &[(OsString, OsString)]) -> Result<Self> {
        // Docker's data must be outside the root overlay, because an overlay cannot be the upper
        // layer of the containers' overlays.
        for directory in [
            disks.docker(),
            DATA_DIRECTORY.into(),
            Path::new(LOG).with_file_name(""),
        ] {
            fs::create_dir_all(directory)?;
        }
        mounts::bind(&disks.docker(), DATA_DIRECTORY.as_ref()).context("mount Docker's data")?;
        runtime::install(ca_pem, env)?;

        let listener = UnixListener::bind(SOCKET).with_context(|| format!("listen on {SOCKET}"))?;
        // This lets every user become root in the guest, which is safe: the VM is the security
        // boundary.
        fs::set_permissions(SOCKET, fs::Permissions::from_mode(0o666))?;

        // The directory is missing if the engine has never run.
        let containers = fs::read_dir(Path::new(DATA_DIRECTORY).join("containers"));
        Ok(Self {
            listener,
            log: File::create(LOG).with_context(|| format!("create {LOG}"))?,
            has_containers: containers.is_ok_and(|mut entries| entries.next().is_some()),
        })
    }

    /// Starts a thread that starts the engine when a client connects, or at once if an earlier run
    /// left containers. If the engine exits, the waiting clients get an error, and the next client
    /// starts it again.
    pub fn start_on_demand(self, processes: Arc<Processes>) -> io::Result<()> {
        threads::spawn(move || {
            if !self.has_containers {
                wait_until_readable(&self.listener);
            }
            loop {
                match self.start(&processes) {
                    Ok(pidfd) => {
                        debug!("started the Docker engine");
                        wait_until_readable(&pidfd);
                        debug!("the Docker engine ended");
                    }
                    Err(error) => {
                        warn!(%error, "cannot start the Docker engine");
                        // This repeats the warning for the clients, who are shown the engine's log.
                        _ = writeln!(&self.log, "cannot start /bin/sh: {error}");
                    }
                }
                self.reject_waiting_clients();
                wait_until_readable(&self.listener);
            }
        })
    }

    /// Starts the engine. Returns a pidfd that becomes readable when the engine exits.
    fn start(&self, processes: &Processes) -> io::Result<OwnedFd> {
        let mut command = Command::new("/bin/sh");
        command
            .args(["-ec", include_str!("engine.sh")])
            .env_clear()
            .env("PATH", format!("{}:{DEFAULT_PATH}", runtime::DIRECTORY))
            .process_group(0)
            .stdin(OwnedFd::from(self.listener.try_clone()?))
            .stdout(self.log.try_clone()?)
            .stderr(self.log.try_clone()?);
        processes.start_service(&mut command)
    }

    /// Sends each waiting client an HTTP error with the end of the engine's log. The clients would
    /// otherwise wait for ever.
    fn reject_waiting_clients(&self) {
        let log = fs::read(LOG)
            .inspect_err(|error| warn!(%error, "cannot read {LOG}"))
            .unwrap_or_default();
        let log = String::from_utf8_lossy(&log);
        let mut last_lines: Vec<&str> = log.lines().rev().take(LOG_LINES_SHOWN).collect();
        last_lines.reverse();
        let text = format!(
            "the guest's Docker engine ended. From {LOG}:\n{}",
            last_lines.join("\n")
        );
        let reply = format!(
            "HTTP/1.1 500 Internal Server Error\r\nConnection: close\r\n\
             Content-Type: text/plain\r\nContent-Length: {}\r\n\r\n{text}",
            text.len()
        );

        if let Err(error) = self.listener.set_nonblocking(true) {
            warn!(%error, "cannot make the Docker socket non-blocking");
        }
        while let Ok((mut client, _)) = self.listener.accept() {
            // These fail only if the client has gone or is silent, and so needs no answer.
            _ = client.set_read_timeout(Some(Duration::from_secs(1)));
            _ = client.read(&mut [0; 4096]);
            _ = client.write_all(reply.as_bytes());
        }
    }
}

/// Blocks, with no timeout, until `fd` is readable or `poll` fails.
fn wait_until_readable(fd: &impl AsFd) {
    while poll(&mut [PollFd::new(fd, PollFlags::IN)], None) == Err(Errno::INTR) {}
}
