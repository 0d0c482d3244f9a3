//! Describes, starts and supervises sandboxes.

pub mod build;
mod builder;
pub mod config;
mod control;
mod copy;
pub mod desktop;
mod detached;
mod dirs;
mod docker;
pub mod doctor;
pub mod egress;
mod error;
pub mod files;
mod filter;
mod guest;
mod process;
pub mod recipe;
mod reporter;
mod sandbox;
mod start;
mod state;
mod stop;
mod text;
pub mod workspace;

pub use belljar_policy as policy;
pub use belljar_protocol::{ExitStatus, WindowSize};
pub use belljar_vmm::{Backend, Error as MachineError};

pub use builder::Builder;
pub use detached::{Chunk, Logs, Source};
pub use dirs::Dirs;
pub use error::{Error, Result};
pub use filter::TerminalFilter;
pub use guest::Stream;
pub use process::{Command, Output, Process, ProcessHandle, Terminal};
pub use reporter::{Quiet, Reporter, with_host_packages};
pub use sandbox::{Finished, Sandbox, TIMED_OUT};
pub use start::Vmm;
pub use state::{Name, Status, StoredSandbox, Summary, json};
pub use stop::Interrupter;
pub use text::printable;

/// The store of images and kernels.
pub mod images {
    pub use belljar_images::{
        BASE, Error, Image, ImageConfig, Kernel, KernelChoice, Listing, Modules, Progress, Result,
        Store, Tag, packages,
    };
}

/// Call this first in `main`, before any thread starts.
///
/// A sandbox's machine, and a detached one's supervisor, are this same program run again. In those
/// processes `init` never returns.
pub fn init() {
    belljar_vmm::init();
    detached::init();
}

#[cfg(feature = "fuzz")]
#[doc(hidden)]
pub mod fuzz {
    pub use crate::build::fuzz::dockerfile;
    pub use crate::guest::fuzz::agent;
}
