//! The commands that reach the processes of a sandbox that runs elsewhere.

use std::ffi::OsString;
use std::io;

use anyhow::{Context, Result};
use belljar::{Dirs, Name, Process, Source, StoredSandbox};
use clap::Subcommand;
use rustix::stdio;
use tokio::sync::Notify;

use crate::flags::ProcessFlags;
use crate::relay::{Relay, Sink};
use crate::signals::Signals;
use crate::{desktop, output, terminal};

#[derive(Subcommand)]
pub enum Command {
    /// Run a further command in a running sandbox
    Exec {
        name: Name,
        #[command(flatten)]
        process: ProcessFlags,
        /// The command and its arguments
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },
    /// Join a detached sandbox's command. Enter, ~ and . leave it again
    Attach { name: Name },
    /// Print a detached sandbox's output, or any sandbox's debug log
    Logs {
        /// Go on until the sandbox ends
        #[arg(short, long)]
        follow: bool,
        /// Print belljar's own log and the guest's console instead, for any sandbox
        #[arg(long, conflicts_with = "follow")]
        debug: bool,
        name: Name,
    },
    /// Answer what a sandbox asks of the desktop: pages to open, and text to copy
    Requests(desktop::Requests),
    /// Wait until a sandbox ends, and exit with its command's code
    Wait { name: Name },
}

impl Command {
    pub async fn run(self, dirs: &Dirs) -> Result<u8> {
        let open = |name: &Name| StoredSandbox::open(dirs, name);
        match self {
            Self::Exec {
                name,
                process,
                command,
            } => exec(dirs, &open(&name)?, &process, command).await,
            Self::Attach { name } => attach(dirs, &open(&name)?).await,
            Self::Logs {
                debug: true, name, ..
            } => output::line(open(&name)?.debug_log()?.trim_end()).map(|()| 0),
            Self::Logs { follow, name, .. } => logs(&open(&name)?, follow).await,
            Self::Requests(requests) => requests.run(dirs).await,
            Self::Wait { name } => {
                let sandbox = open(&name)?;
                sandbox.wait().await?;
                sandbox.summary()?.exit_code.with_context(|| {
                    format!("{name} died before its command ended. See: belljar logs {name}, and belljar logs --debug {name}")
                })
            }
        }
    }
}

async fn exec(
    dirs: &Dirs,
    sandbox: &StoredSandbox,
    flags: &ProcessFlags,
    argv: Vec<OsString>,
) -> Result<u8> {
    let terminal = terminal::wanted();
    let mut command = belljar::Command::new(argv).terminal(terminal);
    for (name, value) in flags.variables()? {
        command = command.env(name, value);
    }
    if let Some(directory) = &flags.workdir {
        command = command.dir(directory);
    }
    if let Some(user) = &flags.user {
        command = command.user(user);
    }
    let process = sandbox.exec(command).await?;
    let (handle, mut signals) = (process.handle.clone(), Signals::catch()?);
    // The first signal is passed on. Leaving, at a second one or at the escape, hangs the command up.
    let insisted = async {
        handle.signal(signals.next().await);
        signals.next().await;
    };
    Ok(relay(dirs, sandbox, process, terminal.is_some(), insisted)
        .await?
        .unwrap_or(Signals::exit_code(libc::SIGHUP)))
}

async fn attach(dirs: &Dirs, sandbox: &StoredSandbox) -> Result<u8> {
    let name = sandbox.name();
    let process = sandbox.attach().await?;
    let on_terminal = process.stderr.is_none() && terminal::wanted().is_some();
    let mut signals = Signals::catch()?;
    let signalled = async {
        signals.next().await;
    };
    let code = relay(dirs, sandbox, process, on_terminal, signalled).await?;
    if code.is_none() {
        output::say(&format!(
            "{name} goes on running. To return: belljar attach {name}"
        ));
    }
    Ok(code.unwrap_or(0))
}

/// The process's exit code, or `None` if the user escapes or `leave` ends first.
async fn relay(
    dirs: &Dirs,
    sandbox: &StoredSandbox,
    process: Process,
    on_terminal: bool,
    leave: impl Future<Output = ()>,
) -> Result<Option<u8>> {
    let escaped = Notify::new();
    tokio::select! {
        status = Relay::start(dirs, sandbox, process, on_terminal)?.until_exit(|| escaped.notify_one()) => Ok(Some(status?.code())),
        () = leave => Ok(None),
        () = escaped.notified() => Ok(None),
    }
}

async fn logs(sandbox: &StoredSandbox, follow: bool) -> Result<u8> {
    let mut logs = sandbox.logs(follow)?;
    let (mut stdout, mut stderr) = (Sink::new(stdio::stdout()), Sink::new(stdio::stderr()));
    while let Some(chunk) = logs.next().await? {
        let sink = if chunk.source == Source::Stdout {
            &mut stdout
        } else {
            &mut stderr
        };
        sink.write(&chunk.bytes).map_err(io::Error::from)?;
    }
    Ok(0)
}
