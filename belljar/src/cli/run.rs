//! `belljar run`.

use std::ffi::OsString;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use belljar::recipe::Recipe;
use belljar::{Builder, Dirs, ExitStatus, Name, Sandbox};
use clap::Args;
use tokio::time::timeout;

use crate::console::Console;
use crate::errors::FAILED;
use crate::flags::{RecipeFlag, SandboxFlags};
use crate::relay::Relay;
use crate::signals::Signals;
use crate::{network, output, terminal, workspace};

#[derive(Args)]
pub struct Run {
    /// Name the sandbox, and keep it until `belljar rm`
    #[arg(long)]
    name: Option<Name>,
    /// Run in the background, print the name, and keep the sandbox until `belljar rm`
    #[arg(short, long)]
    detach: bool,
    /// Print nothing of belljar's own but errors
    #[arg(short, long)]
    quiet: bool,
    /// Print how long each step of the start and the end took
    #[arg(long)]
    timings: bool,
    /// The coding agent to run: claude, codex, gemini, or a recipe of your own
    #[arg(value_name = "AGENT[@VERSION]", conflicts_with = "recipe")]
    agent: Option<String>,
    #[command(flatten)]
    recipe: RecipeFlag,
    /// The command and its arguments, or the agent's arguments [default: the image's]
    #[arg(last = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    options: SandboxFlags,
}

impl Run {
    pub async fn run(self, dirs: &Dirs) -> Result<u8> {
        let console = Arc::new(Console::default().quiet(self.quiet).timings(self.timings));
        let builder = self.options.builder(dirs)?.reporter(console.clone());
        let mut builder = match &self.agent {
            Some(name) => {
                let recipe = Recipe::load_from(dirs, name)?;
                builder.command(recipe.command(self.command)).recipe(recipe)
            }
            None => self.recipe.apply(builder, dirs)?.command(self.command),
        };
        if let Some(name) = self.name {
            builder = builder.name(name);
        }
        if self.detach {
            return detach(builder).await;
        }
        let mut signals = Signals::catch()?;
        let sandbox = tokio::select! {
            started = builder.start() => started?,
            signal = signals.next() => return Ok(Signals::exit_code(signal)),
        };

        let interrupter = sandbox.interrupter();
        let interrupts = tokio::spawn(async move {
            loop {
                interrupter.interrupt(signals.next().await);
            }
        });
        let status = run_main_command(dirs, &sandbox).await;
        let finished = sandbox.shutdown().await?;
        interrupts.abort();
        if status? == Some(ExitStatus::OutOfMemory) {
            console.notice("the guest ran out of memory, and its kernel killed the command. Give it more with --memory");
        }
        if !self.quiet {
            network::report(&finished)?;
            workspace::report(dirs, &finished).await?;
            crate::desktop::report(dirs, &finished);
        }
        Ok(finished.exit_code.unwrap_or(FAILED))
    }
}

/// Starts a sandbox in the background, with a terminal if the caller has one, and prints its name.
pub async fn detach(builder: Builder) -> Result<u8> {
    let sandbox = builder
        .start_detached(terminal::wanted().map(|terminal| terminal.size))
        .await?;
    output::line(sandbox.name()).map(|()| 0)
}

/// Runs the main command on the caller's own streams. It has no status if the guest ended first.
async fn run_main_command(dirs: &Dirs, sandbox: &Sandbox) -> Result<Option<ExitStatus>> {
    /// How long the output that a dead guest left has to be read.
    const LAST_OUTPUT: Duration = Duration::from_secs(2);
    let relayed = async {
        let terminal = terminal::wanted();
        let process = sandbox.spawn_main(terminal).await?;
        Relay::start(dirs, sandbox.stored(), process, terminal.is_some())?
            .until_exit(|| sandbox.interrupter().interrupt(libc::SIGKILL))
            .await
    };
    let mut relayed = std::pin::pin!(relayed);
    tokio::select! {
    biased;
    // `shutdown` knows whether that was asked for, and reports it if not.
    _ = sandbox.ended() => Ok(timeout(LAST_OUTPUT, relayed).await.ok().and_then(Result::ok)),
    status = &mut relayed => status.map(Some),
    }
}
