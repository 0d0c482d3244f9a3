//! Counts the bytes of each connection to a server, and writes the totals to the audit log when the
//! connection ends.

use std::collections::HashMap;
use std::io;
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;

use crate::audit::{AuditLog, Kind, Record};
use crate::lock;
use crate::target::Target;

/// The byte counters of all open connections.
pub(super) struct ByteCounters {
    log: Arc<AuditLog>,
    next_id: AtomicU64,
    open: Mutex<HashMap<u64, Arc<ByteCounter>>>,
}

struct ByteCounter {
    target: Target,
    sent: AtomicU64,
    received: AtomicU64,
}

impl ByteCounters {
    pub fn new(log: Arc<AuditLog>) -> Arc<Self> {
        Arc::new(Self {
            log,
            next_id: AtomicU64::new(0),
            open: Mutex::default(),
        })
    }

    /// Wraps `stream` to count its bytes. `slot` is its permit under the connection limit, and is
    /// held until the stream is dropped.
    pub fn attach(
        self: &Arc<Self>,
        target: &Target,
        stream: TcpStream,
        slot: OwnedSemaphorePermit,
    ) -> CountedStream {
        let id = self.next_id.fetch_add(1, Relaxed);
        let counter = Arc::new(ByteCounter {
            target: target.clone(),
            sent: 0.into(),
            received: 0.into(),
        });
        lock(&self.open).insert(id, Arc::clone(&counter));
        CountedStream {
            stream,
            id,
            counter,
            counters: Arc::clone(self),
            _slot: slot,
        }
    }

    /// Writes the `Close` record of each connection that is still open. The connections stay open,
    /// but get no second record.
    pub fn record_open_connections(&self) {
        for (_, counter) in lock(&self.open).drain() {
            self.record_close(&counter);
        }
    }

    fn record_close(&self, counter: &ByteCounter) {
        self.log.record(Record {
            sent: Some(counter.sent.load(Relaxed)),
            received: Some(counter.received.load(Relaxed)),
            ..Record::at(Kind::Close, &counter.target)
        });
    }
}

/// A connection that counts its bytes, and writes a `Close` record when it is dropped.
pub(super) struct CountedStream {
    stream: TcpStream,
    id: u64,
    counter: Arc<ByteCounter>,
    counters: Arc<ByteCounters>,
    _slot: OwnedSemaphorePermit,
}

impl Drop for CountedStream {
    fn drop(&mut self) {
        // The lock is held during the write, so that `record_open_connections` cannot return before
        // the record is in the log.
        let mut open = lock(&self.counters.open);
        if open.remove(&self.id).is_some() {
            self.counters.record_close(&self.counter);
        }
    }
}

impl AsyncRead for CountedStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buf.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buf))?;
        self.counter
            .received
            .fetch_add((buf.filled().len() - before) as u64, Relaxed);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for CountedStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = ready!(Pin::new(&mut self.stream).poll_write(cx, buf))?;
        self.counter.sent.fetch_add(written as u64, Relaxed);
        Poll::Ready(Ok(written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
