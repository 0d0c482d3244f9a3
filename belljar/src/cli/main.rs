//! The `belljar` command: a thin layer over the library.

mod console;
mod copy;
mod desktop;
mod doctor;
mod errors;
mod flags;
mod images;
mod job;
mod network;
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

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use belljar::{Dirs, ErrorReport, logging};
use clap::{CommandFactory, Parser, Subcommand};

/// Runs a command in its own microVM, with only the working directory and an egress proxy shared in.
#[derive(Parser)]
#[command(name = "belljar", version, max_term_width = 110)]
struct Cli {
    /// Print belljar's debug log on standard error. BELLJAR_LOG sets a finer filter
    #[arg(long, global = true, help_heading = "Logging")]
    verbose: bool,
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
    async fn run(self, dirs: belljar::Result<Dirs>) -> Result<u8> {
        match self {
            Self::Run(command) => command.run(&dirs?).await,
            Self::Processes(command) => command.run(&dirs?).await,
            Self::Cp(command) => command.run(&dirs?).await,
            Self::Sandboxes(command) => command.run(&dirs?).await,
            Self::Workspace(command) => command.run(&dirs?).await,
            Self::Network(command) => command.run(&dirs?).await,
            Self::Policy(command) => command.run(&dirs?),
            Self::Images(command) => command.run(&dirs?).await,
            Self::Job(command) => command.run(&dirs?).await,
            Self::Runner(command) => command.run(&dirs?).await,
            Self::Doctor(command) => command.run(&dirs?),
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
    let code = match Cli::try_parse() {
        Ok(cli) => run(cli).unwrap_or_else(|error| errors::exit_with(error, wants_json())),
        Err(error) => report_usage(&error),
    };
    code.into()
}

/// Prints the help, the version or a mistake in the arguments, and returns the exit code.
fn report_usage(error: &clap::Error) -> u8 {
    // There is nowhere left to report a failure.
    let _ = error.print();
    if !error.use_stderr() {
        return 0;
    }
    if wants_json() {
        let text = error.to_string();
        let message = text.split("\n\n").next().unwrap_or_default();
        let message = message.trim_start_matches("error: ").trim_end();
        errors::print_json(&ErrorReport::new("invalid_usage", message));
    }
    errors::FAILED
}

/// Whether `--json` is among belljar's own arguments, even if they cannot be parsed.
fn wants_json() -> bool {
    let mut own_arguments = std::env::args_os().take_while(|argument| argument != "--");
    own_arguments.any(|argument| argument == "--json")
}

fn run(cli: Cli) -> Result<u8> {
    let mut log_options = logging::Options::from_env();
    log_options.verbose = cli.verbose;
    logging::init(log_options)?;
    raise_descriptor_limit();
    // Only the commands that need no directory work without a home, and they run no program.
    let dirs = Dirs::from_env();
    if let Ok(dirs) = &dirs {
        remove_shares_from_path(dirs);
    }

    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .enable_all()
        .build()?;
    let result = runtime.block_on(cli.command.run(dirs));
    // A download or a read of standard input may still block, and nothing needs it any more.
    runtime.shutdown_background();
    result
}

/// belljar runs git, QEMU and others by name, and none of those may be a guest's file.
#[expect(
    unsafe_code,
    reason = "the environment can only be changed while there is one thread"
)]
fn remove_shares_from_path(dirs: &Dirs) {
    // SAFETY: no other thread has been started yet.
    unsafe { std::env::set_var("PATH", dirs.search_path(".".as_ref())) };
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
