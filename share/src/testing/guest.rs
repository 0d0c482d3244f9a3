//! A fake guest that sends FUSE requests. Unlike a kernel, it caches nothing and checks nothing.

use std::ffi::{OsStr, OsString};
use std::io::{self, Read, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, Sender, channel};

use rustix::fs::OFlags;
use rustix::io::Errno;
use zerocopy::{FromBytes, IntoBytes};

use super::{Item, Snapshot};
use crate::jailed::fuse::wire::{self, Attr, EntryOut, op};
use crate::{DeferredReply, Host, MAX_REQUEST_BYTES, Reply, Request, Server, Spec, prepare};

/// A successful reply, or the errno of a failed one.
pub(crate) type FuseResult<T> = Result<T, Errno>;

/// The node id of the top of the first share.
pub(crate) const TOP: u64 = wire::ROOT + 1;

impl Request for &[u8] {
    fn write_to_file(
        &mut self,
        file: BorrowedFd<'_>,
        offset: u64,
        len: usize,
    ) -> io::Result<usize> {
        let mut data = Vec::new();
        self.take(len as u64).read_to_end(&mut data)?;
        Ok(rustix::io::pwrite(file, &data, offset)?)
    }
}

/// A [`Reply`] in memory.
struct ReplyBuffer {
    header: Option<wire::OutHeader>,
    body: Vec<u8>,
    /// Where a deferred reply goes.
    deferred: Sender<FuseResult<Vec<u8>>>,
}

impl Write for ReplyBuffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.body.write(&bytes[..bytes.len().min(self.capacity())])
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Reply for ReplyBuffer {
    fn capacity(&self) -> usize {
        MAX_REQUEST_BYTES - self.body.len()
    }

    fn read_from_file(
        &mut self,
        file: BorrowedFd<'_>,
        offset: u64,
        len: usize,
    ) -> io::Result<usize> {
        let mut data = vec![0; len];
        let count = rustix::io::pread(file, &mut data, offset)?;
        self.write(&data[..count])
    }

    fn finish(&mut self, header: [u8; 16]) -> io::Result<()> {
        self.header = Some(zerocopy::transmute!(header));
        Ok(())
    }

    fn defer(&mut self) -> Option<DeferredReply> {
        let sender = self.deferred.clone();
        Some(Box::new(move |message| {
            let (header, body) = wire::OutHeader::read_from_prefix(&message).unwrap();
            // The test may not be interested in the reply.
            _ = sender.send(result_of(header, body.into()));
        }))
    }
}

/// An open file.
#[derive(Clone, Copy, Debug)]
pub(crate) struct OpenFile {
    pub(crate) node: u64,
    pub(crate) handle: u64,
    flags: u32,
}

/// The fake guest, with the server and the broker that it uses.
pub(crate) struct Guest {
    pub(crate) server: Server,
    pub(crate) host: Host,
    /// The node of the share that paths are relative to.
    pub(crate) top: u64,
    /// The id of the user, and of the group, that sends the requests.
    pub(crate) caller: u32,
    /// Another group id than the caller's.
    pub(crate) group: Option<u32>,
}

fn parse<T: FromBytes>(body: &[u8]) -> T {
    T::read_from_prefix(body).unwrap().0
}

fn result_of(header: wire::OutHeader, body: Vec<u8>) -> FuseResult<Vec<u8>> {
    if header.error != 0 {
        return Err(Errno::from_raw_os_error(-header.error));
    }
    assert_eq!(header.len as usize, 16 + body.len());
    Ok(body)
}

impl Guest {
    /// Starts a server for `spec`, and mounts its first share.
    pub(crate) fn start(spec: Spec) -> Self {
        let (host, handoff) = prepare(spec).unwrap();
        let mut guest = Self {
            server: Server::new(handoff).unwrap(),
            host,
            top: TOP,
            caller: 0,
            group: None,
        };
        let init = wire::InitIn {
            major: 7,
            minor: 41,
            max_readahead: 0,
            flags: u32::MAX,
        };
        let flags2 = u32::MAX;
        guest
            .call(op::INIT, 0, &[init.as_bytes(), flags2.as_bytes()])
            .unwrap();
        guest.switch_to(&guest.host.mounts()[0].name.clone());
        guest
    }

    /// Makes paths relative to the share with this name.
    pub(crate) fn switch_to(&mut self, share: &str) {
        self.top = self.lookup(wire::ROOT, share).unwrap().node;
    }

