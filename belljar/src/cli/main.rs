//! The `belljar` command: a thin layer over the library.

mod check;
mod console;
mod copy;
mod desktop;
mod doctor;
mod images;
mod job;
mod network;
mod options;
mod output;
mod policy;
mod processes;
mod relay;
mod run;
mod runner;
mod sandboxes;
mod signals;
mod terminal;
mod workspace;

use std::io::ErrorKind;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser, Subcommand};

/// The exit code when belljar itself fails.
const FAILED: u8 = 125;

/// Runs a command in its own microVM, with only the working directory and an egress proxy shared in.
#[derive(Parser)]
#[command(name = "belljar", version, max_term_width = 110)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a command in a new sandbox
    Run(Box<run::Run>),
    #[command(flatten)]
    Processes(processes::Command),
    /// Copy files into or out of a running sandbox
    Cp(copy::Cp),
    #[command(flatten)]
    Sandboxes(sandboxes::Command),
    #[command(flatten)]
    Workspace(workspace::Command),
    #[command(flatten)]
    Network(network::Command),
    #[command(flatten)]
    Policy(policy::Command),
    #[command(flatten)]
    Images(images::Command),
    /// Run a job that nobody watches, and leave its result in a directory
    Job(job::Job),
    /// Run a CI service's jobs, each in a new sandbox
    #[command(subcommand)]
    Runner(runner::Command),
    /// Say which back end this host will use, and why
    Doctor(doctor::Doctor),
    /// Print the completion script for a shell
    Completions { shell: clap_complete::Shell },
    /// Write a man page for each command
    Man {
        /// The directory for them, such as ~/.local/share/man/man1
        dir: PathBuf,
    },
}

impl Command {
    async fn run(self) -> Result<u8> {
        match self {
            Self::Run(command) => command.run().await,
            Self::Processes(command) => command.run().await,
            Self::Cp(command) => command.run().await,
            Self::Sandboxes(command) => command.run().await,
            Self::Workspace(command) => command.run().await,
            Self::Network(command) => command.run().await,
            Self::Policy(command) => command.run().await,
            Self::Images(command) => command.run().await,
            Self::Job(command) => command.run().await,
            Self::Runner(command) => command.run().await,
            Self::Doctor(command) => command.run(),
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "belljar", &mut script);
                output::line(String::from_utf8(script)?.trim_end()).map(|()| 0)
            }
            Self::Man { dir } => std::fs::create_dir_all(&dir)
                .and_then(|()| clap_mangen::generate_to(Cli::command(), &dir))
                .map(|()| 0)
                .with_context(|| format!("cannot write man pages in {dir:?}")),
        }
    }
}

fn main() -> ExitCode {
    belljar::init();
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => {
            let _ = error.print();
            return if error.use_stderr() {
                FAILED.into()
            } else {
                ExitCode::SUCCESS
            };
        }
    };
    run(cli.command)
        .unwrap_or_else(|error| report(&error))
        .into()
}

fn run(command: Command) -> Result<u8> {
    raise_descriptor_limit();
    leave_shares_off_the_path();
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .enable_all()
        .build()?;
    let result = runtime.block_on(command.run());
    // A download or a read of standard input may still block, and nothing needs it any more.
    runtime.shutdown_background();
    result
}

/// belljar runs git, QEMU and others by name, and none of those may be a guest's file.
#[expect(
    unsafe_code,
    reason = "the environment can only be changed while there is one thread"
)]
fn leave_shares_off_the_path() {
    // Without a home there is no command that runs a program.
    if let Ok(dirs) = belljar::Dirs::from_env() {
        // SAFETY: no other thread has been started yet.
        unsafe { std::env::set_var("PATH", dirs.search_path(".".as_ref())) };
    }
}

/// Each of a guest's connections takes two descriptors, and the usual soft limit is 1024.
fn raise_descriptor_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = maximum.unwrap_or(u64::MAX).min(1 << 16);
    // Without it, connections are refused sooner.
    let _ = setrlimit(
        Resource::Nofile,
        Rlimit {
            current: current.map(|current| current.max(wanted)),
            maximum,
        },
    );
}

/// Prints `error`, and returns its exit code.
fn report(error: &anyhow::Error) -> u8 {
    if error
        .downcast_ref::<std::io::Error>()
        .is_some_and(|error| error.kind() == ErrorKind::BrokenPipe)
    {
        return belljar::ExitStatus::Signal(13).code();
    }
    output::say(&format!("{error:#}"));
    error
        .downcast_ref::<belljar::Error>()
        .map_or(FAILED, belljar::Error::exit_code)
}
