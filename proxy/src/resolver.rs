//! Name lookup on the host. Only `upstream` calls it.

use std::io;
use std::net::{IpAddr, ToSocketAddrs};

use belljar_policy::HostName;
use tokio::sync::Semaphore;
use tracing::Span;

use crate::BoxFuture;

/// The maximum number of threads that look up names at once, over all sandboxes of this process.
const MAX_LOOKUP_THREADS: usize = 24;

/// Looks up names, and lists the host's addresses.
pub trait Resolver: Send + Sync {
    /// Returns the addresses of `name`, best first.
    fn lookup<'a>(&'a self, name: &'a HostName) -> BoxFuture<'a, io::Result<Vec<IpAddr>>>;

    /// Returns the addresses of the host's own interfaces.
    fn own_addresses(&self) -> io::Result<Vec<IpAddr>>;
}

/// The C library's resolver, which follows the host's configuration.
pub(crate) struct SystemResolver;

impl Resolver for SystemResolver {
    fn lookup<'a>(&'a self, name: &'a HostName) -> BoxFuture<'a, io::Result<Vec<IpAddr>>> {
        let name = name.clone();
        Box::pin(run_lookup(move || {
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

/// Runs `lookup` on a blocking thread, after waiting if [`MAX_LOOKUP_THREADS`] are running. The
/// lookup keeps its thread, and counts against the limit, until it returns, even if its caller has
/// given up.
async fn run_lookup(
    lookup: impl FnOnce() -> io::Result<Vec<IpAddr>> + Send + 'static,
) -> io::Result<Vec<IpAddr>> {
    static THREADS: Semaphore = Semaphore::const_new(MAX_LOOKUP_THREADS);
    let permit = THREADS.acquire().await;
    let span = Span::current();
    let work = move || {
        let _permit = permit;
        span.in_scope(lookup)
    };
    tokio::task::spawn_blocking(work).await?
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::time::Duration;

    use super::*;

    /// The limit holds even though each caller gives up at once.
    #[tokio::test]
    async fn hung_lookups_use_few_threads() {
        let mut answers = Vec::new();
        for _ in 0..100 {
            let (answer, awaited) = mpsc::channel();
            let lookup = run_lookup(move || awaited.recv().map_err(io::Error::other));
            let given_up = tokio::time::timeout(Duration::ZERO, lookup).await;
            assert!(given_up.is_err());
            answers.push(answer);
        }
        let answered = answers.iter().filter(|answer| answer.send(vec![]).is_ok());
        assert_eq!(answered.count(), MAX_LOOKUP_THREADS);
    }
}
