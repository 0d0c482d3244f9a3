//! Runs a *step*: a command of belljar's own, such as `git` or `tar`, in a guest.
//!
//! The guest controls what a step prints, so every stream that is read has a size limit.

#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic
)]

use belljar_sandbox::policy::Size;
use belljar_sandbox::{Details, Diagnostic, Process, printable};
use tokio::io::{self, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

/// How many bytes [`read_tail`] keeps.
const TAIL_BYTES: usize = 2000;
const TAIL_READ_BYTES: u16 = 16 << 10;
/// The limit on the output that [`output`] holds in memory.
const MAX_OUTPUT: Size = Size::from_bytes(32 << 20);
const BUFFER_BYTES: usize = 256 << 10;

/// Why a command of belljar's own failed in a guest. Text from the guest is already escaped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's message is its description")]
pub enum StepError {
    #[error(transparent)]
    Sandbox(#[from] belljar_sandbox::Error),
    #[error("cannot {action}: {reason}")]
    Failed { action: String, reason: String },
    #[error("cannot {action}: it is over the limit of {limit}")]
    OutputTooLarge { action: String, limit: Size },
}

impl StepError {
    pub(crate) fn failed(action: &str, reason: impl ToString) -> Self {
        Self::Failed {
            action: action.into(),
            reason: reason.to_string(),
        }
    }
}

impl Diagnostic for StepError {
    fn code(&self) -> &str {
        match self {
            Self::Sandbox(error) => error.code(),
            Self::Failed { .. } => "job_step_failed",
            Self::OutputTooLarge { .. } => "job_output_too_large",
        }
    }

    fn details(&self) -> Details {
        match self {
            Self::Sandbox(error) => error.details(),
            Self::Failed { .. } => Details::default(),
            Self::OutputTooLarge { limit, .. } => Details::default().with("limit", limit),
        }
    }
}

/// Copies `input` to the stdin of `process` and its stdout to `output`, and waits for it to exit.
///
/// Returns the end of its stderr. Fails with "cannot `action`" if the exit code is not 0, or if
/// the output is larger than `limit`.
pub(crate) async fn run(
    action: &str,
    process: Process,
    input: impl AsyncRead + Unpin,
    output: &mut (impl AsyncWrite + Unpin),
    limit: Size,
) -> Result<String, StepError> {
    let Process {
        mut stdin,
        stdout,
        stderr,
        handle,
        ..
    } = process;
    let write_stdin = async move {
        // Errors are ignored, because a process that stops reading reports why in its exit status.
        let mut input = BufReader::with_capacity(BUFFER_BYTES, input);
        if io::copy_buf(&mut input, &mut stdin).await.is_ok() {
            let _ = stdin.shutdown().await;
        }
        Ok(())
    };
    let copy_stdout = async {
        let mut stdout = BufReader::with_capacity(BUFFER_BYTES, stdout.take(limit.bytes() + 1));
        match io::copy_buf(&mut stdout, output).await {
            Ok(length) if length <= limit.bytes() => Ok(()),
            Ok(_) => Err(StepError::OutputTooLarge {
                action: action.into(),
                limit,
            }),
            Err(error) => Err(StepError::failed(action, error)),
        }
    };
    let read_stderr = async { Ok(read_tail(stderr).await) };
    let ((), (), stderr_tail) = tokio::try_join!(write_stdin, copy_stdout, read_stderr)?;

    match handle.wait().await?.code() {
        0 => Ok(stderr_tail),
        code if stderr_tail.is_empty() => {
            Err(StepError::failed(action, format!("exit code {code}")))
        }
        _ => Err(StepError::failed(action, stderr_tail)),
    }
}

/// Like [`run`] with an empty stdin, but returns the stdout of `process`.
pub(crate) async fn output(action: &str, process: Process) -> Result<Vec<u8>, StepError> {
    let mut bytes = Vec::new();
    run(action, process, io::empty(), &mut bytes, MAX_OUTPUT).await?;
    Ok(bytes)
}

/// Reads `stream` until it ends or fails, and returns its last bytes as one escaped line.
pub(crate) async fn read_tail(stream: Option<impl AsyncRead + Unpin>) -> String {
    let mut tail = Vec::new();
    if let Some(mut stream) = stream {
        while let Ok(1..) = (&mut stream)
            .take(TAIL_READ_BYTES.into())
            .read_buf(&mut tail)
            .await
        {
            tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
            tail.reserve(TAIL_READ_BYTES.into());
        }
    }
    one_line(&tail)
}

/// Joins the lines of another program's message and escapes it, so that an error can quote it.
pub(crate) fn one_line(message: &[u8]) -> String {
    let message = String::from_utf8_lossy(message);
    printable(message.split_whitespace().collect::<Vec<_>>().join(" "))
}
