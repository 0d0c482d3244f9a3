//! Notifies a webhook or a command when a job has ended.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use tracing::{debug, info};

use super::result_dir::RESULT;
use super::{Error, Outcome, Result};
use crate::blocking::spawn_blocking;
use crate::http::Endpoint;
use crate::step;

const COMMAND_TIMEOUT: Duration = Duration::from_secs(60);
const WEBHOOK_RETRY_DELAYS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(5)];

/// A job's `[notify]` table.
#[derive(Clone, Debug, Default)]
pub(super) struct Notify {
    pub webhook: Option<Endpoint>,
    /// A command to run on the host. It is empty if there is none.
    pub command: Vec<String>,
    /// The command's working directory, which is the directory of the job's file.
    pub directory: PathBuf,
}

impl Notify {
    /// Calls the webhook and runs the command, both at once, and returns their errors. `out` is the
    /// result directory.
    pub async fn send(&self, outcome: &Outcome, out: &Path) -> Vec<Error> {
        let (webhook, command) =
            tokio::join!(self.call_webhook(outcome), self.run_command(outcome, out));
        [webhook, command]
            .into_iter()
            .filter_map(Result::err)
            .collect()
    }

    /// Posts `outcome` as JSON to the webhook, if there is one, with a `text` field that sums it
    /// up.
    async fn call_webhook(&self, outcome: &Outcome) -> Result<()> {
        let Some(webhook) = self.webhook.clone() else {
            return Ok(());
        };
        let started = Instant::now();
        let host = webhook.0.host_str().unwrap_or_default().to_owned();
        let mut body = serde_json::json!(outcome);
        // Chat services show this field.
        body["text"] = format!("The job {} {}", outcome.name, outcome.verdict()).into();

        let posted = spawn_blocking(move || post_with_retries(&webhook, &body.to_string()))
            .await
            .unwrap_or_else(|error| Err(error.to_string()));
        posted.map_err(|reason| Error::Webhook { host, reason })?;
        info!(elapsed = ?started.elapsed(), "called the webhook");
        Ok(())
    }

    /// Runs the command, if there is one, on the host with `result.json` on its stdin. Fails unless
    /// the command exits with 0, and kills it after [`COMMAND_TIMEOUT`].
    async fn run_command(&self, outcome: &Outcome, out: &Path) -> Result<()> {
        let Some((program, arguments)) = self.command.split_first() else {
            return Ok(());
        };
        let started = Instant::now();
        let failed = |reason: String| Error::NotifyCommand {
            program: program.clone(),
            reason,
        };
        let result = File::open(out.join(RESULT)).map_err(|error| failed(error.to_string()))?;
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
            .map_err(|error| failed(error.to_string()))?;

        let read_stderr = step::read_tail(child.stderr.take());
        let wait = async { tokio::join!(child.wait(), read_stderr) };
        let Ok((status, stderr)) = tokio::time::timeout(COMMAND_TIMEOUT, wait).await else {
            return Err(failed("it took more than a minute".into()));
        };
        let status = status.map_err(|error| failed(error.to_string()))?;
        if !status.success() {
            return Err(failed(format!("{status} {stderr}").trim_end().into()));
        }
        info!(elapsed = ?started.elapsed(), "ran the notification command");
        Ok(())
    }
}

/// Posts the JSON text `body`, and retries transient failures. The error is the last failure.
/// Blocks the thread, also between the tries.
fn post_with_retries(webhook: &Endpoint, body: &str) -> Result<(), String> {
    let client = webhook.client();
    let mut delays = WEBHOOK_RETRY_DELAYS.into_iter();
    loop {
        let request = client
            .post(webhook.0.as_str())
            .content_type("application/json");
        let (reason, status) = match request.send(body).map(|response| response.status()) {
            Ok(status) if status.is_success() => return Ok(()),
            Ok(status) => (format!("it answered {status}"), Some(status.as_u16())),
            Err(error) => (error.to_string(), None),
        };
        let is_transient = matches!(status, None | Some(429 | 500..=599));
        if !is_transient {
            return Err(reason);
        }
        let Some(delay) = delays.next() else {
            return Err(reason);
        };
        // The reason is not logged, because a client's error can quote the URL.
        debug!(status, ?delay, "retrying the webhook");
        std::thread::sleep(delay);
    }
}
