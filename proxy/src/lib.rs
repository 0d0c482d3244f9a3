//! The egress proxy: the only way out of a sandbox.
//!
//! The proxy serves byte streams, each with the host name and port that the guest dialled. It knows
//! nothing of VMs. Start reading at [`Proxy::open`].
//!
//! The guest never has a secret's real value. It has a placeholder: a fake value, which the proxy
//! swaps for the real one in requests to the secret's hosts.
//!
//! # Layers
//!
//! A module imports only from the modules that are listed below it.
//!
//! | layer | module | job |
//! |---|---|---|
//! | API | `download` | fetches a URL through the proxy, for an image's build |
//! | | `proxy` | builds the parts, and is the supervisor's handle to them |
//! | | `gitconfig` | writes the guest's git configuration |
//! | serving | `connection` | detects a connection's protocol, and terminates TLS |
//! | | `session` | checks, records and forwards each HTTP request |
//! | | `lookup` | checks, records and forwards each DNS query that is not for an address |
//! | | `splice` | copies bytes for connections that are not HTTP |
//! | | `shared` | the state that all of a sandbox's connections share |
//! | services | `ssh` | filters the guest's requests to the host's SSH agent |
//! | | `git` | checks the refs of a git push |
//! | | `secrets` | swaps real values into requests, and detects leaks |
//! | | `upstream` | checks addresses, and dials. No other module opens a TCP connection |
//! | | `ca` | issues the certificates that the guest sees |
//! | decisions | `access` | applies the policy's rules and mode |
//! | | `audit` | writes and reads the audit log |
//! | | `scrub` | swaps real values out of responses and audit records |
//! | basics | `config`, `resolver` | the proxy's settings, and name lookup |
//! | | `http` | the body type and limits that client and server share |
//! | | `refusal`, `error` | errors for the guest, and errors for the caller |
//! | | `buffers`, `guest`, `stream`, `target` | small shared types |
//!
//! # Logs
//!
//! This crate handles real secrets, so a `tracing` event may hold only the host, port, method,
//! status, decision, a secret's name, counts, times and the *kind* of an error. It must never hold
//! a header, path, query or body, nor the text of a `Refusal` or of any other error, which may
//! quote those or a secret's source. The guest chooses the host name, so the name goes through
//! `AuditLog::redacted_host`. `tests/logs.rs` checks these rules.

mod access;
pub mod audit;
mod buffers;
mod ca;
mod config;
mod connection;
mod download;
mod error;
mod git;
mod gitconfig;
mod guest;
mod http;
mod lookup;
mod proxy;
mod refusal;
mod resolver;
mod scrub;
mod secrets;
mod session;
mod shared;
mod splice;
mod ssh;
mod stream;
mod target;
mod upstream;

use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard};

pub use access::Answer;
pub use config::{AddHost, Config, Limits, SshHost};
pub use connection::OpenConnection;
pub use download::download;
pub use error::{Error, SecretError};
pub use guest::GuestFile;
pub use lookup::Lookup;
pub use proxy::Proxy;
pub use resolver::Resolver;
pub use secrets::secret_file;
pub use ssh::SSH_AGENT_SOCKET;
pub use upstream::refused_address;

/// The future that a [`Resolver`] returns.
pub type BoxFuture<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Returns the cryptography provider. The proxy does not use rustls's default, because a program
/// that embeds belljar may link a second provider.
#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but it builds in seconds"
)]
fn tls_provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// Locks `mutex`, and panics if it is poisoned.
///
/// Only a bug poisons a lock. The panic closes each connection that needs the lock, so the proxy
/// never continues from a state that may be inconsistent.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("another task panicked with this lock")
}

#[cfg(feature = "fuzz")]
#[doc(hidden)]
pub mod fuzz {
    pub use crate::git::fuzz::push;
    pub use crate::scrub::fuzz::responses;
    pub use crate::ssh::fuzz::ssh_request;
}
