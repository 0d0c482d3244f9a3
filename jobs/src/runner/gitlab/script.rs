//! Feeds one of GitLab's scripts to a shell in the guest, and relays the shell's output.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::path::Path;

use belljar_sandbox::{Error, Process, Result, Stream, TerminalFilter, files};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tracing::warn;

const MAX_SCRIPT_BYTES: u64 = 64 << 20;

/// Reads a script on the host. Fails if it is larger than [`MAX_SCRIPT_BYTES`].
pub(super) fn read(path: &Path) -> Result<Vec<u8>> {
    File::open(path)
        .and_then(|file| files::read_with_limit(file, MAX_SCRIPT_BYTES))
        .map_err(Error::file("read", path))
}

/// Returns whether `stage` runs the pipeline author's script, and not one that GitLab generated.
pub(super) fn is_user_stage(stage: &str) -> bool {
    matches!(stage, "build_script" | "after_script") || stage.starts_with("step_")
}

/// Writes `script` to the stdin of `shell`, relays the output, and returns the exit code.
pub(super) async fn run(shell: Process, script: &[u8]) -> Result<u8> {
    let mut stdin = shell.stdin;
    let write_script = async {
        // Errors are ignored, because a shell stops reading when its script fails.
        if stdin.write_all(script).await.is_ok() {
            let _ = stdin.shutdown().await;
        }
    };
    tokio::join!(
        write_script,
        relay(Some(shell.stdout), io::stdout()),
        relay(shell.stderr, io::stderr())
    );
    Ok(shell.handle.wait().await?.code())
}

/// Copies `stream` to `output`, until the stream ends or either side fails. If `output` is a
/// terminal, the control sequences that could act on the host are removed.
async fn relay(stream: Option<Stream>, mut output: impl Write + IsTerminal) {
    let Some(mut stream) = stream else { return };
    // GitLab's log needs the escape sequences. They are filtered only if a stage is run by hand.
    let mut filter = output.is_terminal().then(TerminalFilter::default);
    let mut chunk = Vec::with_capacity(64 << 10);
    // A read fails when the guest dies, and waiting for the shell reports that.
    while let Ok(1..) = stream.read_buf(&mut chunk).await {
        let written = match &mut filter {
            Some(filter) => output.write_all(filter.filter(&chunk).as_bytes()),
            None => output.write_all(&chunk),
        };
        if let Err(error) = written.and_then(|()| output.flush()) {
            warn!(%error, "cannot relay the script's output");
            return;
        }
        chunk.clear();
    }
}
