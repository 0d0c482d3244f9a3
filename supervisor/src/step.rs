//! Moves a build step's files: its mounts into the guest, and its layer and caches out of it.

use std::fs::File;
use std::io;
use std::path::PathBuf;

use belljar_protocol::{Id, MountContent, Request, StepMount};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};

use crate::error::{Error, Result};
use crate::guest::Guest;

const BUFFER_BYTES: usize = 1 << 20;

/// Files that a build step sees, and that stay out of its layer.
pub struct Mount {
    /// An absolute path in the guest.
    pub target: PathBuf,
    /// Whether writes fail.
    pub readonly: bool,
    /// What is mounted.
    pub files: MountFiles,
}

/// What a [`Mount`] shows. A tar is read from its current position, and has the file or directory
/// to mount as [`belljar_protocol::MOUNT_ENTRY`].
pub enum MountFiles {
    /// An empty directory in memory, with a size limit.
    Tmpfs(Option<u64>),
    /// A tar that is unpacked on the sandbox's disk.
    OnDisk(File),
    /// A tar that is unpacked in the guest's memory, and so is never written to a disk.
    InMemory(File),
}

/// Sends `mounts` to the guest, which mounts them in order.
pub(crate) async fn mount(guest: &Guest, mounts: Vec<Mount>) -> Result<()> {
    let mut transfers = Vec::new();
    let mut requested = Vec::new();
    for mount in mounts {
        let mut send = |tar| {
            let (id, stream) = guest.expect_stream();
            transfers.push((tar, stream));
            id
        };
        requested.push(StepMount {
            target: mount.target.into(),
            readonly: mount.readonly,
            content: match mount.files {
                MountFiles::Tmpfs(max_bytes) => MountContent::Tmpfs { max_bytes },
                MountFiles::OnDisk(tar) => MountContent::OnDisk(send(tar)),
                MountFiles::InMemory(tar) => MountContent::InMemory(send(tar)),
            },
        });
    }
    let send_all = async {
        for (tar, stream) in transfers {
            let mut stream = stream.await?;
            let mut tar = BufReader::with_capacity(BUFFER_BYTES, tokio::fs::File::from_std(tar));
            let sent = tokio::io::copy_buf(&mut tar, &mut stream).await;
            match sent.and(stream.shutdown().await) {
                // The guest agent closes the stream when it fails, and then its answer has the
                // cause.
                Err(error) if is_closed(&error) => break,
                result => result.map_err(Error::io("send a mount's files"))?,
            }
        }
        Ok(())
    };
    tokio::try_join!(send_all, guest.call(Request::MountInStep(requested))).map(drop)
}

fn is_closed(error: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionReset};
    matches!(error.kind(), BrokenPipe | ConnectionReset)
}

/// Writes the tar that the guest sends in answer to `request` to `file`. Fails if the tar reaches
/// `max_bytes`.
pub(crate) async fn receive_tar(
    guest: &Guest,
    request: impl FnOnce(Id) -> Request,
    file: File,
    max_bytes: u64,
) -> Result<()> {
    let (id, stream) = guest.expect_stream();
    let mut reset_error = None;
    let receive = async {
        let mut tar = BufReader::with_capacity(BUFFER_BYTES, stream.await?.take(max_bytes));
        let mut file = tokio::fs::File::from_std(file);
        let copied = tokio::io::copy_buf(&mut tar, &mut file).await;
        match copied.and(file.flush().await) {
            Ok(()) if tar.get_ref().limit() == 0 => Err(Error::LayerTooLarge),
            // The guest agent resets the stream when it fails, and then its answer has the cause.
            Err(error) if error.kind() == io::ErrorKind::ConnectionReset => {
                reset_error = Some(error);
                Ok(())
            }
            result => result.map_err(Error::io("store the step's files")),
        }
    };
    tokio::try_join!(receive, guest.call(request(id)))?;
    match reset_error {
        Some(error) => Err(Error::io("receive the step's files")(error)),
        None => Ok(()),
    }
}
