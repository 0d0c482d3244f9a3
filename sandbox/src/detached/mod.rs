//! Sandboxes that outlive the process that started them.
//!
//! There is no daemon. The starter runs its own program again, in a new session, as the supervisor
//! of that one sandbox. It writes the job to that process's input, and reads reports from its
//! output until the main command runs.

mod console;
mod log;
mod supervisor;

use std::process::Stdio;

use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

pub(crate) use self::console::Console;
pub use self::log::{Chunk, Logs, Source};
pub(crate) use self::supervisor::init;
use crate::builder::Launch;
use crate::control::Refusal;
use crate::{Builder, Dirs, Error, Name, Result, StoredSandbox, WindowSize, start};

/// The program name that tells [`init`] what this process is for.
const ROLE: &str = "belljar-supervisor";

#[derive(Serialize, Deserialize)]
struct Job {
    launch: Launch,
    terminal: Option<WindowSize>,
}

#[derive(Serialize, Deserialize)]
enum Report {
    Notice(String),
    Started(Name),
    Failed(Refusal),
}

impl Builder {
    /// Starts the sandbox and its main command under a supervisor of their own, and keeps it.
    ///
    /// The command gets a terminal of the given size, or else no input. Its output goes to
    /// [`StoredSandbox::logs`] and to whoever is attached. The sandbox ends with it.
    pub async fn start_detached(mut self, terminal: Option<WindowSize>) -> Result<StoredSandbox> {
        self.launch.kept = true;
        // What may ask a question or show progress is done here, where the user is.
        start::provide(&self).await?;
        let job = serde_json::to_vec(&Job {
            launch: self.launch,
            terminal,
        })
        .map_err(Error::io("encode the sandbox's options"))?;

        let mut command = tokio::process::Command::new("/proc/self/exe");
        command
            .arg0(ROLE)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null());
        let mut supervisor = command.spawn().map_err(Error::io("start the supervisor"))?;
        if let (Some(mut input), Some(output)) = (supervisor.stdin.take(), supervisor.stdout.take())
        {
            input
                .write_all(&job)
                .await
                .map_err(Error::io("instruct the supervisor"))?;
            drop(input);
            let mut reports = BufReader::new(output).lines();
            while let Some(line) = reports
                .next_line()
                .await
                .map_err(Error::io("hear from the supervisor"))?
            {
                match serde_json::from_str(&line).map_err(Error::io("hear from the supervisor"))? {
                    Report::Notice(text) => self.reporter.notice(&text),
                    Report::Started(name) => return StoredSandbox::open(&Dirs::from_env()?, &name),
                    Report::Failed(refusal) => return Err(refusal.into()),
                }
            }
        }
        Err(Error::Died("the supervisor ended without a word. A program that embeds belljar must call `belljar::init` first".into()))
    }
}
