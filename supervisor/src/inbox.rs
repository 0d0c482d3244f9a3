//! The queue of desktop requests, in which a guest asks to open a URL or to set the clipboard on
//! the host. They wait here for the user's approval.
//!
//! The guest adds requests through a socket. Other belljar processes list, take or add them with a
//! [`DesktopCall`] on the sandbox's control socket.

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

    fn lock_queue(&self) -> MutexGuard<'_, VecDeque<Request>> {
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

    /// Reads one desktop request from the guest, and queues it if it is valid and there is room.
    /// Replies that the request was accepted, or with the reason why not.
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

    /// Queues `request`, and sends an event about it. Fails if the queue is full.
    ///
    /// A request replaces an equal one in the queue. A clipboard request replaces any other
    /// clipboard request, since a clipboard holds one text. A replacement sends no event, so a
    /// guest cannot flood the user with events.
    fn add(&self, request: Request) -> Result<(), Refusal> {
        let sets_clipboard = |request: &Request| matches!(request, Request::Copy { .. });
        let mut waiting = self.lock_queue();
        let is_replaced = |other: &&mut Request| {
            **other == request || (sets_clipboard(other) && sets_clipboard(&request))
        };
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
        self.lock_queue().drain(..).collect()
    }

    /// Carries out a call from the control socket, and replies on `channel`.
    ///
    /// `List` sends every queued request, and `Take` removes and sends the oldest. `Copy` queues a
    /// clipboard request, or replies with the reason why it was refused.
    pub async fn handle_call(&self, call: DesktopCall, channel: Channel) -> Result<()> {
        let requests: Vec<Request> = match call {
            DesktopCall::List => self.lock_queue().iter().cloned().collect(),
            DesktopCall::Take => self.lock_queue().pop_front().into_iter().collect(),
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
