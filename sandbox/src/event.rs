//! The events and progress that the library reports to the program that uses it, such as the
//! command line.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use belljar_images::{Progress, Store, packages};
use belljar_policy::Notice;
use belljar_supervisor::{Diagnostic, ErrorReport, EventSink, Name, Result, RunEvent};

use crate::tools::{Unreadable, Used};

/// Something that the user may want to know. Text from a guest or a project's file is escaped.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "each variant's comment describes its fields")]
pub enum Event {
    /// Something happened in a sandbox that is starting or running.
    Run(RunEvent),
    /// The policy has settings that were ignored, limited or imported, or that deserve a warning.
    PolicyNotices(Vec<Notice>),
    /// KVM cannot be used and the user chose no back end, so QEMU emulates the guest, which is
    /// slow.
    Emulated,
    /// The workspace is this parent of the directory that the sandbox was started in.
    ParentShared(PathBuf),
    /// The workspace has a project's file of its own, and is inside this git checkout. So git finds
    /// no repository in the guest.
    CheckoutNotShared(PathBuf),
    /// The `base` image was rebuilt with this release's programs. The old one is kept as
    /// [`PREVIOUS_BASE`](belljar_images::PREVIOUS_BASE).
    BaseUpgraded,
    /// The `base` image is from an earlier release and could not be rebuilt. The start goes on.
    BaseUpgradeFailed(ErrorReport),

    /// The coding agent `agent` signs in with the key or the login from `source`.
    LoginChosen { agent: String, source: LoginSource },
    /// The coding agent's login has expired, in a stopped sandbox that is being started again. The
    /// start goes on.
    LoginExpired(ErrorReport),
    /// The coding agent's login expires after `remaining`, which may be before the run ends.
    /// `advice` says how to renew the login.
    LoginExpiresSoon { remaining: Duration, advice: String },
    /// The environment variable `variable` was not passed to the guest, because the coding agent
    /// `agent` reads an API key or a token from that variable.
    KeyNotPassed { variable: String, agent: String },
    /// The names of the coding agent's or git's files and settings that were kept from the guest, wholly or
    /// in part, because they may hold secrets.
    SecretsNotCopied(Vec<String>),
    /// The coding agent's or git's files that could not be copied to the guest, as pairs of a path and the
    /// cause.
    FilesNotCopied(Vec<(String, String)>),

    /// The guest's image has these tools.
    ToolsAdded(Vec<Used>),
    /// A project's file should have a tool's version, and cannot be understood.
    VersionFileIgnored(Unreadable),

    /// The dev container in this file has settings that need trust.
    DevContainerNotTrusted(std::path::PathBuf),
    /// A build has reached a Dockerfile's `instruction`. With `cached`, an earlier result is
    /// reused.
    BuildInstruction { instruction: String, cached: bool },
    /// One line of output from a build step, which is a command that runs while an image is built.
    BuildOutput(String),
    /// The name of a build argument that was given, but that no `ARG` in the Dockerfile declares.
    UnusedBuildArgument(String),
    /// A step's cache mount at `target` was not stored, because `secret` was in it.
    CacheHasSecret { target: String, secret: String },
    /// A build step succeeded although one of its requests failed, so it was not cached.
    StepMayBeIncomplete,
    /// A build step ran without enforcing the network rules. The step's sandbox, which is named
    /// here, was not removed, so that the user can read its audit log of connections.
    StepAuditKept(Name),
}

/// Where a coding agent's credential comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LoginSource {
    /// The secret with this name, which is usually a variable of the host.
    Secret(String),
    /// The coding agent's own login file on the host.
    File(PathBuf),
}

/// Receives events and progress. Any thread may call a reporter.
pub trait Reporter: Progress {
    /// Handles one event. `belljar::messages::event` returns the command line's sentence for it.
    fn event(&self, event: &Event);

    /// Returns whether these Debian packages may be installed on the host, and may ask the user. If
    /// not, the operation that needs them fails.
    fn may_install(&self, _packages: &[&str]) -> bool {
        false
    }
}

/// A reporter that ignores everything.
#[derive(Clone, Copy, Debug, Default)]
pub struct Quiet;

impl Progress for Quiet {
    fn begin(&self, _what: &str, _total_bytes: Option<u64>) {}
    fn advance(&self, _bytes: u64) {}
    fn end(&self) {}
}

impl Reporter for Quiet {
    fn event(&self, _event: &Event) {}
}

/// Returns a sink for the supervisor, which wraps each event in [`Event::Run`] and passes it to
/// `reporter`.
pub(crate) fn supervisor_event_sink(reporter: &Arc<dyn Reporter>) -> EventSink {
    let reporter = Arc::clone(reporter);
    EventSink::new(move |event| reporter.event(&Event::Run(event)))
}

/// Upgrades a `base` image that an earlier release made, and reports what happened. A failure is
/// only reported, since the old image still works.
pub fn upgrade_base(store: &Store, reporter: &dyn Reporter) {
    match store.upgrade_base(reporter) {
        Ok(false) => {}
        Ok(true) => reporter.event(&Event::BaseUpgraded),
        Err(error) => reporter.event(&Event::BaseUpgradeFailed(error.report())),
    }
}

/// Calls `operation`. If that fails for lack of Debian packages and `reporter` agrees, installs the
/// packages on the host and calls `operation` once more.
pub fn with_host_packages<T>(
    reporter: &dyn Reporter,
    operation: impl Fn() -> belljar_images::Result<T>,
) -> Result<T> {
    let error = match operation() {
        Ok(value) => return Ok(value),
        Err(error) => error,
    };
    match error.missing_packages() {
        Some(missing) if reporter.may_install(missing) => {
            tracing::info!(?missing, "installing host packages, then retrying");
            packages::install(missing)?;
            Ok(operation()?)
        }
        _ => Err(error.into()),
    }
}