    /// Sends one request whose arguments are `parts`, and returns the body of the reply, or its
    /// errno. The body is empty for a request that gets no reply at once.
    pub(crate) fn call(&self, opcode: u32, node: u64, parts: &[&[u8]]) -> FuseResult<Vec<u8>> {
        let reply = self.send(0, opcode, node, parts);
        reply.try_recv().unwrap_or(Ok(Vec::new()))
    }

    /// Sends one request from the guest's thread `pid`. Returns the channel on which its reply has
    /// arrived, or will arrive if it is deferred.
    pub(crate) fn send(
        &self,
        pid: u32,
        opcode: u32,
        node: u64,
        parts: &[&[u8]],
    ) -> Receiver<FuseResult<Vec<u8>>> {
        let body = parts.concat();
        let header = wire::InHeader {
            len: (size_of::<wire::InHeader>() + body.len())
                .try_into()
                .unwrap(),
            opcode,
            node,
            uid: self.caller,
            gid: self.group.unwrap_or(self.caller),
            pid,
            ..Default::default()
        };
        let request = [header.as_bytes(), &body].concat();
        let (deferred, receiver) = channel();
        let mut reply = ReplyBuffer {
            header: None,
            body: Vec::new(),
            deferred,
        };
        self.server
            .handle(&mut request.as_slice(), &mut reply)
            .unwrap();
        if let Some(header) = reply.header {
            reply.deferred.send(result_of(header, reply.body)).unwrap();
        }
        receiver
    }

    pub(crate) fn lookup(&self, dir: u64, name: impl AsRef<OsStr>) -> FuseResult<EntryOut> {
        let body = self.call(op::LOOKUP, dir, &[name.as_ref().as_bytes(), b"\0"])?;
        let entry: EntryOut = parse(&body);
        if entry.node == 0 {
            return Err(Errno::NOENT);
        }
        Ok(entry)
    }

    /// Looks up each component of `path`, and returns the node id of the last.
    pub(crate) fn node(&self, path: impl AsRef<Path>) -> FuseResult<u64> {
        let mut names = path.as_ref().iter();
        names.try_fold(self.top, |dir, name| Ok(self.lookup(dir, name)?.node))
    }

    /// Returns the node id of the parent of `path`, and the NUL-terminated file name.
    fn parent_and_name(&self, path: impl AsRef<Path>) -> FuseResult<(u64, Vec<u8>)> {
        let path = path.as_ref();
        let name = [path.file_name().unwrap().as_bytes(), b"\0"].concat();
        Ok((self.node(path.parent().unwrap())?, name))
    }

    pub(crate) fn getattr(&self, node: u64) -> FuseResult<Attr> {
        Ok(parse::<wire::AttrOut>(&self.call(op::GETATTR, node, &[])?).attr)
    }

    pub(crate) fn stat(&self, path: impl AsRef<Path>) -> FuseResult<Attr> {
        self.getattr(self.node(path)?)
    }

    pub(crate) fn setattr(&self, node: u64, to: wire::SetattrIn) -> FuseResult<Attr> {
        Ok(parse::<wire::AttrOut>(&self.call(op::SETATTR, node, &[to.as_bytes()])?).attr)
    }

    pub(crate) fn chmod(&self, node: u64, mode: u32) -> FuseResult<()> {
        let to = wire::SetattrIn {
            valid: wire::set::MODE,
            mode,
            ..Default::default()
        };
        self.setattr(node, to).map(drop)
    }

    pub(crate) fn open_node(&self, node: u64, flags: OFlags) -> FuseResult<OpenFile> {
        let flags = flags.bits();
        let body = self.call(op::OPEN, node, &[[flags, 0].as_bytes()])?;
        let handle = parse(&body);
        Ok(OpenFile {
            node,
            handle,
            flags,
        })
    }

    pub(crate) fn open(&self, path: impl AsRef<Path>, flags: OFlags) -> FuseResult<OpenFile> {
        self.open_node(self.node(path)?, flags)
    }

    pub(crate) fn create(
        &self,
        path: impl AsRef<Path>,
        flags: OFlags,
        mode: u32,
    ) -> FuseResult<OpenFile> {
        let (dir, name) = self.parent_and_name(path)?;
        self.send_create(op::CREATE, dir, &name, flags, mode)
    }

