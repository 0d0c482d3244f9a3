//! Runs commands in a microVM, with only a working directory and an egress proxy shared in.
//!
//! ```no_run
//! use belljar::{Command, Sandbox};
//!
//! fn main() -> Result<(), Box<dyn std::error::Error>> {
//!     belljar::init();
//!     tokio::runtime::Runtime::new()?.block_on(async {
//!         let sandbox = Sandbox::builder().workspace("my-project").start().await?;
//!         let output = sandbox.spawn(Command::new(["uname", "-a"])).await?.output().await?;
//!         print!("{}", String::from_utf8_lossy(&output.stdout));
//!         sandbox.shutdown().await?;
//!         Ok(())
//!     })
//! }
//! ```
//!
//! | feature | adds |
//! |---|---|
//! | `cli` (default) | the `belljar` program |
//! | `jobs` (default) | the modules `job` and `runner` |

mod init;
pub mod messages;

#[cfg(feature = "jobs")]
pub use belljar_jobs::add_jobs_to_inventory;
#[cfg(feature = "jobs")]
pub use belljar_jobs::{
    Blocked, CancelReason, JobEvent, JobReporter, RunnerEvent, Shortage, job, runner,
};
pub use belljar_sandbox::download_cache;
pub use belljar_sandbox::scaffold;
pub use belljar_sandbox::tools;
pub use belljar_sandbox::usage;
pub use belljar_sandbox::{
    AnyError, Backend, Builder, CA_BUNDLE, Chunk, Command, Death, DeathCause, Details, Diagnostic,
    Dirs, Error, ErrorReport, Event, ExitStatus, FailedStart, Finished, Interrupter, LoginSource,
    Logs, MachineError, MachineOptions, Name, Outcome, Output, Plan, PolicyFiles, Process,
    ProcessHandle, Quiet, Reporter, Result, RunEvent, Sandbox, Source, Status, Step, StoredSandbox,
    Stream, Summary, TIMED_OUT, TempPath, Terminal, TerminalFilter, Vmm, WindowSize, build, config,
    desktop, devcontainer, doctor, egress, files, images, json, missing_packages, policy,
    printable, real_path, recipe, resolve_backend, spec, tree, upgrade_base, with_host_packages,
    workspace,
};
pub use init::init;

/// Debug logs. Nothing is logged, and no sandbox has a debug log, until [`init`](logging::init) is
/// called or [`layer`](logging::layer) is added to the program's own `tracing` subscriber.
pub mod logging {
    pub use belljar_logging::{Error, Options, init, layer};
}
