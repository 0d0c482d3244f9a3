//! Adapts `belljar-share`'s server to `belljar-vmm`'s file server interface, so that neither crate
//! depends on the other.
//!
//! The file server answers the guest's FUSE requests for shared directories. It runs in the machine
//! process, the jailed host process that has the VM's devices.

use std::error::Error;
use std::ffi::c_long;
use std::io::{self, Read, Write};
use std::os::fd::BorrowedFd;

use belljar_share::{DeferredReply, Handoff, Reply, Request, Server};
use belljar_vmm::{DirectoryGrant, FileServer, FileServerConfig, FuseReply, FuseRequest};

// The transports must carry the largest message that the server negotiates.
const _: () = assert!(belljar_share::MAX_REQUEST_BYTES <= belljar_vmm::MAX_FUSE_MESSAGE_BYTES);

/// Wraps the server's settings and descriptors so that they can be sent to the machine process,
/// where [`create`] receives them.
pub(crate) fn config(handoff: Handoff) -> FileServerConfig {
    FileServerConfig {
        bytes: handoff.config,
        fds: handoff.fds,
    }
}

/// Creates the server, in the machine process. This is the factory for `belljar_vmm::init`.
pub(crate) fn create(
    config: FileServerConfig,
) -> Result<Box<dyn FileServer>, Box<dyn Error + Send + Sync>> {
    let server = Server::new(Handoff {
        config: config.bytes,
        fds: config.fds,
    })?;
    Ok(Box::new(ShareServer(server)))
}

struct ShareServer(Server);

impl FileServer for ShareServer {
    fn grants(&self) -> Vec<DirectoryGrant<'_>> {
        let grants = self.0.grants().into_iter();
        grants
            .map(|grant| DirectoryGrant {
                fd: grant.fd,
                writable: grant.writable,
            })
            .collect()
    }

    fn syscalls(&self) -> &[c_long] {
        belljar_share::SYSCALLS
    }

    fn handle(&self, request: &mut dyn FuseRequest, reply: &mut dyn FuseReply) -> io::Result<()> {
        self.0
            .handle(&mut RequestAdapter(request), &mut ReplyAdapter(reply))
    }
}

struct RequestAdapter<'a>(&'a mut dyn FuseRequest);

impl Read for RequestAdapter<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl Request for RequestAdapter<'_> {
    fn write_to_file(
        &mut self,
        file: BorrowedFd<'_>,
        offset: u64,
        len: usize,
    ) -> io::Result<usize> {
        self.0.write_to_file(file, offset, len)
    }
}

struct ReplyAdapter<'a>(&'a mut dyn FuseReply);

impl Write for ReplyAdapter<'_> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.0.write(data)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

impl Reply for ReplyAdapter<'_> {
    fn capacity(&self) -> usize {
        self.0.capacity()
    }

    fn read_from_file(
        &mut self,
        file: BorrowedFd<'_>,
        offset: u64,
        len: usize,
    ) -> io::Result<usize> {
        self.0.read_from_file(file, offset, len)
    }

    fn finish(&mut self, header: [u8; 16]) -> io::Result<()> {
        self.0.finish(header)
    }

    fn defer(&mut self) -> Option<DeferredReply> {
        self.0.defer()
    }
}
