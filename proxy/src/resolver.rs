//! Name lookup on the host. Only `upstream` calls it.

use std::io;
use std::net::{IpAddr, ToSocketAddrs};

use belljar_policy::HostName;
use tokio::sync::Semaphore;

use crate::BoxFuture;

const MOST_LOOKUPS: usize = 24;

/// The host's view of names and addresses.
pub trait Resolver: Send + Sync {
    /// The addresses of `name`, best first.
    fn lookup<'a>(&'a self, name: &'a HostName) -> BoxFuture<'a, io::Result<Vec<IpAddr>>>;

    /// The addresses of the host's own interfaces.
    fn own_addresses(&self) -> io::Result<Vec<IpAddr>>;
}

/// The C library's resolver, so that the host's own set-up counts.
pub(crate) struct SystemResolver;

impl Resolver for SystemResolver {
    fn lookup<'a>(&'a self, name: &'a HostName) -> BoxFuture<'a, io::Result<Vec<IpAddr>>> {
        let name = name.clone();
        Box::pin(on_a_thread(move || {
            let found = (name.as_str(), 0).to_socket_addrs()?;
            Ok(found.map(|address| address.ip()).collect())
        }))
    }

    fn own_addresses(&self) -> io::Result<Vec<IpAddr>> {
        Ok(if_addrs::get_if_addrs()?
            .iter()
            .map(if_addrs::Interface::ip)
            .collect())
    }
}

/// Each lookup holds a thread until the resolver answers, even if its caller has gone.
async fn on_a_thread(
    lookup: impl FnOnce() -> io::Result<Vec<IpAddr>> + Send + 'static,
) -> io::Result<Vec<IpAddr>> {
    static THREADS: Semaphore = Semaphore::const_new(MOST_LOOKUPS);
    let thread = THREADS.acquire().await;
    let work = move || {
        let _thread = thread;
        lookup()
    };
    tokio::task::spawn_blocking(work).await?
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::time::Duration;

    use super::*;

    #[tokio::test]
    async fn lookups_that_hang_take_few_threads_although_their_callers_give_up() {
        let mut answers = Vec::new();
        for _ in 0..100 {
            let (answer, awaited) = mpsc::channel();
            let lookup = on_a_thread(move || awaited.recv().map_err(io::Error::other));
            let given_up = tokio::time::timeout(Duration::ZERO, lookup).await;
            assert!(given_up.is_err());
            answers.push(answer);
        }
        let answered = answers.iter().filter(|answer| answer.send(vec![]).is_ok());
        assert_eq!(answered.count(), MOST_LOOKUPS);
    }
}
