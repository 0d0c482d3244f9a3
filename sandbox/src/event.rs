//! How the library tells a program what happens.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use belljar_images::{Progress, packages};
use belljar_policy::Notice;
use belljar_supervisor::{ErrorReport, EventSink, Name, Result, RunEvent};

/// Something that the user may want to know. Text from a guest or a project's file is escaped.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "each variant's comment describes its fields")]
pub enum Event {
    /// Something happened in a sandbox that is starting or running.
    Run(RunEvent),
    /// The policy has settings that were ignored, limited or imported, or that deserve a warning.
    PolicyNotices(Vec<Notice>),
    /// KVM cannot be used and no back end was named, so the guest is emulated.
    Emulated,

    /// The coding agent `agent` signs in with the key or the login from `source`.
    LoginChosen { agent: String, source: LoginSource },
    /// The login of a sandbox that is started again has expired.
    LoginExpired(ErrorReport),
    /// The login expires after `remaining`, which may be before the run ends. `advice` is the
    /// recipe's own text on how to renew it.
    LoginExpiresSoon { remaining: Duration, advice: String },
    /// `variable` was not passed to the guest, because it is one of the keys of `agent`.
    KeyNotPassed { variable: String, agent: String },
    /// These files and settings of the coding agent were not copied, because they may be secrets.
    SecretsNotCopied(Vec<String>),
    /// These files of the coding agent could not be copied. Each has its path and the cause.
    FilesNotCopied(Vec<(String, String)>),

    /// A build has reached a Dockerfile's `instruction`, whose result may be `cached`.
    BuildInstruction { instruction: String, cached: bool },
    /// A build step printed this line.
    BuildOutput(String),
    /// The build was given a value for this `ARG`, which the Dockerfile does not declare.
    UnusedBuildArgument(String),
    /// A build step succeeded and was cached, although it could not reach a server.
    StepMayBeIncomplete,
    /// A build step ran without enforcing the network rules. This sandbox has its audit log.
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

/// Receives events and progress. It is called from any thread.
pub trait Reporter: Progress {
    /// Handles one event. `belljar::messages::event` returns the command line's sentence for it.
    fn event(&self, event: &Event);

    /// Whether these packages may be installed on the host. If not, the start fails.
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

/// Returns a sink that passes the supervisor's events to `reporter`.
pub(crate) fn run_events(reporter: &Arc<dyn Reporter>) -> EventSink {
    let reporter = Arc::clone(reporter);
    EventSink::new(move |event| reporter.event(&Event::Run(event)))
}

/// Runs `step`. If it lacks host packages and the user agrees, installs them and runs it again.
pub fn with_host_packages<T>(
    reporter: &dyn Reporter,
    step: impl Fn() -> belljar_images::Result<T>,
) -> Result<T> {
    let error = match step() {
        Ok(value) => return Ok(value),
        Err(error) => error,
    };
    match error.missing_packages() {
        Some(missing) if reporter.may_install(missing) => {
            tracing::info!(?missing, "installing host packages, then retrying");
            packages::install(missing)?;
            Ok(step()?)
        }
        _ => Err(error.into()),
    }
}
