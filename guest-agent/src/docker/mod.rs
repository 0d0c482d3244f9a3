//! The guest's Docker engine. The agent holds its socket, and starts it for the first client.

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

pub use self::runtime::stand_in;
use crate::disks::Disks;
use crate::process::{DEFAULT_PATH, Processes};

const SOCKET: &str = "/run/docker.sock";
const DATA: &str = "/var/lib/docker";
const LOG: &str = "/var/log/dockerd.log";
const LOG_LINES_SHOWN: usize = 5;

/// An engine that is ready to be started.
pub struct Engine {
    listener: UnixListener,
    log: File,
    /// Containers of an earlier start may be meant to come back by themselves.
    has_containers: bool,
}

impl Engine {
    /// Call this before the shares are mounted, so that none of its files can be the host's.
    pub fn prepare(disks: &Disks, ca_pem: &str, env: &[(OsString, OsString)]) -> Result<Self> {
        // An overlay cannot be the upper layer of the containers' overlays.
        for directory in [
            disks.docker(),
            DATA.into(),
            Path::new(LOG).with_file_name(""),
        ] {
            fs::create_dir_all(directory)?;
        }
        rustix::mount::mount_bind(disks.docker(), DATA).context("mount Docker's data")?;
        runtime::install(ca_pem, env)?;
        let listener = UnixListener::bind(SOCKET).with_context(|| format!("listen on {SOCKET}"))?;
        // The boundary is round the guest, and holds against its root too.
        fs::set_permissions(SOCKET, fs::Permissions::from_mode(0o666))?;
        let containers = fs::read_dir(Path::new(DATA).join("containers"));
        Ok(Self {
            listener,
            log: File::create(LOG).with_context(|| format!("create {LOG}"))?,
            has_containers: containers.is_ok_and(|mut entries| entries.next().is_some()),
        })
    }

    /// Runs the engine whenever a client waits and it is not running.
    pub fn serve(self, processes: Arc<Processes>) -> io::Result<()> {
        crate::spawn(move || {
            if !self.has_containers {
                until_readable(&self.listener);
            }
            loop {
                match self.start(&processes) {
                    Ok(engine) => until_readable(&engine),
                    Err(error) => drop(writeln!(&self.log, "cannot start /bin/sh: {error}")),
                }
                self.turn_away();
                until_readable(&self.listener);
            }
        })
    }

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

    /// Tells the clients that wait why the engine has ended. They would otherwise wait for ever.
    fn turn_away(&self) {
        let log = fs::read(LOG).unwrap_or_default();
        let log = String::from_utf8_lossy(&log);
        let mut last: Vec<&str> = log.lines().rev().take(LOG_LINES_SHOWN).collect();
        last.reverse();
        let text = format!(
            "the guest's Docker engine ended. From {LOG}:\n{}",
            last.join("\n")
        );
        let reply = format!(
            "HTTP/1.1 500 Internal Server Error\r\nConnection: close\r\n\
             Content-Type: text/plain\r\nContent-Length: {}\r\n\r\n{text}",
            text.len()
        );
        // A client that has gone needs no answer.
        let _ = self.listener.set_nonblocking(true);
        while let Ok((mut client, _)) = self.listener.accept() {
            let _ = client.set_read_timeout(Some(Duration::from_secs(1)));
            let _ = client.read(&mut [0; 4096]);
            let _ = client.write_all(reply.as_bytes());
        }
    }
}

fn until_readable(fd: &impl AsFd) {
    while poll(&mut [PollFd::new(fd, PollFlags::IN)], None) == Err(Errno::INTR) {}
}
