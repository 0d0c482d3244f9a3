//! Counts the bytes of each connection to a server, and records them when it ends.

use std::collections::HashMap;
use std::io;
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;

use crate::audit::{Kind, Log, Record};
use crate::lock;
use crate::target::Target;

/// The connections that are open.
pub(super) struct Meters {
    log: Arc<Log>,
    next: AtomicU64,
    open: Mutex<HashMap<u64, Arc<Meter>>>,
}

struct Meter {
    target: Target,
    sent: AtomicU64,
    received: AtomicU64,
}

impl Meters {
    pub fn new(log: Arc<Log>) -> Arc<Self> {
        Arc::new(Self {
            log,
            next: AtomicU64::new(0),
            open: Mutex::default(),
        })
    }

    pub fn attach(
        self: &Arc<Self>,
        target: &Target,
        stream: TcpStream,
        slot: OwnedSemaphorePermit,
    ) -> Metered {
        let id = self.next.fetch_add(1, Relaxed);
        let meter = Arc::new(Meter {
            target: target.clone(),
            sent: 0.into(),
            received: 0.into(),
        });
        lock(&self.open).insert(id, Arc::clone(&meter));
        Metered {
            stream,
            id,
            meter,
            meters: Arc::clone(self),
            _slot: slot,
        }
    }

    /// Records the connections that are still open as ended.
    pub fn settle(&self) {
        for (_, meter) in lock(&self.open).drain() {
            self.record(&meter);
        }
    }

    fn record(&self, meter: &Meter) {
        self.log.note(Record {
            sent: Some(meter.sent.load(Relaxed)),
            received: Some(meter.received.load(Relaxed)),
            ..Record::at(Kind::Close, &meter.target)
        });
    }
}

pub(super) struct Metered {
    stream: TcpStream,
    id: u64,
    meter: Arc<Meter>,
    meters: Arc<Meters>,
    _slot: OwnedSemaphorePermit,
}

impl Drop for Metered {
    fn drop(&mut self) {
        // The lock is held over the write, so that `settle` cannot return before it.
        let mut open = lock(&self.meters.open);
        if open.remove(&self.id).is_some() {
            self.meters.record(&self.meter);
        }
    }
}

impl AsyncRead for Metered {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buf.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buf))?;
        self.meter
            .received
            .fetch_add((buf.filled().len() - before) as u64, Relaxed);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Metered {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = ready!(Pin::new(&mut self.stream).poll_write(cx, buf))?;
        self.meter.sent.fetch_add(written as u64, Relaxed);
        Poll::Ready(Ok(written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