    /// Creates a file in the directory `dir` as `O_TMPFILE` does.
    pub(crate) fn create_unnamed(&self, dir: u64) -> FuseResult<OpenFile> {
        self.send_create(op::TMPFILE, dir, b"/\0", OFlags::TMPFILE, 0o644)
    }

    fn send_create(
        &self,
        opcode: u32,
        dir: u64,
        name: &[u8],
        flags: OFlags,
        mode: u32,
    ) -> FuseResult<OpenFile> {
        let flags = (flags | OFlags::RDWR).bits();
        let body = self.call(opcode, dir, &[[flags, mode, 0, 0].as_bytes(), name])?;
        let node = parse(&body);
        let handle = parse(&body[size_of::<EntryOut>()..]);
        Ok(OpenFile {
            node,
            handle,
            flags,
        })
    }

    /// Builds the arguments of a read or a write.
    fn transfer_args(file: OpenFile, offset: u64, size: usize) -> wire::TransferIn {
        wire::TransferIn {
            handle: file.handle,
            offset,
            size: size.try_into().unwrap(),
            flags: file.flags,
            ..Default::default()
        }
    }

    pub(crate) fn write_at(
        &self,
        file: OpenFile,
        offset: u64,
        data: impl AsRef<[u8]>,
    ) -> FuseResult<()> {
        let to = Self::transfer_args(file, offset, data.as_ref().len());
        self.call(op::WRITE, file.node, &[to.as_bytes(), data.as_ref()])
            .map(drop)
    }

    /// Reads the file with one request, and so returns at most its first 64 KiB.
    pub(crate) fn read_all(&self, file: OpenFile) -> FuseResult<Vec<u8>> {
        self.call(
            op::READ,
            file.node,
            &[Self::transfer_args(file, 0, 1 << 16).as_bytes()],
        )
    }

    pub(crate) fn close(&self, file: OpenFile) {
        let release = [file.handle, 0, 0];
        self.call(op::RELEASE, file.node, &[release.as_bytes()])
            .unwrap();
    }

    /// Creates or truncates a file, writes `data`, and closes it.
    pub(crate) fn write(&self, path: impl AsRef<Path>, data: impl AsRef<[u8]>) -> FuseResult<()> {
        let file = self.create(path, OFlags::TRUNC, 0o644)?;
        let written = self.write_at(file, 0, data);
        self.close(file);
        written
    }

    /// Writes a file, and creates its missing parents.
    pub(crate) fn put(&self, path: impl AsRef<Path>, data: impl AsRef<[u8]>) {
        let dirs: Vec<_> = path.as_ref().ancestors().skip(1).collect();
        for dir in dirs.into_iter().rev().filter(|dir| self.node(dir).is_err()) {
            self.mkdir(dir).unwrap();
        }
        self.write(path, data).unwrap();
    }

    /// Replaces a file as git does: writes `PATH.lock` and renames it.
    pub(crate) fn put_locked(&self, path: &str, data: &str) {
        self.put(format!("{path}.lock"), data);
        self.rename(format!("{path}.lock"), path).unwrap();
    }

    /// Opens a node, reads it, and closes it.
    fn read_node(&self, node: u64) -> FuseResult<Vec<u8>> {
        let file = self.open_node(node, OFlags::RDONLY)?;
        let content = self.read_all(file);
        self.close(file);
        content
    }

    pub(crate) fn read(&self, path: impl AsRef<Path>) -> FuseResult<String> {
        Ok(String::from_utf8(self.read_node(self.node(path)?)?).unwrap())
    }

    pub(crate) fn mkdir(&self, path: impl AsRef<Path>) -> FuseResult<()> {
        let (dir, name) = self.parent_and_name(path)?;
        self.call(op::MKDIR, dir, &[[0o755u32, 0].as_bytes(), &name])
            .map(drop)
    }

    /// Sends `MKNOD` with the device number of `/dev/null` (1:3), which matters only if `mode` asks
    /// for a device.
    pub(crate) fn mknod(&self, path: &str, mode: u32) -> FuseResult<()> {
        let (dir, name) = self.parent_and_name(path)?;
        self.call(op::MKNOD, dir, &[[mode, 0x103, 0, 0].as_bytes(), &name])
            .map(drop)
    }

    pub(crate) fn symlink(&self, path: impl AsRef<Path>, target: &str) -> FuseResult<()> {
        let (dir, name) = self.parent_and_name(path)?;
        self.call(op::SYMLINK, dir, &[&name, target.as_bytes(), b"\0"])
            .map(drop)
    }

