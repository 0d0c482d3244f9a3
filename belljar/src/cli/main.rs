//! The `belljar` command: a thin layer over the library.

mod command_error;
mod command_form;
mod console;
mod copy;
mod desktop;
mod df;
mod doctor;
mod errors;
mod flags;
mod images;
mod init;
mod job;
mod missing_tools;
mod network;
mod output;
mod policy;
mod processes;
mod relay;
mod removal;
mod resume;
mod run;
mod runner;
mod sandboxes;
mod signals;
mod terminal;
mod undo;
mod workspace;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use belljar::{Dirs, ErrorReport, logging};
use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand};
use tracing::{debug, warn};

use crate::command_error::CommandError;

/// Runs a command in its own microVM, which can access only the working directory and allowed hosts.
#[derive(Parser)]
#[command(name = "belljar", version, max_term_width = 110)]
struct Cli {
    /// Print belljar's debug log on standard error. Set BELLJAR_LOG for a more precise filter
    #[arg(long, global = true, help_heading = "Logging")]
    verbose: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a command in a new sandbox
    Run(Box<run::Run>),
    /// Write a belljar.toml with this project's tools, package indexes and ports, and trust it
    Init(init::Init),
    #[command(flatten)]
    Processes(processes::Command),
    /// Copy files into or out of a sandbox
    Cp(copy::Cp),
    #[command(flatten)]
    Sandboxes(sandboxes::Command),
    #[command(flatten)]
    Workspace(workspace::Command),
    #[command(flatten)]
    Undo(undo::Command),
    #[command(flatten)]
    Network(network::Command),
    #[command(flatten)]
    Policy(policy::Command),
    #[command(flatten)]
    Images(images::Command),
    /// Run an unattended job, and write its result to a directory
    Job(job::Job),
    /// Run a CI service's jobs, each in a new sandbox
    #[command(subcommand)]
    Runner(runner::Command),
    /// Show what belljar stores, by project, and the command that frees each part
    Df(df::Df),
    /// Check that this host can run sandboxes, and show which back end it will use
    Doctor(doctor::Doctor),
    /// Print the completion script for a shell
    Completions {
        /// The shell to print the script for
        shell: clap_complete::Shell,
    },
    /// Write a man page for each command
    Man {
        /// The directory to write to, such as ~/.local/share/man/man1
        dir: PathBuf,
    },
}

impl Command {
    /// Runs the subcommand, and returns the exit code. `dirs` is an error if the user has no home
    /// directory, which only `completions` and `man` can do without.
    async fn run(self, dirs: belljar::Result<Dirs>) -> Result<u8> {
        match self {
            Self::Run(command) => command.run(&dirs?).await,
            Self::Init(command) => command.run(&dirs?),
            Self::Processes(command) => command.run(&dirs?).await,
            Self::Cp(command) => command.run(&dirs?).await,
            Self::Sandboxes(command) => command.run(&dirs?).await,
            Self::Workspace(command) => command.run(&dirs?).await,
            Self::Undo(command) => command.run(&dirs?).await,
            Self::Network(command) => command.run(&dirs?).await,
            Self::Policy(command) => command.run(&dirs?).await,
            Self::Images(command) => command.run(&dirs?).await,
            Self::Job(command) => command.run(&dirs?).await,
            Self::Runner(command) => command.run(&dirs?).await,
            Self::Df(command) => command.run(&dirs?),
            Self::Doctor(command) => command.run(&dirs?),
            Self::Completions { shell } => print_completions(shell),
            Self::Man { dir } => write_man_pages(&dir),
        }
    }
}

fn print_completions(shell: clap_complete::Shell) -> Result<u8> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "belljar", &mut script);
    output::line(String::from_utf8(script)?.trim_end())?;
    Ok(0)
}

/// Creates `dir` if needed, and writes a man page for each command into it.
fn write_man_pages(dir: &Path) -> Result<u8> {
    let context = || format!("cannot write man pages in {dir:?}");
    std::fs::create_dir_all(dir).with_context(context)?;
    clap_mangen::generate_to(Cli::command(), dir).with_context(context)?;
    Ok(0)
}

fn main() -> ExitCode {
    belljar::init();
    let code = match parse_arguments() {
        Ok((cli, subcommand)) => run(cli, &subcommand).unwrap_or_else(|error| {
            let lacks_recipe = errors::to_report(&error).code == "recipe_not_found";
            let code = errors::report_fatal(error, wants_json());
            if lacks_recipe && let Some(form) = line_with_separator() {
                output::message(&format!("to run it as a command: {form}"));
            }
            code
        }),
        Err(error) => report_usage(&error),
    };
    code.into()
}

/// Parses the command line. Also returns the subcommand's name.
fn parse_arguments() -> Result<(Cli, String), clap::Error> {
    let mut command = Cli::command();
    let matches = command.try_get_matches_from_mut(std::env::args_os())?;
    let cli = Cli::from_arg_matches(&matches).map_err(|error| error.format(&mut command))?;
    Ok((cli, subcommand_name(&matches)))
}

