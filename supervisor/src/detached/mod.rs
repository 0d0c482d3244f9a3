//! Sandboxes that outlive the process that started them.
//!
//! There is no daemon. The caller runs its own program again, in a new session, as the supervisor
//! of that one sandbox. It writes the [`Spec`] to that process's stdin, and reads [`Report`]s from
//! its stdout until the main command runs.

mod supervisor;

use std::process::Stdio;

use belljar_logging::LogFile;
use belljar_protocol::WindowSize;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tracing::info;

pub(crate) use self::supervisor::init;
use crate::control::WireError;
use crate::error::{Error, Result};
use crate::event::{EventSink, RunEvent};
use crate::name::Name;
use crate::spec::{Boot, Spec};
use crate::stored::StoredSandbox;

/// The `argv[0]` that tells [`init`] to act as a detached supervisor.
const PROGRAM_NAME: &str = "belljar-supervisor";

/// What the caller writes to the supervisor.
#[derive(Serialize, Deserialize)]
struct Config {
    spec: Spec,
    boot: Boot,
    terminal: Option<WindowSize>,
    /// What the caller has logged about this start.
    log: String,
}

/// One line that the supervisor writes to the caller.
#[derive(Serialize, Deserialize)]
enum Report {
    Event(RunEvent),
    Started(Name),
    Failed(WireError),
}

/// Starts a sandbox and its main command under a supervisor process of their own, and returns once
/// the command runs.
///
/// The command gets a terminal of the given size, or else no input. `events` gets only the start's
/// events. Later events go into the sandbox's output.
pub async fn start_detached(
    spec: Spec,
    boot: Boot,
    terminal: Option<WindowSize>,
    events: EventSink,
    log: &LogFile,
) -> Result<StoredSandbox> {
    let dirs = spec.dirs.clone();
    let config = Config {
        spec,
        boot,
        terminal,
        log: log.buffered(),
    };
    let config = serde_json::to_vec(&config).map_err(Error::io("encode the sandbox's spec"))?;

    let mut supervisor = tokio::process::Command::new("/proc/self/exe")
        .arg0(PROGRAM_NAME)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .map_err(Error::io("start the supervisor"))?;
    info!(pid = supervisor.id(), "started a detached supervisor");
    let (Some(mut stdin), Some(stdout)) = (supervisor.stdin.take(), supervisor.stdout.take())
    else {
        return Err(Error::SupervisorLost);
    };
    let sent = stdin.write_all(&config).await;
    sent.map_err(Error::io("write to the supervisor"))?;
    drop(stdin);

    const READ: &str = "read from the supervisor";
    let mut lines = BufReader::new(stdout).lines();
    while let Some(line) = lines.next_line().await.map_err(Error::io(READ))? {
        match serde_json::from_str(&line).map_err(Error::io(READ))? {
            Report::Event(event) => events.send(event),
            Report::Started(name) => return StoredSandbox::open(&dirs, &name),
            Report::Failed(error) => return Err(error.into()),
        }
    }
    Err(Error::SupervisorLost)
}
