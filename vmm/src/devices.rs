//! The devices that reach something on the host, built alike for every back end.

use std::sync::Arc;

use belljar_share::{Handoff, Server};
use serde::{Deserialize, Serialize};

use crate::error::{Context, Error};
use crate::event::EventSender;
use crate::process::descriptors::Fd;
use crate::virtio::block::{Access, Block};
use crate::virtio::fs::Fs;
use crate::virtio::vsock::Vsock;

/// What the supervisor opens for the devices.
#[derive(Serialize, Deserialize)]
pub struct DevicePlan {
    pub root_disk: Fd,
    pub scratch_disk: Fd,
    pub events: Fd,
    pub share_config: Vec<u8>,
    pub share_fds: Vec<Fd>,
}

/// The devices, not yet attached. None has started a thread.
pub struct Devices {
    pub root_disk: Block,
    pub scratch_disk: Block,
    pub vsock: Vsock,
    pub fs: Fs,
    /// The server behind `fs`, which knows what the jail must leave open.
    pub server: Arc<Server>,
}

impl DevicePlan {
    pub fn build(self) -> Result<Devices, Error> {
        let handoff = Handoff {
            config: self.share_config,
            fds: self.share_fds.into_iter().map(Fd::into).collect(),
        };
        let server = Arc::new(Server::new(handoff).context("start the file server")?);
        let handler = server.clone();
        let fs = Fs::new(Arc::new(move |request, reply| {
            handler.handle(request, reply)
        }));
        let events = EventSender::new(self.events.into()).context("set up the event socket")?;
        let disk = |file: Fd, serial, access| {
            Block::new(file.into(), serial, access, events.clone()).context("set up a disk")
        };
        Ok(Devices {
            root_disk: disk(self.root_disk, "root", Access::ReadOnly)?,
            scratch_disk: disk(self.scratch_disk, "scratch", Access::ReadWrite)?,
            vsock: Vsock::new(events).context("set up the socket device")?,
            fs: fs.context("set up the file system device")?,
            server,
        })
    }
}
