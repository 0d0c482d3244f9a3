//! The egress proxy: the only way out of a sandbox.
//!
//! It serves byte streams, each with the name and port that the guest dialled, and knows nothing
//! of VMs. `connection` decides how a stream is carried, `gate` whether it may be, and `upstream`
//! is the only module that resolves a name or opens a socket.

pub mod audit;
mod authority;
mod buffers;
mod config;
mod connection;
mod error;
mod gate;
mod git;
mod guest;
mod http;
mod proxy;
mod refusal;
mod secrets;
mod ssh;
mod stream;
mod target;
mod upstream;

use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard};

pub use config::{AddHost, Config, Limits, SshHost};
pub use error::Error;
pub use gate::Answer;
pub use guest::GuestFile;
pub use proxy::Proxy;
pub use secrets::{SecretFault, secret_file};
pub use ssh::SSH_AGENT_SOCKET;
pub use upstream::{Resolver, refused_address};

/// The future that a [`Resolver`] returns.
pub type BoxFuture<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Named outright, since a program that embeds belljar may link a second one.
#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but it builds in seconds"
)]
fn tls_provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// A lock is poisoned only by a bug. The panic then spreads to whichever connection needs the
/// lock next, which closes it: the proxy never goes on from a state that it cannot vouch for.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("another task panicked with this lock")
}

#[cfg(feature = "fuzz")]
#[doc(hidden)]
pub mod fuzz {
    pub use crate::git::fuzz::push;
    pub use crate::secrets::fuzz::responses;
    pub use crate::ssh::fuzz::ssh_request;
}
