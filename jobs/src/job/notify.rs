//! Tells a webhook or a command that a job has ended.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use super::web::Endpoint;
use super::{Error, Outcome, Result, pipe, results};

const COMMAND_TIMEOUT: Duration = Duration::from_secs(60);
const WEBHOOK_PAUSES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(5)];

/// Who is told.
#[derive(Clone, Debug, Default)]
pub(super) struct Notify {
    pub webhook: Option<Endpoint>,
    pub command: Vec<String>,
    /// Where the command runs: beside the job's file.
    pub directory: PathBuf,
}

impl Notify {
    /// Tells everyone, and returns what went wrong.
    pub async fn send(&self, outcome: &Outcome, out: &Path) -> Vec<Error> {
        let (posted, ran) = tokio::join!(self.post(outcome), self.run(outcome, out));
        posted.err().into_iter().chain(ran.err()).collect()
    }

    async fn post(&self, outcome: &Outcome) -> Result<()> {
        let Some(webhook) = self.webhook.clone() else {
            return Ok(());
        };
        // The rest of a webhook's URL is often its password.
        let action = format!("tell {}", webhook.0.host_str().unwrap_or_default());
        let mut body = serde_json::json!(outcome);
        // Chat services show this field.
        body["text"] = format!("The job {} {}", outcome.name, outcome.verdict()).into();
        let post = move || {
            let (client, mut pauses) = (webhook.client(), WEBHOOK_PAUSES.into_iter());
            loop {
                let request = client.post(webhook.0.as_str());
                let sent = request
                    .content_type("application/json")
                    .send(body.to_string());
                let (failure, may_pass) = match sent.map(|response| response.status()) {
                    Ok(status) if status.is_success() => return Ok(()),
                    Ok(status) => (
                        format!("it answered {status}"),
                        status.is_server_error() || status == 429,
                    ),
                    Err(error) => (error.to_string(), true),
                };
                std::thread::sleep(pauses.next().filter(|_| may_pass).ok_or(failure)?);
            }
        };
        let posted: Result<(), String> = tokio::task::spawn_blocking(post)
            .await
            .map_err(|error| Error::step(&action, error))?;
        posted.map_err(|failure| Error::step(action, failure))
    }

    async fn run(&self, outcome: &Outcome, out: &Path) -> Result<()> {
        let Some((program, arguments)) = self.command.split_first() else {
            return Ok(());
        };
        let failed =
            |said: &dyn ToString| Error::step(format!("notify with {program:?}"), said.to_string());
        let result = File::open(out.join(results::RESULT)).map_err(|error| failed(&error))?;
        let mut child = tokio::process::Command::new(program)
            .args(arguments)
            .current_dir(&self.directory)
            .env("BELLJAR_JOB_OUT", out)
            .env("BELLJAR_JOB_NAME", &outcome.name)
            .env("BELLJAR_JOB_STATUS", outcome.status.to_string())
            .stdin(result)
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .map_err(|error| failed(&error))?;
        let said = pipe::last_words(child.stderr.take());
        let ended = async { tokio::join!(child.wait(), said) };
        match tokio::time::timeout(COMMAND_TIMEOUT, ended).await {
            Ok((Ok(status), _)) if status.success() => Ok(()),
            Ok((Ok(status), said)) => Err(failed(&format!("{status} {said}").trim_end())),
            Ok((Err(error), _)) => Err(failed(&error)),
            Err(_) => Err(failed(&"it took more than a minute")),
        }
    }
}
