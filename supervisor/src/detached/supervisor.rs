//! The background process that runs a detached sandbox. "The caller" is the process that started
//! this one, and that reads its stdout until the sandbox's main command runs.

use std::io::{self, Write};
use std::sync::{Arc, OnceLock};

use belljar_logging::LogFile;
use belljar_protocol::WindowSize;
use tokio::signal::unix::{SignalKind, signal};
use tracing::{Instrument, debug, info};

use super::{Config, PROGRAM_NAME, Report};
use crate::console::Console;
use crate::error::{Diagnostic, Error, Result};
use crate::event::{EventFormatter, EventSink, RunEvent};
use crate::process::Terminal;
use crate::running::RunningSandbox;
use crate::start::start;

/// Supervises a sandbox and exits, if this process was started for that. Otherwise returns at once.
pub(crate) fn init(formatter: EventFormatter) {
    let program = std::env::args_os().next();
    if program.is_none_or(|program| program != PROGRAM_NAME) {
        return;
    }
    close_inherited_descriptors();
    // `ps` and `top` would show the process as `exe`. That is all that a failure costs.
    let _ = rustix::thread::set_name(c"belljar");
    let reporter = Arc::new(SupervisorReporter {
        console: OnceLock::new(),
        formatter,
    });
    let Err(error) = supervise(&reporter) else {
        std::process::exit(0);
    };
    let code = error.exit_code();
    reporter.fail(error);
    std::process::exit(code.into());
}

/// Closes every descriptor but stdin, stdout and stderr. A lock or a pipe of the caller's would
/// otherwise stay open for as long as the sandbox runs.
#[expect(unsafe_code, reason = "inherited descriptors have no owner to drop")]
fn close_inherited_descriptors() {
    // SAFETY: this runs first in `main`, so nothing in this process owns a descriptor above 2.
    unsafe { libc::syscall(libc::SYS_close_range, 3_u32, u32::MAX, 0_u32) };
}

/// Sends events to the caller until the command runs, and to the sandbox's output after that.
struct SupervisorReporter {
    console: OnceLock<Console>,
    formatter: EventFormatter,
}

impl SupervisorReporter {
    fn event(&self, event: RunEvent) {
        match self.console.get() {
            Some(console) => console.write_event(&event),
            None => send_to_caller(&Report::Event(event)),
        }
    }

    fn fail(&self, error: Error) {
        match self.console.get() {
            Some(console) => console.write_event(&RunEvent::Failed(error.report())),
            None => send_to_caller(&Report::Failed(error.into())),
        }
    }
}

fn send_to_caller(report: &Report) {
    let send = || writeln!(io::stdout(), "{}", serde_json::to_string(report)?);
    // If the caller has gone, the sandbox still runs, and is listed like any other.
    if let Err(error) = send() {
        debug!(%error, "cannot report to the process that started this sandbox");
    }
}

/// Leaves the caller's session, sets up logging, and reads the sandbox's spec from stdin. Then
/// starts the sandbox, runs its main command to the end, and shuts the sandbox down.
fn supervise(reporter: &Arc<SupervisorReporter>) -> Result<()> {
    rustix::process::setsid().map_err(Error::io("leave the terminal"))?;
    belljar_logging::init(belljar_logging::Options::from_env()).map_err(Error::other)?;
    let config: Config = serde_json::from_reader(io::stdin().lock())
        .map_err(Error::io("read the sandbox's spec"))?;
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .enable_all()
        .build()
        .map_err(Error::io("start the runtime"))?;

    let events = EventSink::new({
        let reporter = Arc::clone(reporter);
        move |event| reporter.event(event)
    });
    let log = LogFile::continuing(&config.log);
    let span = log.span();
    let run = async {
        let sandbox = start(config.spec, config.boot, events, log).await?;
        let result = run_main_command(&sandbox, config.terminal, reporter).await;
        sandbox.shutdown().await.and(result)
    };
    let result = runtime.block_on(run.instrument(span));
    runtime.shutdown_background();
    result
}

/// Starts the main command, tells the caller, and records the command's output until it ends.
/// Meanwhile, a `SIGTERM` to this process stops the sandbox.
async fn run_main_command(
    sandbox: &RunningSandbox,
    size: Option<WindowSize>,
    reporter: &SupervisorReporter,
) -> Result<()> {
    // The host sends this signal when it shuts down.
    let mut sigterm = signal(SignalKind::terminate()).map_err(Error::io("catch signals"))?;
    let terminal = size.map(|size| Terminal {
        size,
        shows_errors: true,
    });
    let process = sandbox.spawn_main(terminal).await?;
    let log = sandbox.output_log();
    let (console, record_output) = Console::start(process, size, log, reporter.formatter)?;
    reporter.console.get_or_init(|| console.clone());
    sandbox.set_console(console);
    send_to_caller(&Report::Started(sandbox.name().clone()));

    let forward_sigterm = async {
        while sigterm.recv().await.is_some() {
            info!("the supervisor received SIGTERM");
            sandbox.interrupter().interrupt(libc::SIGTERM);
        }
    };
    tokio::select! {
        () = record_output => {}
        () = forward_sigterm => {}
    }
    Ok(())
}
