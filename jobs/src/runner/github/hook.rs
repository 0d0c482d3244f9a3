//! The runner program's hooks, by which a job's start and end wait for the host.
//!
//! A hook asks through one named pipe in the guest, and prints what comes back through another into
//! the job's log. A process that the host has started holds their other ends.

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

use crate::job;
use crate::job::pipe;
use crate::runner::Result;

const PIPES: &str = "/var/tmp/belljar";
const LISTEN: &str = r#"mkdir -p "${1%/*}" && mkfifo "$1.ask" "$1.answer" && echo &&
    read -r question <"$1.ask" && echo "$question" && exec cat >"$1.answer""#;
const LONGEST_QUESTION: usize = 512;

/// A hook that waits to be called.
pub(super) struct Hook {
    /// What the runner program is to run.
    pub script: PathBuf,
    listener: Process,
}

impl Hook {
    /// Writes the hook into `share`. It waits up to `patience` for the host, and never fails a job.
    pub async fn install(
        sandbox: &Sandbox,
        share: &Path,
        name: &str,
        patience: Duration,
    ) -> Result<Self> {
        let (pipe, seconds) = (format!("{PIPES}/{name}"), patience.as_secs());
        let ask = r#"echo "$GITHUB_REPOSITORY $GITHUB_RUN_ID" >"$0.ask" && cat "$0.answer""#;
        let text =
            format!("[ ! -p {pipe}.ask ] || timeout {seconds} sh -c '{ask}' {pipe} || true\n");
        let script = share.join(format!("{name}.sh"));
        fs::write(&script, text).map_err(Error::file("write", &script))?;

        let listen = Command::new(["sh", "-c", LISTEN, "sh", &pipe]);
        let listener = sandbox.spawn(listen).await?;
        let mut hook = Self { script, listener };
        if hook.line().await.is_none() {
            let said = pipe::last_words(hook.listener.stderr).await;
            return Err(job::Error::step("set up the runner's hooks", said).into());
        }
        Ok(hook)
    }

    /// Waits until the hook runs, and returns the guest's words.
    pub async fn called(&mut self) -> String {
        match self.line().await {
            Some(question) => question,
            None => std::future::pending().await,
        }
    }

    /// Lets the job go on, with `text` in its log.
    pub async fn answer(&mut self, text: &str) {
        // A guest that does not listen has only itself to blame.
        let _ = self.listener.stdin.write_all(text.as_bytes()).await;
        let _ = self.listener.stdin.shutdown().await;
    }

    async fn line(&mut self) -> Option<String> {
        let mut line = Vec::new();
        loop {
            match self.listener.stdout.read_u8().await.ok()? {
                byte if byte != b'\n' && line.len() < LONGEST_QUESTION => line.push(byte),
                _ => return Some(String::from_utf8_lossy(&line).into()),
            }
        }
    }
}
