//! `belljar runner`.

use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, Result};
use belljar::runner::gitlab::{self, Executor, Verdict};
use belljar::runner::{Config, github};
use clap::{Args, Subcommand};

use crate::job::{HostFlags, stop_on_signals};
use crate::{FAILED, output};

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
pub struct GitLab {
    /// The runner's TOML file
    #[arg(long, value_name = "FILE", global = true)]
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
    /// Serve the metrics of this user's jobs
    Metrics,
}

impl Command {
    pub async fn run(self) -> Result<u8> {
        match self {
            Self::Github { config, host } => {
                github::run(Config::read(&config)?, host.host(), stop_on_signals()?).await?;
                Ok(0)
            }
            Self::Gitlab(gitlab) => Ok(gitlab.run().await.unwrap_or_else(|error| {
                output::say(&format!("{error:#}"));
                gitlab_code("SYSTEM_FAILURE_EXIT_CODE").unwrap_or(FAILED)
            })),
        }
    }
}

impl GitLab {
    async fn run(self) -> Result<u8> {
        let config = self.config.as_deref().map(Config::read).transpose()?;
        let (config, host) = (config.unwrap_or_default(), self.host.host());
        let stop = stop_on_signals()?;
        let executor = || Executor::from_env(config.clone(), host.clone(), stop.clone());
        let verdict = match self.stage {
            Stage::Config => return output::json(&executor()?.config()).map(|()| 0),
            Stage::Prepare => executor()?.prepare().await?,
            Stage::Run { script, stage } => executor()?.run(&script, &stage).await?,
            Stage::Cleanup => return Ok(executor()?.cleanup().await.map(|()| 0)?),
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

fn gitlab_code(variable: &str) -> Option<u8> {
    env::var(variable).ok()?.parse().ok()
}
