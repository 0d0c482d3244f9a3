//! The commands that connect to the processes of an existing sandbox: `exec`, `attach`, `logs`,
//! `requests` and `wait`.
//!
//! A *detached* sandbox runs in the background. To *disconnect* from a process on a terminal, the
//! user types Enter, `~` and `.`.

use std::ffi::OsString;
use std::io;
use std::time::Duration;

use anyhow::{Context, Result};
use belljar::policy::Span;
use belljar::{Dirs, Name, Process, Source, StoredSandbox, TIMED_OUT};
use clap::Subcommand;
use rustix::stdio;
use tokio::sync::Notify;

use crate::flags::ProcessFlags;
use crate::relay::{OutputWriter, Relay};
use crate::signals::Signals;
use crate::{desktop, output, terminal, workspace};

#[derive(Subcommand)]
pub enum Command {
    /// Run another command in a running sandbox
    Exec {
        /// The sandbox's name
        name: Name,
        /// Run in the background, with the output going to `belljar logs`
        #[arg(short, long)]
        detach: bool,
        /// Stop the command after this long, such as 30s, and exit with 124
        #[arg(long, value_name = "TIME")]
        timeout: Option<Span>,
        #[command(flatten)]
        process: ProcessFlags,
        /// The command and its arguments
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },
    /// Connect to a detached sandbox's command. Press Enter and type `~.` to disconnect
    Attach {
        /// The sandbox's name
        name: Name,
    },
    /// Print the output of a detached sandbox or of background commands, or the debug log
    Logs {
        /// Keep printing new output until the sandbox ends
        #[arg(short, long)]
        follow: bool,
        /// Print belljar's own log and the guest's console instead, for any sandbox
        #[arg(long, conflicts_with = "follow")]
        debug: bool,
        /// The sandbox's name
        name: Name,
    },
    /// Approve or refuse a sandbox's requests to open a URL or copy text
    Requests(desktop::Requests),
    /// Wait until a sandbox ends, and exit with its command's exit code
    Wait {
        /// The sandbox's name
        name: Name,
    },
}

impl Command {
    /// Runs the subcommand, and returns the exit code. For `exec`, `attach` and `wait`, that is the
    /// exit code of the guest's command.
    pub async fn run(self, dirs: &Dirs) -> Result<u8> {
        let open = |name: &Name| StoredSandbox::open(dirs, name);
        match self {
            Self::Exec {
                name,
                detach,
                timeout,
                process,
                command,
            } => {
                let sandbox = open(&name)?;
                let command = with_flags(belljar::Command::new(command), &process)?;
                let time_limit = timeout.map(Span::duration);
                if !detach {
                    return exec(dirs, &sandbox, command, time_limit).await;
                }
                sandbox.exec_detached(command, time_limit).await?;
                Ok(0)
            }
            Self::Attach { name } => attach(dirs, &open(&name)?).await,
            Self::Logs {
                debug: true, name, ..
            } => print_debug_log(&open(&name)?),
            Self::Logs { follow, name, .. } => print_logs(&open(&name)?, follow).await,
            Self::Requests(requests) => requests.run(dirs).await,
            Self::Wait { name } => wait(&open(&name)?).await,
        }
    }
}

/// Waits for the sandbox to end, and returns its command's exit code. Fails if the sandbox died
/// before its command ended.
async fn wait(sandbox: &StoredSandbox) -> Result<u8> {
    sandbox.wait().await?;
    workspace::summarize_stored(sandbox);
    let name = sandbox.name();
    sandbox.summary()?.exit_code.with_context(|| {
        format!(
            "{name} died before its command ended. See: belljar logs {name}, and belljar logs \
             --debug {name}"
        )
    })
}

/// Gives `command` the environment, the directory and the user that `flags` name.
fn with_flags(mut command: belljar::Command, flags: &ProcessFlags) -> Result<belljar::Command> {
    for (name, value) in flags.variables()? {
        command = command.env(name, value);
    }
    if let Some(directory) = &flags.workdir {
        command = command.dir(directory);
    }
    if let Some(user) = &flags.user {
        command = command.user(user);
    }
    Ok(command)
}

