//! Copies files between the host and a running sandbox.
//!
//! A client of the control socket reads or writes the host's files itself. The supervisor, which
//! runs the sandbox, only connects the client to the guest agent (PID 1 in the guest).

use std::ffi::OsString;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use belljar_protocol::{Request, tree};
use tokio_util::io::SyncIoBridge;

use crate::control::{Channel, Transfer};
use crate::error::{Error, Result};
use crate::files::open_directory;
use crate::guest::Stream;
use crate::name::Name;
use crate::process::Spawner;
use crate::temp_path::TempPath;
use crate::text::OsText;

const BUFFER_BYTES: usize = 64 << 10;

/// Sends or receives on the stream to the guest agent, and blocks.
type Work = Box<dyn FnOnce(SyncIoBridge<Stream>) -> io::Result<()> + Send>;

/// The host's side of one copy, with its files already open.
pub(crate) struct HostCopy {
    work: Work,
    /// The host's path as the user gave it, for errors. `None` for a reader or a writer.
    path: Option<PathBuf>,
    /// Where a tree is built until it is whole, and its name from then on. Cancelling the copy
    /// removes the tree, so `work`, which cannot be cancelled, must not be what renames it.
    partial: Option<(TempPath, OsString)>,
}

/// Prepares a copy from the host's `source` to the guest's `target`, and returns the request for
/// the supervisor and the host's side. Opens the parent of `source`, and fails if the path to that
/// has a symlink.
pub(crate) fn prepare_in(source: &Path, target: &Path) -> Result<(Transfer, HostCopy)> {
    let name = file_name(source)?;
    let dir =
        open_directory(source.parent().unwrap_or(source)).map_err(Error::file("copy", source))?;
    let transfer = Transfer::In {
        target: OsText::from(&target),
        name: OsText::from(&name),
    };
    let send = move |stream| {
        let mut stream = BufWriter::new(stream);
        tree::send(dir.as_fd(), &name, &mut stream)?;
        stream.flush()
    };
    let copy = HostCopy {
        work: Box::new(send),
        path: Some(source.into()),
        partial: None,
    };
    Ok((transfer, copy))
}

/// Prepares a copy from the guest's `source` to the host's `target`, and returns the request for
/// the supervisor and the host's side. If `target` is a directory, the copy goes inside it. Fails
/// if the path to the parent of `target` has a symlink.
pub(crate) fn prepare_out(
    source: &Path,
    target: &Path,
    state_dir: &Path,
) -> Result<(Transfer, HostCopy)> {
    let (dir, name) = match open_directory(target) {
        Ok(dir) => (dir, file_name(source)?),
        Err(error) if target.as_os_str().as_encoded_bytes().ends_with(b"/") => {
            return Err(Error::file("copy into", target)(error));
        }
        // `target` is not a directory, so it is the name that the copy gets.
        Err(_) => {
            let parent = open_directory(target.parent().unwrap_or(target));
            let parent = parent.map_err(Error::file("create", target))?;
            (parent, file_name(target)?)
        }
    };
    let transfer = Transfer::Out {
        source: OsText::from(&source),
    };
    let same_dir = dir.try_clone().map_err(Error::file("create", target))?;
    let partial = TempPath::in_open_dir(state_dir, same_dir);
    let temporary = partial.name().to_owned();
    let receive = move |stream| {
        let mut stream = BufReader::new(stream);
        tree::receive_in_place(&mut stream, dir.as_fd(), &temporary, None)
    };
    let copy = HostCopy {
        work: Box::new(receive),
        path: Some(target.into()),
        partial: Some((partial, name)),
    };
    Ok((transfer, copy))
}

/// Prepares a copy of `content` to the guest's file `target`.
pub(crate) fn prepare_write(
    target: &Path,
    content: impl Read + Send + 'static,
) -> (Transfer, HostCopy) {
    let send = move |mut stream: SyncIoBridge<Stream>| {
        io::copy(
            &mut BufReader::with_capacity(BUFFER_BYTES, content),
            &mut stream,
        )?;
        stream.shutdown()
    };
    let target = OsText::from(&target);
    (
        Transfer::Write { target },
        HostCopy::without_path(Box::new(send)),
    )
}

/// Prepares a copy of the content of the guest's file `source` to `output`.
pub(crate) fn prepare_read(
    source: &Path,
    mut output: impl Write + Send + 'static,
) -> (Transfer, HostCopy) {
    let receive = move |stream| {
        let mut stream = BufReader::with_capacity(BUFFER_BYTES, stream);
        io::copy(&mut stream, &mut output)?;
        output.flush()
    };
    let source = OsText::from(&source);
    (
        Transfer::Read { source },
        HostCopy::without_path(Box::new(receive)),
    )
}

impl HostCopy {
    fn without_path(work: Work) -> Self {
        Self {
            work,
            path: None,
            partial: None,
        }
    }

    /// Copies the files over the stream that the supervisor of `sandbox` sends on `channel`.
    pub async fn run(self, channel: Channel, sandbox: &Name) -> Result<()> {
        let not_running = || Error::NotRunning(sandbox.clone());
        let stream = channel.receive_streams().await?.pop();
        let stream = SyncIoBridge::new(stream.ok_or_else(not_running)?);
        let work = self.work;
        let host_result = tokio::task::spawn_blocking(move || work(stream))
            .await
            .map_err(Error::io("copy"))?;

        // The side that fails closes the stream, and only that side knows why. So unless the host
        // failed by itself, the guest's result is read, and its error comes first.
        let failed_on_host = matches!(&host_result, Err(error) if !is_disconnect(error));
        if !failed_on_host {
            channel.receive_reply().await?.ok_or_else(not_running)?;
        }
        let host_result = host_result.and_then(|()| match self.partial {
            Some((partial, name)) => partial.persist(&name),
            None => Ok(()),
        });
        match &self.path {
            Some(path) => host_result.map_err(Error::file("copy", path)),
            None => host_result.map_err(Error::io("copy the file's content")),
        }
    }
}

fn is_disconnect(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset | io::ErrorKind::UnexpectedEof
    )
}

fn file_name(path: &Path) -> Result<OsString> {
    let name = path.file_name().map(ToOwned::to_owned);
    name.ok_or_else(|| Error::NoFileName(path.into()))
}

/// Handles a copy in the supervisor: sends the client a stream to the guest agent, and then a
/// second reply with the guest agent's result.
pub(crate) async fn serve(spawner: &Spawner, transfer: Transfer, channel: &Channel) -> Result<()> {
    let (stream_id, stream) = spawner.guest.expect_stream();
    let resolve = |path| spawner.defaults.resolve(Some(path)).into();
    let request = match transfer {
        Transfer::In { target, name } => Request::CopyIn {
            target: resolve(target),
            name: name.into(),
            stream: stream_id,
        },
        Transfer::Out { source } => Request::CopyOut {
            source: resolve(source),
            stream: stream_id,
        },
        Transfer::Write { target } => Request::WriteFile {
            target: resolve(target),
            stream: stream_id,
        },
        Transfer::Read { source } => Request::ReadFile {
            source: resolve(source),
            stream: stream_id,
        },
    };
    let send_stream = async { channel.reply_with_streams(vec![stream.await?]).await };
    let result = tokio::try_join!(biased; send_stream, spawner.guest.call(request));
    channel.reply(result.map(drop)).await
}
