//! Templates: a guest that was stopped at its ready point, for later ones to start from.
//!
//! A machine of its own makes one. It has no disk, share or socket, so nothing of a sandbox can be in
//! a template. Its devices never answer, so all that the guest has asked of them still waits in its
//! queues, and the devices of each later machine take it from there.

mod create;
mod store;

use std::fs::File;
use std::io;

use serde::{Deserialize, Serialize};

pub use self::create::TemplateProcess;
pub use self::store::Template;
use super::bus::Journal;
use super::{arch, ram};
use crate::descriptors::Fd;

/// A template's two files.
#[derive(Serialize, Deserialize)]
pub struct Files {
    state: Fd,
    memory: Fd,
}

/// All but the memory's contents. Only the program that wrote it reads it, so it has no version.
#[derive(Serialize, Deserialize)]
pub struct Saved {
    pub machine: arch::State,
    pub devices: Journal,
    extents: Vec<ram::Extent>,
}

impl Files {
    /// Maps the template into `memory`, and closes its files.
    pub fn load(self, memory: &vm_memory::GuestMemoryMmap) -> io::Result<Saved> {
        let saved: Saved = serde_json::from_str(&io::read_to_string(self.state.into::<File>())?)?;
        ram::restore(memory, &self.memory.into(), &saved.extents)?;
        Ok(saved)
    }
}
