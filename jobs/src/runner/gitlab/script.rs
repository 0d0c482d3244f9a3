//! Runs one of GitLab's scripts, and passes on its output and the proxy's refusals.

use std::convert::Infallible;
use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::path::Path;
use std::time::Duration;

use belljar_sandbox::{Command, Process, Stream, TerminalFilter, files};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{sleep, timeout};

use super::{Executor, Verdict, containers};
use crate::runner::cache::User;
use crate::runner::pool::Refusals;
use crate::runner::{Error, Result};

const MOST_SCRIPT_BYTES: u64 = 64 << 20;
/// How long a cancelled script has to end.
const GRACE: Duration = Duration::from_secs(10);
const AUDIT_TICK: Duration = Duration::from_millis(500);

impl Executor {
    pub(super) async fn run_script(&self, script: &Path, stage: &str) -> Result<Verdict> {
        let read = |file| files::read_within(file, MOST_SCRIPT_BYTES);
        let script = File::open(script)
            .and_then(read)
            .map_err(belljar_sandbox::Error::file("read", script))?;
        let sandbox = self.sandbox()?;
        let is_users =
            matches!(stage, "build_script" | "after_script") || stage.starts_with("step_");
        let shell = match self.helper_user() {
            User::Job => Command::new(["bash"]),
            User::Root if is_users => User::Root.runs(containers::shell()),
            User::Root => User::Root.runs(Command::new(["bash", "-c", "umask 0 && exec bash"])),
        };
        let process = sandbox.exec(shell).await?;
        let (handle, mut refusals) = (process.handle.clone(), self.refusals(&sandbox)?);
        let cancel = async {
            handle.signal(self.stop.requested().await);
            let _ = timeout(GRACE, self.stop.insisted()).await;
            if is_users && self.job.image().is_some() {
                // The signal reaches only the client. If this fails, so does what follows.
                let _ = containers::kill(&sandbox).await;
            }
            handle.signal(libc::SIGKILL);
            sleep(GRACE).await;
        };
        let code = tokio::select! {
            code = feed(process, &script) => code,
            Err(error) = self.keep_showing(&mut refusals) => Err(error),
            () = cancel => Err(Error::Setting("the script did not end when it was killed".into())),
        };
        self.show(&mut refusals)?;
        match code? {
            0 if stage.starts_with("archive_cache") => {
                if let Err(error) = self.save_caches(&sandbox).await {
                    self.pool.say(&error.with_causes());
                }
                Ok(Verdict::Passed)
            }
            0 => Ok(Verdict::Passed),
            code => Ok(Verdict::Failed(code)),
        }
    }

    pub(super) fn show(&self, refusals: &mut Refusals) -> Result<()> {
        let lines = refusals.advance()?;
        lines.iter().for_each(|line| self.pool.say(line));
        Ok(())
    }

    async fn keep_showing(&self, refusals: &mut Refusals) -> Result<Infallible> {
        loop {
            sleep(AUDIT_TICK).await;
            self.show(refusals)?;
        }
    }
}

/// Gives a shell its script, passes its output on, and returns its exit code.
async fn feed(process: Process, script: &[u8]) -> Result<u8> {
    let mut stdin = process.stdin;
    let write = async {
        // A script that fails is not read to its end.
        if stdin.write_all(script).await.is_ok() {
            let _ = stdin.shutdown().await;
        }
    };
    let output = relay(Some(process.stdout), io::stdout());
    tokio::join!(write, output, relay(process.stderr, io::stderr()));
    Ok(process.handle.wait().await?.code())
}

async fn relay(stream: Option<Stream>, mut output: impl Write + IsTerminal) {
    let Some(mut stream) = stream else { return };
    // GitLab's log needs its escape sequences, but someone may try a stage by hand.
    let mut filter = output.is_terminal().then(TerminalFilter::default);
    let mut chunk = Vec::with_capacity(64 << 10);
    while let Ok(1..) = stream.read_buf(&mut chunk).await {
        let written = match &mut filter {
            Some(filter) => output.write_all(filter.filter(&chunk).as_bytes()),
            None => output.write_all(&chunk),
        };
        if written.and_then(|()| output.flush()).is_err() {
            return;
        }
        chunk.clear();
    }
}
