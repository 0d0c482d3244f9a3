//! `belljar runner`: runs the jobs of GitHub Actions or GitLab CI, each in a new sandbox.
//!
//! GitLab Runner calls belljar as a *custom executor*, once for each stage of a job. A *spare* is a
//! sandbox that is booted before the next job arrives.

use std::env;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{self, Stdio};

use anyhow::{Context, Result};
use belljar::Dirs;
use belljar::runner::gitlab::{self, Executor, Verdict};
use belljar::runner::{Config, github};
use clap::{Args, Subcommand};
use tracing::warn;

use crate::errors::{self, FAILED};
use crate::job::{HostFlags, stop_on_signals};
use crate::output;

#[derive(Subcommand)]
pub enum Command {
    /// Run ephemeral GitHub Actions runners, each in a new sandbox
    Github {
        /// The runner's TOML file
        #[arg(long, value_name = "FILE")]
        config: PathBuf,
        #[command(flatten)]
        host: HostFlags,
    },
    /// Act as a custom executor for GitLab Runner, with a new sandbox for each job
    Gitlab(GitLab),
}

#[derive(Args)]
// The flags may also follow the stage.
#[command(mut_args(|flag| flag.global(true)))]
pub struct GitLab {
    /// The runner's TOML file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    host: HostFlags,
    #[command(subcommand)]
    stage: Stage,
}

#[derive(Subcommand)]
enum Stage {
    /// Print the executor's settings (GitLab's `config_exec`)
    Config,
    /// Start the job's sandbox (GitLab's `prepare_exec`)
    Prepare,
    /// Run one of the job's scripts (GitLab's `run_exec`)
    Run {
        /// The path of the script, which GitLab Runner passes
        script: PathBuf,
        /// The name of the script's stage, such as get_sources, which GitLab Runner passes
        stage: String,
    },
    /// Remove the job's sandbox (GitLab's `cleanup_exec`)
    Cleanup,
    /// Boot a spare sandbox for the next job. `cleanup` runs this command
    #[command(hide = true)]
    Spare,
    /// Serve the metrics of this user's jobs
    Metrics,
}

impl Command {
    /// Runs the subcommand, and returns the exit code. An error in a GitLab stage is printed here,
    /// and becomes the exit code that GitLab Runner has chosen for a system failure.
    pub async fn run(self, dirs: &Dirs) -> Result<u8> {
        match self {
            Self::Github { config, host } => run_github(dirs, &config, host).await,
            Self::Gitlab(gitlab) => Ok(gitlab.run(dirs).await.unwrap_or_else(|error| {
                errors::print(error);
                exit_code_from_env("SYSTEM_FAILURE_EXIT_CODE").unwrap_or(FAILED)
            })),
        }
    }
}

/// Runs GitHub runners until a signal stops them and their jobs have ended.
async fn run_github(dirs: &Dirs, config_file: &Path, flags: HostFlags) -> Result<u8> {
    let config = Config::read_with(dirs, config_file)?;
    github::run(config, flags.into_host(dirs), stop_on_signals()?).await?;
    Ok(0)
}

impl GitLab {
    /// Runs one stage of the custom executor, and returns the exit code for GitLab Runner.
    async fn run(self, dirs: &Dirs) -> Result<u8> {
        let config = match &self.config {
            Some(path) => Config::read_with(dirs, path)?,
            None => Config::default(),
        };
        let host = self.host.into_host(dirs);
        let stop = stop_on_signals()?;
        let executor = || Executor::from_env(config.clone(), host.clone(), stop.clone());

        match self.stage {
            Stage::Config => output::json(&executor()?.config())?,
            Stage::Prepare => return report_verdict(executor()?.prepare().await?),
            Stage::Run { script, stage } => {
                return report_verdict(executor()?.run(&script, &stage).await?);
            }
            Stage::Cleanup => clean_up(&executor()?).await?,
            Stage::Spare => executor()?.keep_spare().await?,
            Stage::Metrics => gitlab::serve_metrics(config, host, stop).await?,
        }
        Ok(0)
    }
}

/// Returns the exit code that tells GitLab Runner the verdict. After a failure, also writes the
/// script's own exit code to the file that `allow_failure:exit_codes` reads.
fn report_verdict(verdict: Verdict) -> Result<u8> {
    let Verdict::Failed(code) = verdict else {
        return Ok(0);
    };
    if let Some(path) = env::var_os("BUILD_EXIT_CODE_FILE") {
        fs::write(&path, code.to_string()).with_context(|| format!("cannot write {path:?}"))?;
    }
    Ok(exit_code_from_env("BUILD_FAILURE_EXIT_CODE").unwrap_or(1))
}

/// Removes the job's sandbox, and starts a spare one for the next job if that is wanted.
async fn clean_up(executor: &Executor) -> Result<()> {
    executor.cleanup().await?;
    if let Some(job_response) = env::var_os("JOB_RESPONSE_FILE")
        && executor.wants_spare()
    {
        spawn_spare(job_response.as_ref())?;
    }
    Ok(())
}

/// Runs this command line again in the background, with `spare` in place of `cleanup`. That is a
/// separate process because GitLab Runner waits for the cleanup stage to exit.
///
/// `job_response` is the file in which GitLab Runner describes the job.
fn spawn_spare(job_response: &Path) -> Result<()> {
    let mut arguments: Vec<_> = env::args_os().skip(1).collect();
    if let Some(stage) = arguments.iter_mut().rfind(|word| *word == "cleanup") {
        *stage = "spare".into();
    }
    // GitLab Runner removes the file when this stage ends, so the child gets it already open.
    let file = File::open(job_response).with_context(|| format!("cannot read {job_response:?}"))?;
    process::Command::new("/proc/self/exe")
        .arg0("belljar")
        .args(arguments)
        .process_group(0)
        .env("JOB_RESPONSE_FILE", "/dev/stdin")
        .stdin(file)
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .context("cannot start a spare sandbox")?;
    Ok(())
}

/// Returns the exit code that GitLab Runner has put in `variable`, if it is set and valid.
fn exit_code_from_env(variable: &str) -> Option<u8> {
    let code = env::var_os(variable)?.to_string_lossy().parse();
    code.inspect_err(|error| warn!(%error, variable, "ignoring an invalid exit code"))
        .ok()
}
