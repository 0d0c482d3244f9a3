//! Runs one [`Spec`]: the guest, its processes, the proxy, the shares and the control socket.
//!
//! Every decision has been made before this crate is called. It reads no policy file, recipe or
//! Dockerfile, and it reports [`RunEvent`]s and errors with codes, not advice for the user.
//!
//! - [`start`] boots a guest and returns a [`RunningSandbox`].
//! - [`start_detached`] does the same in a background process.
//! - [`StoredSandbox`] manages any sandbox from any process, through its directory and its socket.

mod clock;
mod console;
mod control;
mod copy;
mod debug_log;
pub mod desktop;
mod detached;
mod dirs;
mod download;
mod dry_run;
pub mod egress;
mod error;
mod event;
mod file_server;
pub mod files;
mod filter;
mod guest;
mod inbox;
pub mod json;
mod name;
mod notifications;
mod outcome;
mod process;
mod process_id;
mod relocate;
mod reserve;
mod running;
mod service;
mod signing;
pub mod spec;
mod start;
mod state;
pub mod step;
mod stop;
mod stored;
mod temp_path;
pub mod text;
pub mod workspace;

pub use belljar_logging::printable;
pub use belljar_protocol::{ExitStatus, WindowSize};
pub use belljar_vmm::{Backend, Error as MachineError};

pub use console::{Chunk, Logs, Source};
pub use debug_log::save_failed_start;
pub use detached::start_detached;
pub use dirs::{Dirs, directory_key, real_path};
pub use download::download;
pub use dry_run::dry_run;
pub use error::{
    AnyError, Death, DeathCause, Details, Diagnostic, Error, ErrorReport, FailedStart, Result,
};
pub use event::{EventFormatter, EventSink, RunEvent, Step};
pub use filter::TerminalFilter;
pub use guest::Stream;
pub use name::Name;
pub use outcome::{Finished, Outcome, TIMED_OUT};
pub use process::{Command, Output, Process, ProcessHandle, Terminal};
pub use relocate::Relocation;
pub use running::RunningSandbox;
pub use spec::Spec;
pub use start::start;
pub use state::Staging;
pub use stop::Interrupter;
pub use stored::{Status, StoredSandbox, Summary};
pub use temp_path::TempPath;

/// Call this first in `main`, before any thread starts.
///
/// The machine process and a detached sandbox's supervisor are this same program, run again. In
/// those processes `init` never returns. A detached supervisor writes its events into the sandbox's
/// output, as `formatter` formats them.
pub fn init(formatter: EventFormatter) {
    belljar_vmm::init(file_server::create);
    detached::init(formatter);
}

#[cfg(feature = "fuzz")]
#[doc(hidden)]
pub mod fuzz {
    pub use crate::guest::fuzz::agent;
}
