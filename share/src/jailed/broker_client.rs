//! The file server's end of the socket to the broker: the supervisor's thread that changes modes
//! and times and watches directories, which the jail forbids the server to do. See
//! `supervisor/host/broker.rs`. A *view* is one shared directory as the guest sees it.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use tracing::{debug, warn};

use crate::common::disk::{Lender, fail};
use crate::common::mask::{MaskCall, MaskedName};
use crate::common::messages::{Call, MAX_CALL_BYTES, MetadataChange, Target, WalClaim};
use crate::common::view::Layer;
use crate::common::xattrs::{MAX_READ_BYTES, XattrCall};

/// Borrows from the broker the permissions that the server lacks in one layer of a view.
#[derive(Debug)]
pub(crate) struct BrokerLender {
    pub(crate) broker: Arc<BrokerClient>,
    pub(crate) view: usize,
    pub(crate) layer: Layer,
}

impl Lender for BrokerLender {
    fn lend(&self, path: &Path, is_for_journal: bool) -> io::Result<()> {
        let call = Call::Lend {
            view: self.view,
            layer: self.layer,
            path: path.into(),
            is_for_journal,
        };
        self.broker.send(&call, &[])?;
        self.broker.receive_reply()
    }

    fn take_back(&self) {
        let sent = self.broker.send(&Call::TakeBack, &[]);
        if let Err(error) = sent.and_then(|()| self.broker.receive_reply()) {
            warn!(%error, "cannot give back a permission");
        }
    }
}

/// A connection to the broker. The server's lock ensures that only one call is in progress at a
/// time. Each method except `watch` and `report_wal` blocks until the broker replies.
#[derive(Debug)]
pub(crate) struct BrokerClient(File);

impl BrokerClient {
    pub(crate) fn new(socket: OwnedFd) -> Self {
        Self(socket.into())
    }

    /// Changes the mode or times of a file in a view.
    pub(crate) fn change(&self, target: Target, change: MetadataChange) -> io::Result<()> {
        self.send(&Call::Change(target, change), &[])?;
        self.receive_reply()
    }

    /// Changes the mode or times of an open file that has no name in any view.
    pub(crate) fn change_open(&self, file: &File, change: MetadataChange) -> io::Result<()> {
        self.send(&Call::ChangeOpen(change), &[file.as_fd()])?;
        self.receive_reply()
    }

    /// Makes a call about the extended attributes of a file in a view, and returns the reply's bytes.
    pub(crate) fn xattr(&self, target: Target, call: XattrCall) -> io::Result<Option<Vec<u8>>> {
        self.send(&Call::Xattr(Some(target), call), &[])?;
        self.receive_bytes()
    }

    /// Like [`xattr`](Self::xattr), for an open file that has no name in any view.
    pub(crate) fn xattr_of_open(
        &self,
        file: &File,
        call: XattrCall,
    ) -> io::Result<Option<Vec<u8>>> {
        self.send(&Call::Xattr(None, call), &[file.as_fd()])?;
        self.receive_bytes()
    }

    fn receive_bytes(&self) -> io::Result<Option<Vec<u8>>> {
        let Some(file) = self.receive_file()? else {
            return Ok(None);
        };
        let mut bytes = Vec::new();
        file.take(MAX_READ_BYTES as u64).read_to_end(&mut bytes)?;
        Ok(Some(bytes))
    }

    /// Opens the file that has the name of the single-file volume `share` now. Returns `None` if
    /// its device and inode number are those in `current`.
    pub(crate) fn open_file_volume(
        &self,
        share: usize,
        write: bool,
        current: Option<(u64, u64)>,
    ) -> io::Result<Option<File>> {
        let call = Call::OpenFileVolume {
            share,
            write,
            current,
        };
        self.send(&call, &[])?;
        self.receive_file()
    }

    /// Reports that the file system of `file` has only its reserve left. Returns whether the
    /// supervisor has freed some space there.
    pub(crate) fn make_room(&self, file: BorrowedFd<'_>) -> bool {
        let sent = self.send(&Call::MakeRoom, &[file]);
        sent.and_then(|()| self.receive_reply()).is_ok()
    }

    /// Has the supervisor thin the journal. Fails if nothing more may be recorded.
    pub(crate) fn thin_journal(&self) -> io::Result<()> {
        self.send(&Call::ThinJournal, &[])?;
        self.receive_reply()
    }

