//! The queue of desktop requests. The guest adds to it, and clients of the control socket read it.

#![cfg_attr(
    not(test),
    deny(
        clippy::unwrap_used,
        clippy::expect_used,
        clippy::indexing_slicing,
        clippy::panic
    )
)]

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use belljar_protocol::ListenAddress;
use belljar_protocol::desktop::{ACCEPTED, COPY, OPEN, SOCKET};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;
use tracing::debug;

use crate::control::{Channel, DesktopCall};
use crate::desktop::{MAX_CLIPBOARD_BYTES, Refusal, Request};
use crate::error::{Error, Result};
use crate::event::{EventSink, RunEvent};
use crate::guest::{Guest, Stream};
use crate::name::Name;

const MAX_WAITING: usize = 16;
/// Connections are read one at a time, and each gets this long.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);

/// One sandbox's desktop requests that wait for the user.
#[derive(Clone)]
pub(crate) struct Inbox {
    name: Name,
    waiting: Arc<Mutex<VecDeque<Request>>>,
    events: EventSink,
}

impl Inbox {
    pub fn new(name: Name, events: EventSink) -> Self {
        Self {
            name,
            waiting: Arc::default(),
            events,
        }
    }

    fn waiting(&self) -> MutexGuard<'_, VecDeque<Request>> {
        self.waiting.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Listens on the guest's desktop socket, and returns the task that serves it. Listening also
    /// makes the guest agent install the programs that use the socket, such as `xdg-open`.
    pub async fn listen(&self, guest: &Guest) -> Result<impl Future<Output = ()> + use<>> {
        let mut connections = guest.listen(ListenAddress::Socket(SOCKET.into())).await?;
        let inbox = self.clone();
        Ok(async move {
            while let Some(stream) = connections.recv().await {
                // A program that stalls or hangs up only loses its own request.
                match timeout(CONNECTION_TIMEOUT, inbox.serve_connection(stream)).await {
                    Ok(Ok(())) => {}
                    Ok(Err(error)) => debug!(%error, "a desktop request's connection failed"),
                    Err(_) => debug!("a desktop request's connection timed out"),
                }
            }
        })
    }

    /// Reads one request from the guest, queues it, and replies whether it was accepted.
    async fn serve_connection(&self, mut stream: Stream) -> io::Result<()> {
        let mut message = Vec::new();
        // One byte over the limit shows that a request is too long. The rest is discarded.
        let limit = (COPY.len() + MAX_CLIPBOARD_BYTES + 1) as u64;
        (&mut stream).take(limit).read_to_end(&mut message).await?;
        tokio::io::copy(&mut stream, &mut tokio::io::sink()).await?;

        let request = if let Some(url) = message.strip_prefix(OPEN.as_bytes()) {
            Request::open(url)
        } else if let Some(text) = message.strip_prefix(COPY.as_bytes()) {
            Request::copy(text)
        } else {
            Err(Refusal::NotText)
        };
        let reply = match request.and_then(|request| self.add(request)) {
            Ok(()) => ACCEPTED.into(),
            Err(refusal) => {
                debug!(?refusal, "refused a desktop request");
                refusal.to_string()
            }
        };
        stream.write_all(reply.as_bytes()).await?;
        stream.shutdown().await
    }

    /// Queues `request` and reports it. Fails if the queue is full.
    ///
    /// A request replaces an equal one that is waiting, and a copy replaces any other copy, as it
    /// would on the clipboard. A replacement is not reported, so a guest cannot flood the user with
    /// events.
    fn add(&self, request: Request) -> Result<(), Refusal> {
        let is_copy = |request: &Request| matches!(request, Request::Copy { .. });
        let mut waiting = self.waiting();
        let is_replaced =
            |other: &&mut Request| **other == request || (is_copy(other) && is_copy(&request));
        if let Some(earlier) = waiting.iter_mut().find(is_replaced) {
            *earlier = request;
            return Ok(());
        }
        if waiting.len() == MAX_WAITING {
            return Err(Refusal::TooMany(MAX_WAITING));
        }
        waiting.push_back(request.clone());
        drop(waiting);
        self.events.send(RunEvent::DesktopRequest {
            sandbox: self.name.clone(),
            request,
        });
        Ok(())
    }

    /// Removes and returns the requests that are still waiting.
    pub fn take_all(&self) -> Vec<Request> {
        self.waiting().drain(..).collect()
    }

    /// Answers a client of the control socket.
    pub async fn handle_request(&self, call: DesktopCall, channel: Channel) -> Result<()> {
        let requests: Vec<Request> = match call {
            DesktopCall::List => self.waiting().iter().cloned().collect(),
            DesktopCall::Take => self.waiting().pop_front().into_iter().collect(),
            DesktopCall::Copy(text) => {
                let added = Request::copy(text.as_bytes()).and_then(|request| self.add(request));
                let added = added.map_err(Error::from);
                return channel.reply(added).await;
            }
        };
        channel.reply(Ok(())).await?;
        for request in requests {
            channel.send(&request).await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first pages and the last copy are kept.
    #[test]
    fn flood_of_requests() {
        let inbox = Inbox::new("box".parse().unwrap(), EventSink::new(drop));
        let page = |number| Request::open(format!("http://a.test/{number}").as_bytes()).unwrap();
        let copy = |number| Request::copy(format!("{number}").as_bytes()).unwrap();
        for number in 0..100 {
            inbox.add(copy(number)).unwrap();
            inbox.add(page(0)).unwrap();
            assert_eq!(inbox.add(page(number)).is_ok(), number < 15);
        }
        let kept = [copy(99)].into_iter().chain((0..15).map(page));
        assert_eq!(inbox.take_all(), kept.collect::<Vec<_>>());
    }
}
