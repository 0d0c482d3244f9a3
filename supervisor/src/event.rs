//! What a starting or running sandbox reports to the program that started it.
//!
//! A held change is a guest's write to the workspace that reaches the host only when the user
//! applies it. A template is a snapshot of a booted guest, from which later guests start faster.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use belljar_proxy::audit::Record;
use serde::{Deserialize, Serialize};
use tracing::info;

use crate::desktop;
use crate::error::ErrorReport;
use crate::name::Name;
use crate::spec::Publish;

/// Something that happened in a sandbox, and that its user may want to know.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "each variant's comment describes its fields")]
pub enum RunEvent {
    /// A step of the start or of the shutdown is done.
    Reached(Step),
    /// A template could not be made or restored, so the guest was booted instead.
    TemplateUnavailable(ErrorReport),
    /// A port of the guest now listens on the host's loopback.
    PortPublished(Publish),
    /// The proxy refused a connection, made one wait for the user's decision, saw a leak, or could
    /// not reach a server. Equal records are reported once.
    Network(Box<Record>),
    /// No more [`Network`](Self::Network) events follow. The audit log has the rest.
    NetworkEventLimit,
    /// The guest of `sandbox` asked to open a URL or to set the clipboard on the host. The
    /// `request` waits for the user's approval.
    DesktopRequest {
        sandbox: Name,
        request: desktop::Request,
    },
    /// The guest has filled the host's file system that is mounted at `file_system`, except for the
    /// reserve that the host keeps. Its writes there fail with `ENOSPC`. This is reported once.
    DiskReserveReached {
        #[serde(with = "crate::text::os_path")]
        file_system: PathBuf,
    },
    /// The disk of the state directory is full, so the guest is paused.
    DiskFull,
    /// The disk has room again, and the guest continues.
    DiskFreed,
    /// The time limit was reached, and the command is being stopped.
    TimedOut,
    /// The guest did not shut down when asked, and was killed. With `kept_disk`, the guest's disk
    /// stays, but may lack the writes that the guest had not synced.
    Killed { error: ErrorReport, kept_disk: bool },
    /// The guest reads the `masked` files with placeholders for their secret values. The
    /// `unparsable` ones, each with its problem, are hidden. A guest may have chosen the paths.
    FilesMasked {
        masked: Vec<String>,
        unparsable: Vec<(String, String)>,
    },
    /// The guest can read something despite a `hide` rule.
    Unhidden(belljar_share::Unhidden),
    /// This sandbox took over `count` held changes that the earlier run `from` left.
    HeldChangesTakenOver { from: Name, count: usize },
    /// The held changes of the earlier run `from` could not be taken over, and stay with that run.
    HeldChangesLeft { from: Name, error: ErrorReport },
    /// The held changes of the earlier run `from` were taken over, but that run's copy of them
    /// could not be deleted.
    HeldChangesDuplicated { from: Name, error: ErrorReport },
    /// The summary at the end could not list the held changes.
    HeldChangesUnlisted(ErrorReport),
    /// The summary at the end could not list any of the workspace's changes.
    ChangesUnlisted(ErrorReport),
    /// The host or another sandbox has the SQLite database at `path` open in WAL mode, so the guest
    /// was refused its lock. `path` is the guest's, and may contain any character.
    DatabaseOpenElsewhere { path: String },
    /// A program on the host or in another sandbox tried to use the SQLite database at `path`,
    /// which the guest has open in WAL mode.
    DatabaseOpenInGuest { path: String },
    /// The guest was not allowed to change the file at `path`, which belongs to a git checkout that
    /// it cannot see. This is reported once in a run.
    OtherCheckoutProtected { path: String },
    /// The guest's git wanted a signature, and the object was stored without one, because the host
    /// may not sign. This and the next two are reported once in a run.
    SigningSkipped,
    /// The host signed a commit or a tag for the guest.
    SignedOnHost,
    /// The host's signing program failed. `cause` may contain any character.
    SigningFailed { cause: String },
    /// The guest uses its own installed packages in the workspace or volume `dir`, although the host
    /// has changed `path` there since. With `is_private` they are this sandbox's alone, and
    /// otherwise the directory's `local` files. This is reported once for each directory.
    LocalFilesOutdated {
        dir: String,
        path: String,
        is_private: bool,
    },
    /// An attached client read too slowly, and missed some of a detached command's output.
    OutputSkipped,
    /// A detached sandbox failed after its command had started.
    Failed(ErrorReport),
}

/// A step of a sandbox's start or shutdown, in the order in which they are reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    /// The image, the kernel and the disk exist.
    FilesReady,
    /// The proxy and the shares are prepared.
    ServicesReady,
    /// The machine process runs, and boots the guest.
    MachineLaunched,
    /// The machine process runs, and resumes the guest from a template.
    MachineRestored,
    /// The guest agent has connected.
    GuestReady,
    /// The guest has its mounts, user and environment.
    GuestSetUp,
    /// The main command runs.
    CommandStarted,
    /// The shutdown begins.
    CommandEnded,
    /// The machine's processes have exited.
    MachineExited,
}

/// Returns the text of an event for a detached sandbox's output. `None` leaves the event out.
pub type EventFormatter = fn(&RunEvent) -> Option<String>;

/// Where one sandbox sends its events. The handler is called from any thread.
#[derive(Clone)]
pub struct EventSink {
    handler: Arc<dyn Fn(RunEvent) + Send + Sync>,
    created: Instant,
}

impl EventSink {
    /// Makes a sink that calls `handler`. The log's times for each step count from this call.
    pub fn new(handler: impl Fn(RunEvent) + Send + Sync + 'static) -> Self {
        Self {
            handler: Arc::new(handler),
            created: Instant::now(),
        }
    }

    pub(crate) fn send(&self, event: RunEvent) {
        (self.handler)(event);
    }

    /// Logs `step` with its time, and reports it.
    pub(crate) fn reached(&self, step: Step) {
        info!(?step, elapsed = ?self.created.elapsed(), "step done");
        self.send(RunEvent::Reached(step));
    }
}
