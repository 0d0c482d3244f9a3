//! Replies that are sent after the handler of their request has returned.

use std::{fmt, io};

use zerocopy::IntoBytes;

use crate::jailed::fuse::wire::OutHeader;
use crate::jailed::transport::{DeferredReply, Reply};

/// When a request that has not failed gets its reply.
#[derive(Clone, Copy, Debug)]
pub(in crate::jailed::fuse) enum Replied {
    Now,
    Later,
}

/// Sends the reply to one deferred request.
pub(super) struct Responder {
    unique: u64,
    send: DeferredReply,
}

impl Responder {
    /// Defers the request with the number `unique`. Returns `None` if the transport cannot.
    pub(super) fn defer(unique: u64, reply: &mut impl Reply) -> Option<Self> {
        let send = reply.defer()?;
        Some(Self { unique, send })
    }

    /// Sends a reply with this body, or with this error.
    pub(super) fn send(self, result: io::Result<Vec<u8>>) {
        let (body, error) = match result {
            Ok(body) => (body, 0),
            Err(error) => (Vec::new(), -error.raw_os_error().unwrap_or(libc::EIO)),
        };
        let header = OutHeader {
            len: u32::try_from(size_of::<OutHeader>() + body.len()).unwrap_or(u32::MAX),
            error,
            unique: self.unique,
        };
        (self.send)([header.as_bytes(), &body].concat());
    }
}

impl fmt::Debug for Responder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Responder").field(&self.unique).finish()
    }
}