    pub(crate) fn link(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> FuseResult<()> {
        let node = self.node(from)?;
        let (dir, name) = self.parent_and_name(to)?;
        self.call(op::LINK, dir, &[node.as_bytes(), &name])
            .map(drop)
    }

    pub(crate) fn unlink(&self, path: impl AsRef<Path>) -> FuseResult<()> {
        let (dir, name) = self.parent_and_name(path)?;
        self.call(op::UNLINK, dir, &[&name]).map(drop)
    }

    pub(crate) fn rmdir(&self, path: impl AsRef<Path>) -> FuseResult<()> {
        let (dir, name) = self.parent_and_name(path)?;
        self.call(op::RMDIR, dir, &[&name]).map(drop)
    }

    /// Removes a directory and its contents, like `rm -r`.
    pub(crate) fn remove_all(&self, dir: &str) {
        let all = self.snapshot();
        for (path, item) in all.iter().rev().filter(|(path, _)| path.starts_with(dir)) {
            match item {
                Item::Dir => self.rmdir(path).unwrap(),
                _ => self.unlink(path).unwrap(),
            }
        }
    }

    pub(crate) fn rename(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> FuseResult<()> {
        self.rename_with(from, to, 0)
    }

    pub(crate) fn rename_with(
        &self,
        from: impl AsRef<Path>,
        to: impl AsRef<Path>,
        flags: u32,
    ) -> FuseResult<()> {
        let (dir, from) = self.parent_and_name(from)?;
        let (new_dir, to) = self.parent_and_name(to)?;
        let head = [new_dir, flags.into()];
        self.call(op::RENAME2, dir, &[head.as_bytes(), &from, &to])
            .map(drop)
    }

    /// Reads one page of a listing. Returns each name with its position and its entry.
    pub(crate) fn page(
        &self,
        dir: u64,
        handle: u64,
        offset: u64,
    ) -> Vec<(OsString, u64, EntryOut)> {
        let file = OpenFile {
            node: dir,
            handle,
            flags: 0,
        };
        let from = Self::transfer_args(file, offset, 4096);
        let body = self.call(op::READDIRPLUS, dir, &[from.as_bytes()]).unwrap();
        let mut rest = body.as_slice();
        let mut records = Vec::new();
        while let Ok((entry, after)) = EntryOut::read_from_prefix(rest) {
            let (dirent, after) = wire::Dirent::read_from_prefix(after).unwrap();
            let length = dirent.name_len as usize;
            records.push((
                OsStr::from_bytes(&after[..length]).into(),
                dirent.offset,
                entry,
            ));
            rest = &after[length.next_multiple_of(8)..];
        }
        records
    }

    /// Returns every entry of a directory except `.` and `..`.
    pub(crate) fn list(&self, dir: u64) -> Vec<(OsString, EntryOut)> {
        let handle: u64 = parse(&self.call(op::OPENDIR, dir, &[&[0; 8]]).unwrap());
        let mut all = self.page(dir, handle, 0);
        loop {
            let page = self.page(dir, handle, all.last().unwrap().1);
            if page.is_empty() {
                break;
            }
            all.extend(page);
        }
        self.call(op::RELEASEDIR, dir, &[[handle, 0, 0].as_bytes()])
            .unwrap();
        let named = all.into_iter().skip(2);
        named.map(|(name, _, entry)| (name, entry)).collect()
    }

    /// Reads every entry that the guest sees.
    pub(crate) fn snapshot(&self) -> Snapshot {
        let mut items = Snapshot::new();
        let mut pending = vec![(PathBuf::new(), self.top)];
        while let Some((path, dir)) = pending.pop() {
            for (name, EntryOut { node, attr, .. }) in self.list(dir) {
                let item = match attr.mode & libc::S_IFMT {
                    libc::S_IFDIR => {
                        pending.push((path.join(&name), node));
                        Item::Dir
                    }
                    libc::S_IFLNK => {
                        let target = self.call(op::READLINK, node, &[]).unwrap();
                        Item::Link(OsStr::from_bytes(&target).into())
                    }
                    _ => Item::File(self.read_node(node).unwrap(), attr.mode & 0o7777),
                };
                assert!(items.insert(path.join(name), item).is_none());
            }
        }
        items
    }
}
