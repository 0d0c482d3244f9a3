//! `belljar runner`.

use std::env;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{self, Stdio};

use anyhow::{Context, Result};
use belljar::Dirs;
use belljar::runner::gitlab::{self, Executor, Verdict};
use belljar::runner::{Config, github};
use clap::{Args, Subcommand};

use crate::errors;
use crate::errors::FAILED;
use crate::job::{HostFlags, stop_on_signals};
use crate::output;

#[derive(Subcommand)]
pub enum Command {
    /// Keep ephemeral runners for GitHub Actions, each in a new sandbox
    Github {
        /// The runner's TOML file
        #[arg(long, value_name = "FILE")]
        config: PathBuf,
        #[command(flatten)]
        host: HostFlags,
    },
    /// Be a custom executor for GitLab's runner, with a new sandbox for each job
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
    /// Print the executor's settings, as `config_exec`
    Config,
    /// Start the job's sandbox, as `prepare_exec`
    Prepare,
    /// Run one of the job's scripts, as `run_exec`
    Run { script: PathBuf, stage: String },
    /// Remove the job's sandbox, as `cleanup_exec`
    Cleanup,
    /// Boot a sandbox for the next job. `cleanup` starts this
    #[command(hide = true)]
    Spare,
    /// Serve the metrics of this user's jobs
    Metrics,
}

impl Command {
    pub async fn run(self, dirs: &Dirs) -> Result<u8> {
        match self {
            Self::Github { config, host } => {
                github::run(
                    Config::read_with(dirs, &config)?,
                    host.host(dirs),
                    stop_on_signals()?,
                )
                .await?;
                Ok(0)
            }
            Self::Gitlab(gitlab) => Ok(gitlab.run(dirs).await.unwrap_or_else(|error| {
                errors::print(error);
                gitlab_code("SYSTEM_FAILURE_EXIT_CODE").unwrap_or(FAILED)
            })),
        }
    }
}

impl GitLab {
    async fn run(self, dirs: &Dirs) -> Result<u8> {
        let config = self
            .config
            .as_deref()
            .map(|path| Config::read_with(dirs, path))
            .transpose()?;
        let (config, host) = (config.unwrap_or_default(), self.host.host(dirs));
        let stop = stop_on_signals()?;
        let executor = || Executor::from_env(config.clone(), host.clone(), stop.clone());
        let verdict = match self.stage {
            Stage::Config => return output::json(&executor()?.config()).map(|()| 0),
            Stage::Prepare => executor()?.prepare().await?,
            Stage::Run { script, stage } => executor()?.run(&script, &stage).await?,
            Stage::Cleanup => return clean_up(&executor()?).await.map(|()| 0),
            Stage::Spare => return Ok(executor()?.keep_spare().await.map(|()| 0)?),
            Stage::Metrics => {
                return Ok(gitlab::serve_metrics(config, host, stop)
                    .await
                    .map(|()| 0)?);
            }
        };
        let Verdict::Failed(code) = verdict else {
            return Ok(0);
        };
        // `allow_failure:exit_codes` goes by this file.
        if let Some(path) = env::var_os("BUILD_EXIT_CODE_FILE") {
            fs::write(&path, code.to_string()).with_context(|| format!("cannot write {path:?}"))?;
        }
        Ok(gitlab_code("BUILD_FAILURE_EXIT_CODE").unwrap_or(1))
    }
}

/// GitLab waits for this stage, so the spare is left to a process of its own.
async fn clean_up(executor: &Executor) -> Result<()> {
    executor.cleanup().await?;
    let response = env::var_os("JOB_RESPONSE_FILE").filter(|_| executor.wants_spare());
    let Some(response) = response else {
        return Ok(());
    };
    let mut words: Vec<_> = env::args_os().skip(1).collect();
    if let Some(stage) = words.iter_mut().rfind(|word| *word == "cleanup") {
        *stage = "spare".into();
    }
    let mut spare = process::Command::new("/proc/self/exe");
    spare.arg0("belljar").args(words).process_group(0);
    // GitLab's runner removes the file as soon as this stage has ended.
    let response = File::open(&response).with_context(|| format!("cannot read {response:?}"))?;
    spare.env("JOB_RESPONSE_FILE", "/dev/stdin").stdin(response);
    let started = spare.stdout(Stdio::null()).stderr(Stdio::null()).spawn();
    started.map(drop).context("cannot start a spare")
}

fn gitlab_code(variable: &str) -> Option<u8> {
    env::var(variable).ok()?.parse().ok()
}