/// Runs `command` in the sandbox on the caller's streams, and returns its exit code. If the user
/// disconnects first, the command gets SIGHUP, and the code is that of a process killed by SIGHUP.
async fn exec(
    dirs: &Dirs,
    sandbox: &StoredSandbox,
    command: belljar::Command,
    time_limit: Option<Duration>,
) -> Result<u8> {
    /// How long to wait for the remaining output of a command that was stopped.
    const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

    let terminal = terminal::detect();
    let process = sandbox.exec(command.terminal(terminal)).await?;
    let handle = process.handle.clone();

    // The first signal is forwarded. A second signal disconnects, which sends the command SIGHUP.
    let mut signals = Signals::catch()?;
    let second_signal = async {
        handle.signal(signals.next().await);
        signals.next().await;
    };
    let mut timed_out = false;
    let enforce_limit = async {
        let time_limit = time_limit.unwrap_or(Duration::MAX);
        if tokio::time::timeout(time_limit, handle.wait())
            .await
            .is_ok()
        {
            std::future::pending::<()>().await;
        }
        timed_out = true;
        handle.terminate().await;
        tokio::time::sleep(DRAIN_TIMEOUT).await;
    };
    let disconnect = async {
        tokio::select! {
            () = second_signal => {}
            () = enforce_limit => {}
        }
    };
    let code = relay(dirs, sandbox, process, terminal.is_some(), disconnect).await?;
    if timed_out {
        output::message("the command was stopped at its time limit. Set the limit with --timeout");
        return Ok(TIMED_OUT);
    }
    Ok(code.unwrap_or(Signals::exit_code(libc::SIGHUP)))
}

/// Connects the caller's streams to a detached sandbox's command, and returns its exit code. If the
/// user disconnects first, or belljar gets a signal, returns 0 and leaves the command running.
async fn attach(dirs: &Dirs, sandbox: &StoredSandbox) -> Result<u8> {
    let name = sandbox.name();
    let process = sandbox.attach().await?;
    let on_terminal = process.stderr.is_none() && terminal::detect().is_some();
    let mut signals = Signals::catch()?;
    let signalled = async {
        signals.next().await;
    };
    let code = relay(dirs, sandbox, process, on_terminal, signalled).await?;
    if code.is_none() {
        output::message(&format!(
            "{name} is still running. To return: belljar attach {name}"
        ));
    } else {
        sandbox.wait().await?;
        workspace::summarize_stored(sandbox);
    }
    Ok(code.unwrap_or(0))
}

/// Connects `process` to the caller's streams, and returns its exit code. Returns `None` if the
/// user disconnects, or if `disconnect` completes first.
async fn relay(
    dirs: &Dirs,
    sandbox: &StoredSandbox,
    process: Process,
    on_terminal: bool,
    disconnect: impl Future<Output = ()>,
) -> Result<Option<u8>> {
    let escaped = Notify::new();
    let relay = Relay::start(dirs, sandbox, process, on_terminal)?;
    tokio::select! {
        status = relay.wait(|| escaped.notify_one()) => Ok(Some(status?.code())),
        () = disconnect => Ok(None),
        () = escaped.notified() => Ok(None),
    }
}

fn print_debug_log(sandbox: &StoredSandbox) -> Result<u8> {
    output::line(sandbox.debug_log()?.trim_end())?;
    Ok(0)
}

/// Prints the stored output, each chunk on the stream that it came from. With `follow`, keeps
/// printing until the sandbox ends.
async fn print_logs(sandbox: &StoredSandbox, follow: bool) -> Result<u8> {
    let mut logs = sandbox.logs(follow)?;
    let mut stdout = OutputWriter::new(stdio::stdout());
    let mut stderr = OutputWriter::new(stdio::stderr());
    while let Some(chunk) = logs.next().await? {
        let writer = if chunk.source == Source::Stdout {
            &mut stdout
        } else {
            &mut stderr
        };
        writer.write(&chunk.bytes).map_err(io::Error::from)?;
    }
    Ok(0)
}
