//! Copies files between the host and a running sandbox.

use std::ffi::OsString;
use std::io::{self, BufReader, BufWriter, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use belljar_protocol::{Request, tree};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use tokio_util::io::SyncIoBridge;

use crate::control::{self, Channel};
use crate::process::Spawner;
use crate::text::OsText;
use crate::{Error, Result, StoredSandbox, Stream};

/// A copy, as the guest sees it. Its paths may be relative to the sandbox's working directory.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Transfer {
    In { target: OsText, name: OsText },
    Out { source: OsText },
}

impl StoredSandbox {
    /// Copies a file or a directory into the guest, where the sandbox's user will own it.
    ///
    /// If `target` is a directory, the copy goes inside it. Symbolic links are copied as links.
    pub async fn copy_in(&self, source: &Path, target: &Path) -> Result<()> {
        let name = own_name(source)?;
        let dir = open_directory(source.parent().unwrap_or(source))
            .map_err(Error::file("copy", source))?;
        let transfer = Transfer::In {
            target: OsText::from(&target),
            name: OsText::from(&name),
        };
        self.transfer(transfer, source, move |stream| {
            let mut stream = BufWriter::new(stream);
            tree::send(dir.as_fd(), &name, &mut stream).and_then(|()| stream.flush())
        })
        .await
    }

    /// Copies a file or a directory out of the guest. The copy appears whole or not at all.
    ///
    /// If `target` is a directory, the copy goes inside it. It may replace a file but no directory
    /// that holds anything. A link at `target` is replaced, since a guest may have made it.
    pub async fn copy_out(&self, source: &Path, target: &Path) -> Result<()> {
        let (dir, name) = match open_directory(target) {
            Ok(dir) => (dir, own_name(source)?),
            Err(error) if target.as_os_str().as_encoded_bytes().ends_with(b"/") => {
                return Err(Error::file("copy into", target)(error));
            }
            Err(_) => (
                open_directory(target.parent().unwrap_or(target))
                    .map_err(Error::file("create", target))?,
                own_name(target)?,
            ),
        };
        let receive =
            move |stream| tree::receive(&mut BufReader::new(stream), dir.as_fd(), &name, None);
        self.transfer(
            Transfer::Out {
                source: OsText::from(&source),
            },
            target,
            receive,
        )
        .await
    }

    async fn transfer(
        &self,
        transfer: Transfer,
        host_path: &Path,
        work: impl FnOnce(SyncIoBridge<Stream>) -> io::Result<()> + Send + 'static,
    ) -> Result<()> {
        let channel = self.call(control::Request::Copy(transfer)).await?;
        let stream = SyncIoBridge::new(
            channel
                .receive_streams()
                .await?
                .pop()
                .ok_or_else(|| Error::NotRunning(self.name().clone()))?,
        );
        let ours = tokio::task::spawn_blocking(move || work(stream))
            .await
            .map_err(Error::io("copy"))?;
        match ours {
            // Whichever side fails cuts the stream, and only that side knows why.
            Err(error) if !is_cut(&error) => Err(Error::file("copy", host_path)(error)),
            ours => channel
                .verdict()
                .await?
                .ok_or_else(|| Error::NotRunning(self.name().clone()))
                .and(ours.map_err(Error::file("copy", host_path))),
        }
    }
}

fn is_cut(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset | io::ErrorKind::UnexpectedEof
    )
}

fn own_name(path: &Path) -> Result<OsString> {
    let name = path.file_name().map(ToOwned::to_owned);
    name.ok_or_else(|| {
        Error::Refused(format!(
            "{path:?} does not end in a name. Name the file or directory to copy"
        ))
    })
}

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

/// The supervisor's part: hands the client a stream to the agent, and then the agent's verdict.
pub(crate) async fn attend(spawner: &Spawner, transfer: Transfer, channel: &Channel) -> Result<()> {
    let (stream, opened) = spawner.guest.expect_stream();
    let resolve = |path| spawner.defaults.resolve(Some(path)).into();
    let request = match transfer {
        Transfer::In { target, name } => Request::CopyIn {
            target: resolve(target),
            name: name.into(),
            stream,
        },
        Transfer::Out { source } => Request::CopyOut {
            source: resolve(source),
            stream,
        },
    };
    let hand_over = async { channel.grant_streams(vec![opened.await?]).await };
    let verdict = tokio::try_join!(biased; hand_over, spawner.guest.call(request));
    channel.reply(verdict.map(drop)).await
}
