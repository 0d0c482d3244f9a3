//! The requests that wait for the user: how they come in, and how they are fetched.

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

use crate::control::{Channel, DesktopCall};
use crate::desktop::{LONGEST_TEXT, Refusal, Request};
use crate::error::{Error, Result};
use crate::event::{EventSink, RunEvent};
use crate::guest::{Guest, Stream};
use crate::name::Name;

const MOST_WAITING: usize = 16;
/// Connections are read one at a time, and each gets this long.
const PATIENCE: Duration = Duration::from_secs(10);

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

    /// Has the guest's stand-ins installed, and returns the task that hears them.
    pub async fn listen(&self, guest: &Guest) -> Result<impl Future<Output = ()> + use<>> {
        let mut connections = guest.listen(ListenAddress::Socket(SOCKET.into())).await?;
        let inbox = self.clone();
        Ok(async move {
            while let Some(stream) = connections.recv().await {
                // A program that stalls or hangs up only loses its own request.
                let _ = timeout(PATIENCE, inbox.hear(stream)).await;
            }
        })
    }

    async fn hear(&self, mut stream: Stream) -> io::Result<()> {
        let mut message = Vec::new();
        let enough = (COPY.len() + LONGEST_TEXT + 1) as u64;
        (&mut stream).take(enough).read_to_end(&mut message).await?;
        tokio::io::copy(&mut stream, &mut tokio::io::sink()).await?;
        let request = match message.strip_prefix(OPEN.as_bytes()) {
            Some(url) => Request::open(url),
            None => message
                .strip_prefix(COPY.as_bytes())
                .map_or(Err(Refusal::NotText), Request::copy),
        };
        let reply = match request.and_then(|request| self.add(request)) {
            Ok(()) => ACCEPTED.into(),
            Err(refusal) => refusal.to_string(),
        };
        stream.write_all(reply.as_bytes()).await?;
        stream.shutdown().await
    }

    /// A copy replaces the one before it, as it would on the clipboard. So a guest can cause no
    /// more notices than the user has room for.
    fn add(&self, request: Request) -> Result<(), Refusal> {
        let is_copy = |request: &Request| matches!(request, Request::Copy { .. });
        let mut waiting = self.waiting();
        let same = |other: &&mut Request| **other == request || is_copy(other) && is_copy(&request);
        if let Some(earlier) = waiting.iter_mut().find(same) {
            *earlier = request;
            return Ok(());
        }
        if waiting.len() == MOST_WAITING {
            return Err(Refusal::TooMany(MOST_WAITING));
        }
        waiting.push_back(request.clone());
        drop(waiting);
        self.events.send(RunEvent::DesktopRequest {
            sandbox: self.name.clone(),
            request,
        });
        Ok(())
    }

    /// What nobody has answered.
    pub fn finish(&self) -> Vec<Request> {
        self.waiting().drain(..).collect()
    }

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

    #[test]
    fn a_flood_of_requests_keeps_the_first_pages_and_the_last_copy() {
        let inbox = Inbox::new("box".parse().unwrap(), EventSink::new(drop));
        let page = |number| Request::open(format!("http://a.test/{number}").as_bytes()).unwrap();
        let copy = |number| Request::copy(format!("{number}").as_bytes()).unwrap();
        for number in 0..100 {
            inbox.add(copy(number)).unwrap();
            inbox.add(page(0)).unwrap();
            assert_eq!(inbox.add(page(number)).is_ok(), number < 15);
        }
        let kept = [copy(99)].into_iter().chain((0..15).map(page));
        assert_eq!(inbox.finish(), kept.collect::<Vec<_>>());
    }
}
