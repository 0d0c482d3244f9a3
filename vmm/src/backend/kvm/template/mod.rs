//! Templates: snapshots of a booted guest, from which later guests resume instead of booting.
//!
//! Every guest boots in the same way up to its ready point, where the guest agent first connects to
//! the host. So that boot needs to run only once:
//!
//! 1. A separate process boots a guest ([`create`]). It has no disk, share or socket, so a template
//!    can hold nothing from a sandbox. Its devices accept their setup, but never process a request.
//! 2. At the guest agent's first vsock packet, that process stops the vCPUs. It saves their state,
//!    the RAM, and the journal of the guest's writes to device registers.
//! 3. A later machine process maps the saved RAM copy-on-write, restores the vCPUs, and replays the
//!    journal to set up its real devices. The guest's requests are still waiting in the queues,
//!    which are in RAM, and the real devices now process them. So no device state is ever saved.
//!
//! A resumed guest gets a new VM generation ID, which makes its kernel reseed its random number
//! generator. [`store`] keeps the templates on disk.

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

/// Everything in a template except the contents of RAM. Only the binary that wrote it reads it, so
/// it has no format version.
#[derive(Serialize, Deserialize)]
pub struct SavedState {
    pub machine: arch::State,
    pub devices: Journal,
    extents: Vec<ram::Extent>,
}

impl Files {
    /// Maps the template's RAM into `memory`, closes the files, and returns the rest of the state.
    pub fn load(self, memory: &vm_memory::GuestMemoryMmap) -> io::Result<SavedState> {
        let saved: SavedState =
            serde_json::from_str(&io::read_to_string(self.state.into::<File>())?)?;
        ram::restore(memory, &self.memory.into(), &saved.extents)?;
        Ok(saved)
    }
}
