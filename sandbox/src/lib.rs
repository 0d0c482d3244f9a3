//! Decides what a sandbox runs, and hands the result to `belljar-supervisor`.
//!
//! 1. A [`Builder`] collects a request: flags, policy files and a coding agent's recipe.
//! 2. `plan()` turns the request into a [`Plan`], which holds the final `Spec`. It starts no VM and
//!    downloads nothing, so a program can call it just to see what a start would do.
//! 3. `fetch` gets the image and the kernel, and builds the layers that are not cached.
//! 4. The supervisor boots the guest.

pub mod build;
pub mod config;
mod defaults;
pub mod devcontainer;
pub mod doctor;
pub mod download_cache;
mod event;
mod fetch;
mod fetch_indexes;
mod git;
mod host_info;
mod host_tools;
mod plan;
pub mod recipe;
mod request;
mod sandbox;
pub mod scaffold;
mod text_file;
pub mod tools;
pub mod usage;

pub use belljar_policy as policy;
pub use belljar_protocol::{CA_BUNDLE, tree};
pub use belljar_supervisor::spec::{MachineOptions, Vmm};
pub use belljar_supervisor::{
    AnyError, Backend, Chunk, Command, Death, DeathCause, Details, Diagnostic, Dirs, Error,
    ErrorReport, ExitStatus, FailedStart, Finished, Interrupter, Logs, MachineError, Name, Outcome,
    Output, Process, ProcessHandle, Result, RunEvent, Source, Status, Step, StoredSandbox, Stream,
    Summary, TIMED_OUT, TempPath, Terminal, TerminalFilter, WindowSize, desktop, egress, files,
    json, printable, real_path, spec, workspace,
};

pub use event::{Event, LoginSource, Quiet, Reporter, upgrade_base, with_host_packages};
pub use host_info::{missing_packages, resolve_backend};
pub use plan::Plan;
pub use request::PolicyFiles;
pub use sandbox::{Builder, Sandbox};

/// The store of images and kernels.
pub mod images {
    pub use belljar_images::{
        BASE, Error, Image, ImageConfig, Kernel, KernelChoice, Listing, Modules, PREVIOUS_BASE,
        Progress, Result, Store, Tag, packages,
    };
}

#[cfg(feature = "fuzz")]
#[doc(hidden)]
pub mod fuzz {
    pub use crate::build::fuzz::dockerfile;
}
