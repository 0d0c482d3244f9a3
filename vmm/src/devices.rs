//! Builds the devices that use the host's files and sockets, in the same way for every back end.
//!
//! The supervisor (the process that launches a VM) opens the files, and sends them to its jailed
//! child, the "machine process", which builds the devices.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::descriptors::Fd;
use crate::disk_quota::DiskQuota;
use crate::error::{Context, Error};
use crate::event::EventSender;
use crate::file_server::{FileServer, FileServerConfig, FileServerFactory};
use crate::relay::Relay;
use crate::virtio::block::{Access, Block};
use crate::virtio::fs::Fs;
use crate::virtio::vsock::Vsock;

/// The descriptors and options that the supervisor sends for the devices.
#[derive(Serialize, Deserialize)]
pub struct DeviceConfig {
    pub root_disk: Fd,
    pub scratch_disk: Fd,
    pub disk_reserve_bytes: u64,
    pub events: Fd,
    pub files: FileServerMessage,
    /// Whether the guest's file requests travel over vsock, instead of through a virtio-fs device.
    pub relay_files: bool,
}

/// The devices, not yet attached to a transport. None has started a thread.
pub struct Devices {
    pub root_disk: Block,
    pub scratch_disk: Block,
    pub vsock: Vsock,
    pub fs: Option<Fs>,
    /// The file server, which says what the jail must allow.
    pub server: Arc<dyn FileServer>,
}

impl DeviceConfig {
    /// Creates the file server and the devices, in the machine process.
    pub fn build(self, file_server: FileServerFactory) -> Result<Devices, Error> {
        let server = self.files.build(file_server)?;
        let mut fs = None;
        let mut relay = None;
        if self.relay_files {
            relay = Some(new_relay(server.clone()));
        } else {
            fs = Some(new_fs_device(server.clone())?);
        }

        let events = EventSender::new(self.events.into()).context("set up the event socket")?;
        let disk = |file: Fd, serial, access| {
            Block::new(file.into(), serial, access, events.clone()).context("set up a disk")
        };
        Ok(Devices {
            root_disk: disk(self.root_disk, "root", Access::ReadOnly)?,
            scratch_disk: disk(self.scratch_disk, "scratch", Access::ReadWrite)?
                .with_quota(DiskQuota::new(self.disk_reserve_bytes)),
            vsock: Vsock::new(events, relay).context("set up the socket device")?,
            fs,
            server,
        })
    }
}

/// A [`FileServerConfig`] in the form that is sent to the machine process.
#[derive(Serialize, Deserialize)]
pub struct FileServerMessage {
    bytes: Vec<u8>,
    fds: Vec<Fd>,
}

impl FileServerMessage {
    pub fn new(config: FileServerConfig) -> Self {
        Self {
            bytes: config.bytes,
            fds: config.fds.into_iter().map(Fd::new).collect(),
        }
    }

    /// Creates the file server with `factory`, in the machine process.
    pub fn build(self, factory: FileServerFactory) -> Result<Arc<dyn FileServer>, Error> {
        let config = FileServerConfig {
            bytes: self.bytes,
            fds: self.fds.into_iter().map(Fd::into).collect(),
        };
        let server = factory(config).map_err(|source| Error::Io {
            action: "start the file server",
            source: std::io::Error::other(source),
        })?;
        Ok(server.into())
    }
}

/// Returns a relay that passes its requests to `server`.
pub fn new_relay(server: Arc<dyn FileServer>) -> Relay {
    Relay::new(Arc::new(move |request, reply| {
        server.handle(request, reply)
    }))
}

/// Returns a file system device that passes its requests to `server`.
fn new_fs_device(server: Arc<dyn FileServer>) -> Result<Fs, Error> {
    Fs::new(Arc::new(move |request, reply| {
        server.handle(request, reply)
    }))
    .context("set up the file system device")
}
