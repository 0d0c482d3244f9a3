//! `belljar run`: runs a command or a coding agent in a new sandbox.

use std::ffi::OsString;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use belljar::recipe::Recipe;
use belljar::{Builder, Dirs, ExitStatus, Name, Sandbox};
use clap::Args;
use tokio::time::timeout;
use tracing::debug;

use crate::console::Console;
use crate::errors::{self, FAILED};
use crate::flags::{RecipeFlag, SandboxFlags};
use crate::relay::Relay;
use crate::signals::Signals;
use crate::{desktop, init, missing_tools, network, output, resume, terminal, workspace};

#[derive(Args)]
pub struct Run {
    /// Name the sandbox, and keep it until `belljar rm`
    #[arg(long)]
    name: Option<Name>,
    /// Run in the background, print the name, and keep the sandbox until `belljar rm`
    #[arg(short, long)]
    detach: bool,
    /// Hide belljar's own messages, except errors
    #[arg(short, long)]
    quiet: bool,
    /// Print how long each step of startup and shutdown took
    #[arg(long)]
    timings: bool,
    /// The coding agent to run: claude, codex, gemini, or a recipe of your own
    #[arg(value_name = "AGENT[@VERSION]", conflicts_with = "recipe")]
    agent: Option<String>,
    #[command(flatten)]
    recipe: RecipeFlag,
    /// The command and its arguments, or the coding agent's arguments [default: the image's command]
    #[arg(last = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    options: SandboxFlags,
}

impl Run {
    /// Starts the sandbox, runs its command on the caller's streams, forwards signals, and shuts
    /// the sandbox down. Unless `--quiet` is given, then prints a summary, and asks about the
    /// writes that await review and the guest's requests to open a URL or to copy text.
    ///
    /// Returns the command's exit code, or [`FAILED`] if there is none. With `--detach`, returns 0
    /// once the sandbox has started.
    pub async fn run(self, dirs: &Dirs) -> Result<u8> {
        let console = Arc::new(Console::default().quiet(self.quiet).timings(self.timings));
        let builder = self.options.builder(dirs)?.reporter(console.clone());
        if !self.quiet
            && !self.options.chooses_tools()
            && let Some(suggestion) = init::suggestion(dirs)
        {
            console.notice(&suggestion);
        }
        let argv = self.command.clone();
        let mut resume_hint = None;
        let mut builder = match &self.agent {
            Some(name) => {
                let recipe = Recipe::load_from(dirs, name)?;
                resume_hint = terminal::detect().and_then(|_| resume::hint(&recipe));
                builder.command(recipe.command(self.command)).recipe(recipe)
            }
            None => self.recipe.apply(builder, dirs)?.command(self.command),
        };
        if let Some(name) = self.name {
            builder = builder.name(name);
        }
        if self.detach {
            return start_detached(builder).await;
        }

        let mut signals = Signals::catch()?;
        let sandbox = tokio::select! {
            started = builder.start() => started?,
            signal = signals.next() => return Ok(Signals::exit_code(signal)),
        };

        let interrupter = sandbox.interrupter();
        let signal_forwarder = tokio::spawn(async move {
            loop {
                interrupter.interrupt(signals.next().await);
            }
        });
        let status = run_main_command(dirs, &sandbox).await;
        if !self.quiet && matches!(status, Ok(Some(ExitStatus::Code(missing_tools::NOT_FOUND)))) {
            for line in missing_tools::advice(dirs, &sandbox, &argv).await {
                console.notice(&line);
            }
        }
        let finished = sandbox.shutdown().await?;
        signal_forwarder.abort();
        if status? == Some(ExitStatus::OutOfMemory) {
            console.notice(
                "the guest ran out of memory, and its kernel killed the command. Give it more \
                 with --memory",
            );
        }
        if !self.quiet {
            network::print_summary(&finished.name, &finished.egress);
            workspace::summarize_and_prompt(dirs, &finished).await?;
            desktop::answer_remaining(dirs, &finished);
            if let Some(hint) = resume_hint {
                output::message(&hint);
            }
        }
        Ok(finished.exit_code.unwrap_or(FAILED))
    }
}

/// Starts a sandbox in the background, with a terminal if the caller has one, and prints its name.
pub async fn start_detached(builder: Builder) -> Result<u8> {
    let sandbox = builder
        .start_detached(terminal::detect().map(|terminal| terminal.size))
        .await?;
    output::line(sandbox.name())?;
    Ok(0)
}

/// Runs the main command on the caller's streams. Returns `None` if the guest ended before it
/// reported the command's status. Typing Enter, `~` and `.` kills the command.
async fn run_main_command(dirs: &Dirs, sandbox: &Sandbox) -> Result<Option<ExitStatus>> {
    /// How long to wait for the remaining output after the guest has ended.
    const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

    let relayed = async {
        let terminal = terminal::detect();
        let process = sandbox.spawn_main(terminal).await?;
        Relay::start(dirs, sandbox.stored(), process, terminal.is_some())?
            .wait(|| sandbox.interrupter().interrupt(libc::SIGKILL))
            .await
    };
    let mut relayed = std::pin::pin!(relayed);
    tokio::select! {
        biased;
        _ = sandbox.ended() => {}
        status = &mut relayed => return status.map(Some),
    }

    // `shutdown` knows whether the guest was meant to end, and reports an error if it was not.
    match timeout(DRAIN_TIMEOUT, relayed).await {
        Ok(Ok(status)) => return Ok(Some(status)),
        Ok(Err(error)) => {
            let code = errors::to_report(&error).code;
            debug!(code, "the guest ended without the command's status");
        }
        Err(_) => debug!("timed out copying the output of a guest that has ended"),
    }
    Ok(None)
}
