//! The control connection: reads the host's calls and sends the answers.

use std::io::{BufReader, Write};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, bail};
use belljar_protocol::{Answer, Call, Id, Open, Outcome, Request, VERSION, frame};
use socket2::Socket;
use tracing::{debug, error, trace, warn};

use crate::sandbox::Sandbox;
use crate::{console, host, threads};

/// Keeps an answer within the message size that the host accepts.
const MAX_REASON_CHARS: usize = 1024;

/// Connects to the host, which tells the host that the guest has booted. Sets the sandbox up as the
/// first call says, and then handles calls until one powers the guest off. Most calls get a thread
/// of their own.
///
/// Returns only if the connection or the set-up fails.
pub fn serve() -> Result<()> {
    let control = host::open(&Open::Control { version: VERSION }).context("connect to the host")?;
    let answers = Arc::new(AnswerSender(Mutex::new(control.try_clone()?)));
    let mut calls = BufReader::new(control);
    let mut next_call =
        || frame::read::<Call>(&mut calls, frame::MAX_HOST_MESSAGE).context("read the host's call");

    let Call { id, request } = next_call()?;
    let Request::Setup(setup) = request else {
        bail!("the host's first call was not the set-up");
    };
    console::set_log_level(setup.log_level);
    let sandbox = match Sandbox::set_up(setup) {
        Ok(sandbox) => Arc::new(sandbox),
        Err(error) => {
            error!(error = %format_args!("{error:#}"), "the set-up failed");
            console::flush();
            answers.send(id, Err(error));
            // Wait while the host reports the reason and stops the VM.
            return next_call().map(drop);
        }
    };
    answers.send(id, Ok(Outcome::Done));

    loop {
        let Call { id, request } = next_call()?;
        if must_run_inline(&request) {
            answers.send(id, handle_and_log(&sandbox, request));
            continue;
        }

        let sandbox = Arc::clone(&sandbox);
        let thread_answers = Arc::clone(&answers);
        let handle = move || thread_answers.send(id, handle_and_log(&sandbox, request));
        if let Err(error) = threads::spawn(handle) {
            warn!(%error, "cannot start a thread for a request");
            answers.send(id, Err(error).context("start a thread"));
        }
    }
}

/// Returns whether `request` is handled on the main thread. Such requests must keep their order,
/// and must work when the guest cannot start another thread.
fn must_run_inline(request: &Request) -> bool {
    matches!(
        request,
        Request::Signal(..)
            | Request::Resize(..)
            | Request::ReadClock
            | Request::LimitDisk(_)
            | Request::Quiesce { .. }
            | Request::PowerOff
    )
}

/// Carries out `request`, and logs a failure before it returns the error.
fn handle_and_log(sandbox: &Sandbox, request: Request) -> Result<Outcome> {
    let name = request_name(&request);
    // `Connect` forwards a host port to the guest, where it is normal that no server listens yet.
    let failure_is_routine = matches!(request, Request::Connect { .. });
    trace!(request = name, "handling a request");

    let result = sandbox.handle(request);
    if let Err(error) = &result {
        let error = format!("{error:#}");
        if failure_is_routine {
            debug!(request = name, %error, "a request failed");
        } else {
            warn!(request = name, %error, "a request failed");
        }
    }
    result
}

/// Returns a name for the log. A request's contents are never logged, since they may hold secrets.
fn request_name(request: &Request) -> &'static str {
    match request {
        Request::Setup(_) => "setup",
        Request::Exec(_) => "exec",
        Request::Wait(_) => "wait",
        Request::Signal(..) => "signal",
        Request::Resize(..) => "resize",
        Request::ReadClock => "read_clock",
        Request::AdjustClock(_) => "adjust_clock",
        Request::NotifyChanged(_) => "replay",
        Request::InvalidateCache => "forget_names",
        Request::Connect { .. } => "connect",
        Request::Listen(..) => "listen",
        Request::CopyIn { .. } => "copy_in",
        Request::CopyOut { .. } => "copy_out",
        Request::WriteFile { .. } => "write_file",
        Request::ReadFile { .. } => "read_file",
        Request::Quiesce { .. } => "quiesce",
        Request::PowerOff => "power_off",
        Request::LimitDisk(_) => "limit_disk",
        Request::ExportLayer(_) => "export_layer",
        Request::MountInStep(_) => "mount_in_step",
        Request::ExportMount(..) => "export_mount",
    }
}

/// The writing side of the control connection, shared by all threads.
struct AnswerSender(Mutex<Socket>);

impl AnswerSender {
    /// Answers the call `id`. An error is cut to [`MAX_REASON_CHARS`] and sent as
    /// [`Outcome::Failed`]. A failure to send is only logged.
    fn send(&self, id: Id, result: Result<Outcome>) {
        let outcome = result.unwrap_or_else(|error| {
            let reason = format!("{error:#}");
            Outcome::Failed(reason.chars().take(MAX_REASON_CHARS).collect())
        });
        let sent = frame::encode(&Answer { id, outcome }).and_then(|bytes| {
            let mut socket = self.0.lock().unwrap_or_else(PoisonError::into_inner);
            socket.write_all(&bytes)
        });
        // If the host has gone, reading its next call fails too, and that ends the guest.
        if let Err(error) = sent {
            warn!(%error, "cannot answer the host");
        }
    }
}