/// Returns the subcommand's full name, such as `image build`, without any of its arguments.
fn subcommand_name(mut matches: &ArgMatches) -> String {
    let mut names = Vec::new();
    while let Some((name, nested)) = matches.subcommand() {
        names.push(name);
        matches = nested;
    }
    names.join(" ")
}

/// Prints the help, the version or a usage error, and returns the exit code.
fn report_usage(error: &clap::Error) -> u8 {
    if error.use_stderr()
        && let Some(form) = line_with_separator()
    {
        output::message(&format!(
            "a command, or a coding agent's arguments, go after `--`: {form}"
        ));
        return errors::FAILED;
    }
    // There is nowhere left to report a failure.
    _ = error.print();
    if !error.use_stderr() {
        return 0;
    }
    if wants_json() {
        // The first paragraph is the error. The rest is usage text.
        let text = error.to_string();
        let message = text.split("\n\n").next().unwrap_or_default();
        let message = message.trim_start_matches("error: ").trim_end();
        errors::print_json(&ErrorReport::new("invalid_usage", message));
    }
    errors::FAILED
}

/// Returns the command line with the `--` that it lacks, if it is a `belljar run` or `exec`.
fn line_with_separator() -> Option<String> {
    command_form::with_separator(&Cli::command(), &Vec::from_iter(std::env::args_os()))
}

/// Returns whether `--json` is among belljar's own arguments, even if they cannot be parsed.
fn wants_json() -> bool {
    let mut own_arguments = std::env::args_os().take_while(|argument| argument != "--");
    own_arguments.any(|argument| argument == "--json")
}

/// Sets up the process (logging, the open file limit, PATH and the async runtime), runs the
/// subcommand, and returns the exit code. `subcommand` is its name, for the log.
fn run(cli: Cli, subcommand: &str) -> Result<u8> {
    let mut log_options = logging::Options::from_env();
    log_options.verbose = cli.verbose;
    logging::init(log_options)?;
    debug!(
        version = env!("CARGO_PKG_VERSION"),
        subcommand, "belljar started"
    );

    raise_descriptor_limit();
    // The commands that work without a home directory run no other program, so PATH can stay.
    let dirs = Dirs::from_env();
    if let Ok(dirs) = &dirs {
        remove_shares_from_path(dirs);
    }

    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .enable_all()
        .build()
        .context(CommandError::new(
            "runtime_start_failed",
            "cannot start the async runtime",
        ))?;
    let result = runtime.block_on(cli.command.run(dirs));
    // A download or a read of standard input may still block, and nothing needs it any more.
    runtime.shutdown_background();
    result
}

/// Removes the directories that a guest can write from PATH. belljar runs git, QEMU and other
/// programs by name, and must never run a guest's file instead.
#[expect(
    unsafe_code,
    reason = "the environment can only be changed while there is one thread"
)]
fn remove_shares_from_path(dirs: &Dirs) {
    use belljar::workspace::USER_PATH_VARIABLE;

    // The file server holds those directories. A detached supervisor inherits the variable.
    if std::env::var_os(USER_PATH_VARIABLE).is_none()
        && let Some(path) = std::env::var_os("PATH")
    {
        // SAFETY: no other thread has been started yet.
        unsafe { std::env::set_var(USER_PATH_VARIABLE, path) };
    }
    let workspace = belljar::config::find_workspace(dirs, ".".as_ref());
    // SAFETY: no other thread has been started yet.
    unsafe { std::env::set_var("PATH", dirs.search_path(&workspace)) };
}

/// Raises the soft limit on open files. Each guest connection takes two descriptors, and the usual
/// limit is only 1024.
fn raise_descriptor_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = maximum.unwrap_or(u64::MAX).min(1 << 16);
    let limit = Rlimit {
        current: current.map(|current| current.max(wanted)),
        maximum,
    };
    if let Err(error) = setrlimit(Resource::Nofile, limit) {
        warn!(%error, wanted, "cannot raise the open file limit, so fewer connections will fit");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Asserts that `command`, its arguments and its subcommands all have help text.
    fn assert_described(command: &clap::Command) {
        let name = command.get_name();
        assert!(command.get_about().is_some(), "{name}");
        for argument in command.get_arguments() {
            assert!(
                argument.get_help().is_some(),
                "{name}: {}",
                argument.get_id()
            );
        }
        command.get_subcommands().for_each(assert_described);
    }

    #[test]
    fn every_argument_has_help() {
        assert_described(&Cli::command());
    }

    #[test]
    fn logged_name_has_no_arguments() {
        let matches = Cli::command().get_matches_from(["belljar", "image", "pull", "private"]);
        assert_eq!(subcommand_name(&matches), "image pull");
    }
}