    /// Returns a file with the paths that git tracks beneath `dir`. Each ends with a NUL.
    pub(crate) fn list_tracked(&self, view: usize, dir: &Path) -> io::Result<File> {
        let dir = dir.into();
        self.send(&Call::ListTracked { view, dir }, &[])?;
        Ok(self.receive_file()?.ok_or(Errno::IO)?)
    }

    /// Makes a call about the masked `file`, and returns the file that the reply carries.
    pub(crate) fn mask(&self, call: MaskCall, file: Option<&File>) -> io::Result<Option<File>> {
        self.send(&Call::Mask(call), file.map(File::as_fd).as_slice())?;
        self.receive_file()
    }

    /// Returns the copy of `file` that the guest may read.
    pub(crate) fn masked_copy(&self, name: MaskedName, file: &File) -> io::Result<File> {
        Ok(self
            .mask(MaskCall::Read(name), Some(file))?
            .ok_or(Errno::IO)?)
    }

    /// Watches a directory. Succeeds only if the supervisor will report every change in it.
    pub(crate) fn confirm_watch(&self, dir: Target) -> io::Result<()> {
        self.send(&Call::ConfirmWatch(dir), &[])?;
        self.receive_reply()
    }

    /// Asks the supervisor to watch a directory, without waiting for a reply. A failure is only
    /// logged.
    pub(crate) fn watch(&self, view: usize, dir: &Path) {
        let call = Call::Watch {
            view,
            dir: dir.into(),
        };
        // The guest's request can go on: the guest only misses notifications of the host's edits.
        if let Err(error) = self.send(&call, &[]) {
            debug!(%error, ?dir, "cannot ask the supervisor to watch a directory");
        }
    }

    /// Tells the supervisor about the guest's claim on a database, without waiting for a reply. A
    /// failure is only logged.
    pub(crate) fn report_wal(&self, view: usize, path: &Path, claim: WalClaim) {
        let call = Call::Wal {
            view,
            path: path.into(),
            claim,
        };
        if let Err(error) = self.send(&call, &[]) {
            debug!(%error, ?path, "cannot tell the supervisor about a database");
        }
    }

    /// Reports a write to another git checkout that was refused, without waiting for a reply.
    pub(crate) fn report_other_checkout(&self, path: &Path) {
        if let Err(error) = self.send(&Call::OtherCheckout(path.into()), &[]) {
            debug!(%error, ?path, "cannot report a refused write");
        }
    }

    /// Reports a `local` file that is older than the host's, without waiting for a reply.
    pub(crate) fn report_outdated(&self, view: usize, path: &Path) {
        let call = Call::OutdatedLocal {
            view,
            path: path.into(),
        };
        if let Err(error) = self.send(&call, &[]) {
            debug!(%error, ?path, "cannot report an outdated local file");
        }
    }

    /// Sends one call, with `fds` attached.
    fn send(&self, call: &Call, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        let message = serde_json::to_vec(call)?;
        if message.len() > MAX_CALL_BYTES {
            return fail(Errno::NAMETOOLONG);
        }
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !fds.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(fds));
        }
        let data = [IoSlice::new(&message)];
        retry_on_intr(|| sendmsg(&self.0, &data, &mut control, SendFlags::NOSIGNAL))?;
        Ok(())
    }

    /// Waits for the reply to the last call, and fails if the reply is an errno.
    fn receive_reply(&self) -> io::Result<()> {
        self.receive_file().map(drop)
    }

    /// Like [`receive_reply`](Self::receive_reply), and returns the file that the reply carries.
    fn receive_file(&self) -> io::Result<Option<File>> {
        let mut errno = [0; 4];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let message = retry_on_intr(|| {
            let data = &mut [IoSliceMut::new(&mut errno)];
            recvmsg(&self.0, data, &mut control, RecvFlags::CMSG_CLOEXEC)
        })?;
        if message.bytes != errno.len() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        if message.flags.contains(ReturnFlags::CTRUNC) {
            return fail(Errno::MFILE);
        }
        let file = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
            _ => None,
        });
        match i32::from_ne_bytes(errno) {
            0 => Ok(file.map(File::from)),
            errno => Err(io::Error::from_raw_os_error(errno)),
        }
    }
}
