//! Runs a step of belljar's own in a guest, with limits on all that comes back.

#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic
)]

use belljar_policy::Size;
use belljar_sandbox::{Process, printable};
use tokio::io::{self, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

use crate::job::{Error, Result};

/// How much of a step's errors is kept.
const LAST_WORDS: usize = 2000;
const MOST_TEXT: Size = Size::from_bytes(32 << 20);
const CHUNK: usize = 256 << 10;

/// Feeds `process` with `input`, and copies up to `limit` of its output to `output`.
///
/// Returns the end of its errors. If it fails, the error says that it cannot do `action`.
pub(crate) async fn run(
    action: &str,
    process: Process,
    input: impl AsyncRead + Unpin,
    output: &mut (impl AsyncWrite + Unpin),
    limit: Size,
) -> Result<String> {
    let Process {
        mut stdin,
        stdout,
        stderr,
        handle,
        ..
    } = process;
    let feed = async move {
        // A process that stops reading says why in its status.
        if io::copy_buf(&mut BufReader::with_capacity(CHUNK, input), &mut stdin)
            .await
            .is_ok()
        {
            let _ = stdin.shutdown().await;
        }
        Ok(())
    };
    let drain = async {
        let mut stdout = BufReader::with_capacity(CHUNK, stdout.take(limit.bytes() + 1));
        match io::copy_buf(&mut stdout, output).await {
            Ok(length) if length <= limit.bytes() => Ok(()),
            Ok(_) => Err(Error::TooLarge {
                action: action.into(),
                limit,
            }),
            Err(error) => Err(Error::step(action, error)),
        }
    };
    let ((), (), said) = tokio::try_join!(feed, drain, async { Ok(last_words(stderr).await) })?;
    match handle.wait().await?.code() {
        0 => Ok(said),
        code if said.is_empty() => Err(Error::step(action, format!("exit code {code}"))),
        _ => Err(Error::step(action, said)),
    }
}

/// The output of a process that needs no input.
pub(crate) async fn output(action: &str, process: Process) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    run(action, process, io::empty(), &mut bytes, MOST_TEXT).await?;
    Ok(bytes)
}

/// Reads a stream to its end, and returns the last of it as one printable line.
pub(crate) async fn last_words(stream: Option<impl AsyncRead + Unpin>) -> String {
    let mut kept = Vec::new();
    if let Some(mut stream) = stream {
        while let Ok(1..) = (&mut stream).take(16 << 10).read_buf(&mut kept).await {
            kept.drain(..kept.len().saturating_sub(LAST_WORDS));
            kept.reserve(16 << 10);
        }
    }
    one_line(&kept)
}

/// A program's message, fit to be part of one of ours.
pub(crate) fn one_line(message: &[u8]) -> String {
    let message = String::from_utf8_lossy(message);
    printable(message.split_whitespace().collect::<Vec<_>>().join(" "))
}
