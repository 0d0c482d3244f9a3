//! The process that supervises a detached sandbox.

use std::io::{self, Write};
use std::sync::{Arc, OnceLock};

use belljar_images::Progress;
use tokio::signal::unix::{SignalKind, signal};

use super::{Console, Job, ROLE, Report};
use crate::{Builder, Error, Reporter, Result, Sandbox, Terminal, WindowSize};

/// Supervises a sandbox and exits, if this process was started for that.
pub(crate) fn init() {
    if std::env::args_os()
        .next()
        .is_none_or(|program| program != ROLE)
    {
        return;
    }
    close_inherited();
    // `ps` and `top` would show it as `exe`.
    let _ = rustix::thread::set_name(c"belljar");
    let voice = Arc::new(Voice::default());
    let code = supervise(&voice).map_or_else(|error| voice.fail(error), |()| 0);
    std::process::exit(code.into());
}

/// A lock or a pipe of the starter's would otherwise stay open for as long as the sandbox runs.
#[expect(unsafe_code, reason = "inherited descriptors have no owner to drop")]
fn close_inherited() {
    // SAFETY: this runs first in `main`, so nothing in this process owns a descriptor above 2.
    unsafe { libc::syscall(libc::SYS_close_range, 3_u32, u32::MAX, 0_u32) };
}

/// Speaks to the starter until the command runs, and from then on in the sandbox's log.
#[derive(Default)]
struct Voice(OnceLock<Console>);

impl Voice {
    fn fail(&self, error: Error) -> u8 {
        let code = error.exit_code();
        match self.0.get() {
            Some(console) => console.say(&error.with_causes()),
            None => report(&Report::Failed(error.into())),
        }
        code
    }
}

impl Progress for Voice {
    fn begin(&self, what: &str, _total_bytes: Option<u64>) {
        self.notice(what);
    }
    fn advance(&self, _bytes: u64) {}
    fn end(&self) {}
}

impl Reporter for Voice {
    fn notice(&self, text: &str) {
        match self.0.get() {
            Some(console) => console.say(text),
            None => report(&Report::Notice(text.into())),
        }
    }
}

fn report(report: &Report) {
    // A starter that has gone leaves the sandbox running, where `belljar ls` shows it.
    let _ = serde_json::to_string(report).map(|line| writeln!(io::stdout(), "{line}"));
}

fn supervise(voice: &Arc<Voice>) -> Result<()> {
    rustix::process::setsid().map_err(Error::io("leave the terminal"))?;
    let Job { launch, terminal } =
        serde_json::from_reader(io::stdin().lock()).map_err(Error::io("read the job"))?;
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .enable_all()
        .build();
    let runtime = runtime.map_err(Error::io("start the runtime"))?;
    let result = runtime.block_on(async {
        let sandbox = Builder {
            launch,
            reporter: voice.clone(),
        }
        .start()
        .await?;
        let attended = attend(&sandbox, terminal, voice).await;
        sandbox.shutdown().await.and(attended)
    });
    runtime.shutdown_background();
    result
}

async fn attend(sandbox: &Sandbox, size: Option<WindowSize>, voice: &Voice) -> Result<()> {
    // The host sends this when it shuts down.
    let mut terminated = signal(SignalKind::terminate()).map_err(Error::io("catch signals"))?;
    let process = sandbox
        .spawn_main(size.map(|size| Terminal {
            size,
            shows_errors: true,
        }))
        .await?;
    let (console, finished) = Console::start(process, size, sandbox.dir())?;
    voice.0.get_or_init(|| console.clone());
    sandbox.offer(console);
    report(&Report::Started(sandbox.name().clone()));
    let interrupts = async {
        while terminated.recv().await.is_some() {
            sandbox.interrupter().interrupt(libc::SIGTERM);
        }
    };
    tokio::select! {
        () = finished => {}
        () = interrupts => {}

    }
    Ok(())
}
