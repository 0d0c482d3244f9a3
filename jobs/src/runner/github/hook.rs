//! The hooks that GitHub's runner program runs before and after a job. Each waits for the host.
//!
//! A hook writes one line to a named pipe in the guest, and copies the reply from a second pipe
//! into the job's log. A *listener* process in the guest connects the two pipes to its own stdout
//! and stdin, which the host holds.

#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic
)]

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use belljar_sandbox::{Command, Error, Process, Sandbox};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tracing::debug;

use crate::runner::Result;
use crate::step::{self, StepError};

const PIPE_DIRECTORY: &str = "/var/tmp/belljar";
/// Creates both pipes, prints an empty line when they exist, and relays one message and its reply.
const LISTENER_SCRIPT: &str = r#"mkdir -p "${1%/*}" && mkfifo "$1.ask" "$1.answer" && echo &&
    read -r question <"$1.ask" && echo "$question" && exec cat >"$1.answer""#;
const MAX_MESSAGE_BYTES: usize = 512;

/// A hook that waits to be called.
pub(super) struct Hook {
    /// The script that the runner program must run.
    pub script: PathBuf,
    listener: Process,
}

impl Hook {
    /// Writes the hook's script into `workspace`, starts its listener, and waits until the pipes
    /// exist.
    ///
    /// The script waits up to `timeout` for the host's reply, and never fails the job.
    pub async fn install(
        sandbox: &Sandbox,
        workspace: &Path,
        name: &str,
        timeout: Duration,
    ) -> Result<Self> {
        let pipe = format!("{PIPE_DIRECTORY}/{name}");
        let seconds = timeout.as_secs();
        let ask = r#"echo "$GITHUB_REPOSITORY $GITHUB_RUN_ID" >"$0.ask" && cat "$0.answer""#;
        let text =
            format!("[ ! -p {pipe}.ask ] || timeout {seconds} sh -c '{ask}' {pipe} || true\n");
        let script = workspace.join(format!("{name}.sh"));
        fs::write(&script, text).map_err(Error::file("write", &script))?;

        let listen = Command::new(["sh", "-c", LISTENER_SCRIPT, "sh", &pipe]);
        let listener = sandbox.spawn(listen).await?;
        let mut hook = Self { script, listener };
        if hook.read_line().await.is_none() {
            let stderr = step::read_tail(hook.listener.stderr).await;
            return Err(StepError::failed("set up the runner's hooks", stderr).into());
        }
        Ok(hook)
    }

    /// Waits until the hook runs, and returns its message: `OWNER/NAME RUN_ID`, if the guest is
    /// honest. It never returns if the listener has ended.
    pub async fn wait_for_call(&mut self) -> String {
        match self.read_line().await {
            Some(message) => message,
            None => std::future::pending().await,
        }
    }

    /// Prints `text` into the job's log, and lets the job continue. This ends the listener, so a
    /// hook can be answered only once.
    pub async fn reply(&mut self, text: &str) {
        let written = self.listener.stdin.write_all(text.as_bytes()).await;
        let closed = self.listener.stdin.shutdown().await;
        // The job may have killed the listener, and then it only misses this text.
        if let Err(error) = written.and(closed) {
            debug!(%error, "cannot reply to a hook");
        }
    }

    /// Reads a line, or part of an overlong one. Returns `None` if the listener has ended.
    async fn read_line(&mut self) -> Option<String> {
        let mut line = Vec::new();
        loop {
            match self.listener.stdout.read_u8().await.ok()? {
                byte if byte != b'\n' && line.len() < MAX_MESSAGE_BYTES => line.push(byte),
                _ => return Some(String::from_utf8_lossy(&line).into()),
            }
        }
    }
}
