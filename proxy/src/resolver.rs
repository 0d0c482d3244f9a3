//! Name lookup on the host. Only `upstream` calls it.

use std::ffi::{CString, c_char, c_int};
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

    /// Returns a name server's reply, as a DNS message, to a query for the records of `name`. No
    /// search domain may be added to the name.
    fn query<'a>(&'a self, _name: &'a HostName, _type: u16) -> BoxFuture<'a, io::Result<Vec<u8>>> {
        Box::pin(async { Err(io::ErrorKind::Unsupported.into()) })
    }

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

    fn query<'a>(
        &'a self,
        name: &'a HostName,
        record_type: u16,
    ) -> BoxFuture<'a, io::Result<Vec<u8>>> {
        let name = name.clone();
        Box::pin(run_lookup(move || send_query(&name, record_type)))
    }

    fn own_addresses(&self) -> io::Result<Vec<IpAddr>> {
        Ok(if_addrs::get_if_addrs()?
            .iter()
            .map(if_addrs::Interface::ip)
            .collect())
    }
}

/// Asks the name servers of `/etc/resolv.conf`, with its retries, and over TCP for a long reply. See
/// resolver(3).
#[expect(unsafe_code, reason = "no crate wraps the C library's resolver")]
fn send_query(name: &HostName, record_type: u16) -> io::Result<Vec<u8>> {
    const QUERY: c_int = 0;
    const CLASS_INTERNET: c_int = 1;
    const MAX_QUERY_BYTES: u16 = 512;
    unsafe extern "C" {
        fn res_mkquery(
            operation: c_int,
            name: *const c_char,
            class: c_int,
            record_type: c_int,
            data: *const u8,
            data_length: c_int,
            unused: *const u8,
            query: *mut u8,
            capacity: c_int,
        ) -> c_int;
        fn res_send(query: *const u8, length: c_int, reply: *mut u8, capacity: c_int) -> c_int;
    }

    let name = CString::new(name.as_str())?;
    let mut query = vec![0; MAX_QUERY_BYTES.into()];
    let mut reply = vec![0; u16::MAX.into()];
    // SAFETY: the name is terminated, a query has no data, and `query` has the stated capacity.
    let length = unsafe {
        res_mkquery(
            QUERY,
            name.as_ptr(),
            CLASS_INTERNET,
            record_type.into(),
            std::ptr::null(),
            0,
            std::ptr::null(),
            query.as_mut_ptr(),
            MAX_QUERY_BYTES.into(),
        )
    };
    if length < 0 {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    // SAFETY: `query` has `length` bytes, and `reply` has the stated capacity. The resolver's state
    // belongs to this thread.
    let length = unsafe { res_send(query.as_ptr(), length, reply.as_mut_ptr(), u16::MAX.into()) };
    reply.truncate(length.try_into().map_err(|_| io::Error::last_os_error())?);
    Ok(reply)
}

/// Runs `lookup` on a blocking thread, after waiting if [`MAX_LOOKUP_THREADS`] are running. The
/// lookup keeps its thread, and counts against the limit, until it returns, even if its caller has
/// given up.
async fn run_lookup<T: Send + 'static>(
    lookup: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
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
        let answered = answers.iter().filter(|answer| answer.send(()).is_ok());
        assert_eq!(answered.count(), MAX_LOOKUP_THREADS);
    }
}
