//! Copies files between the host and a running sandbox.
//!
//! A client of the control socket reads or writes the host's files itself. The supervisor, which
//! runs the sandbox, only connects the client to the guest agent (PID 1 in the guest).

use std::ffi::OsString;
use std::io::{self, BufReader, BufWriter, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use belljar_protocol::{Request, tree};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;
use tokio_util::io::SyncIoBridge;

use crate::control::{Channel, Transfer};
use crate::error::{Error, Result};
use crate::guest::Stream;
use crate::name::Name;
use crate::process::Spawner;
use crate::text::OsText;

/// The host's side of one copy, with its directory already open.
pub(crate) struct HostCopy {
    dir: OwnedFd,
    /// The entry of `dir` that is sent or received.
    name: OsString,
    direction: Direction,
    /// The host's path as the user gave it, for errors.
    path: PathBuf,
}

#[derive(Clone, Copy)]
enum Direction {
    ToGuest,
    FromGuest,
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
    let copy = HostCopy {
        dir,
        name,
        direction: Direction::ToGuest,
        path: source.into(),
    };
    Ok((transfer, copy))
}

/// Prepares a copy from the guest's `source` to the host's `target`, and returns the request for
/// the supervisor and the host's side. If `target` is a directory, the copy goes inside it. Fails
/// if the path to the parent of `target` has a symlink.
pub(crate) fn prepare_out(source: &Path, target: &Path) -> Result<(Transfer, HostCopy)> {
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
    let copy = HostCopy {
        dir,
        name,
        direction: Direction::FromGuest,
        path: target.into(),
    };
    Ok((transfer, copy))
}

impl HostCopy {
    /// Copies the files over the stream that the supervisor of `sandbox` sends on `channel`.
    pub async fn run(self, channel: Channel, sandbox: &Name) -> Result<()> {
        let not_running = || Error::NotRunning(sandbox.clone());
        let stream = channel.receive_streams().await?.pop();
        let stream = SyncIoBridge::new(stream.ok_or_else(not_running)?);
        let path = self.path.clone();
        let host_result = tokio::task::spawn_blocking(move || self.transfer(stream))
            .await
            .map_err(Error::io("copy"))?;

        // The side that fails closes the stream, and only that side knows why. So unless the host
        // failed by itself, the guest's result is read, and its error comes first.
        let failed_on_host = matches!(&host_result, Err(error) if !is_disconnect(error));
        if !failed_on_host {
            channel.receive_reply().await?.ok_or_else(not_running)?;
        }
        host_result.map_err(Error::file("copy", &path))
    }

    /// Sends or receives the tree. This blocks.
    fn transfer(&self, stream: SyncIoBridge<Stream>) -> io::Result<()> {
        let dir = self.dir.as_fd();
        match self.direction {
            Direction::ToGuest => {
                let mut stream = BufWriter::new(stream);
                tree::send(dir, &self.name, &mut stream)?;
                stream.flush()
            }
            Direction::FromGuest => {
                tree::receive(&mut BufReader::new(stream), dir, &self.name, None)
            }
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

/// Opens a directory without following any symbolic link in `path`, since a guest may have made
/// one.
fn open_directory(path: &Path) -> io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    match openat2(
        CWD,
        Path::new(".").join(path),
        flags,
        Mode::empty(),
        ResolveFlags::NO_SYMLINKS,
    ) {
        Err(Errno::LOOP) => Err(io::Error::other(
            "the path goes through a symbolic link, which a guest may have made. Give the real path",
        )),
        opened => Ok(opened?),
    }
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
    };
    let send_stream = async { channel.reply_with_streams(vec![stream.await?]).await };
    let result = tokio::try_join!(biased; send_stream, spawner.guest.call(request));
    channel.reply(result.map(drop)).await
}
