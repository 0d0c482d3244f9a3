//! `belljar cp`: copies files between the host and a sandbox.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, bail};
use belljar::{Dirs, Name, Sandbox, StoredSandbox};
use clap::Args;
use rustix::io::Errno;
use rustix::stdio;

use crate::console::Console;
use crate::relay::OutputWriter;
use crate::signals::Signals;

#[derive(Args)]
pub struct Cp {
    /// What to copy: a path on the host, NAME:PATH in a sandbox, or - for standard input
    source: PathBuf,
    /// Where to copy it: a path on the host, NAME:PATH, or - for standard output. If this is a directory, the copy goes inside it
    target: PathBuf,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Direction {
    In,
    Out,
}

impl Cp {
    /// Copies into or out of the sandbox, and returns the exit code. A stopped sandbox is booted
    /// for the copy, without its command. Fails unless exactly one of the two paths is `NAME:PATH`.
    pub async fn run(self, dirs: &Dirs) -> Result<u8> {
        let (direction, (name, guest_path), host_path) = match (
            parse_sandbox_path(&self.source),
            parse_sandbox_path(&self.target),
        ) {
            (Some(source), None) => (Direction::Out, source, &self.target),
            (None, Some(target)) => (Direction::In, target, &self.source),
            _ => bail!(
                "exactly one of the paths must be NAME:PATH. If a host path has a colon, \
                 start it with ./"
            ),
        };
        let stored = StoredSandbox::open(dirs, &name)?;
        let mut signals = Signals::catch()?;
        let mut booted = None;
        let boot_and_copy = async {
            if !stored.is_running()? {
                let builder = Sandbox::resume(dirs, &name)?.reporter(Arc::new(Console::default()));
                booted = Some(builder.start_for_copy(direction == Direction::Out).await?);
            }
            copy(&stored, direction, guest_path, host_path).await
        };
        // Dropping a copy removes its temporary file.
        let code = tokio::select! {
            copied = boot_and_copy => copied.map(|()| 0),
            signal = signals.next() => Ok(Signals::exit_code(signal)),
        };
        if let Some(sandbox) = booted {
            sandbox.shutdown().await?;
        }
        match code {
            // As other programs do, exit silently when the reader of the output has gone.
            Err(belljar::Error::Io { source, .. }) if source.kind() == io::ErrorKind::WriteZero => {
                Ok(Signals::exit_code(libc::SIGPIPE))
            }
            code => Ok(code?),
        }
    }
}

/// Copies in a running sandbox. The host path `-` stands for standard input or output.
async fn copy(
    sandbox: &StoredSandbox,
    direction: Direction,
    guest_path: &Path,
    host_path: &Path,
) -> belljar::Result<()> {
    let is_stream = host_path.as_os_str() == "-";
    match direction {
        Direction::In if is_stream => sandbox.write_file(guest_path, io::stdin()).await,
        Direction::In => sandbox.copy_in(host_path, guest_path).await,
        Direction::Out if is_stream => {
            let stdout = FilteredStdout(OutputWriter::new(stdio::stdout()));
            sandbox.read_file(guest_path, stdout).await
        }
        Direction::Out => sandbox.copy_out(guest_path, host_path).await,
    }
}

/// Standard output, filtered if it is a terminal. It takes no more bytes once its reader has gone.
struct FilteredStdout(OutputWriter);

impl io::Write for FilteredStdout {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self.0.write(bytes) {
            Ok(()) => Ok(bytes.len()),
            Err(Errno::PIPE) => Ok(0),
            Err(error) => Err(error.into()),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Splits `NAME:PATH`. Returns `None` for any other argument, which is a path on the host.
fn parse_sandbox_path(argument: &Path) -> Option<(Name, &Path)> {
    let bytes = argument.as_os_str().as_bytes();
    let colon = bytes.iter().position(|byte| *byte == b':')?;
    let name = str::from_utf8(&bytes[..colon]).ok()?.parse().ok()?;
    let path = Path::new(OsStr::from_bytes(&bytes[colon + 1..]));
    Some((name, path))
}
