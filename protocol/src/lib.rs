//! Messages between the supervisor (the host process that owns a sandbox) and the guest agent (PID
//! 1 of the guest).
//!
//! The two talk over vsock, a socket family that joins a VM to its host without a network. Only the
//! guest opens connections. Each goes to [`PORT`] and begins with an [`Open`], which says what the
//! connection is for.
//!
//! The first connection is the control connection. On it the host sends [`Call`]s, and the guest
//! agent sends one [`Answer`] for each, in any order. Every other connection carries a byte stream,
//! cut into [`frame`]s. When the host needs a stream, it puts a new [`Id`] in its request, and the
//! guest agent opens a connection with that id. A run looks like this:
//!
//! ```text
//! guest: Open::Control              the guest has booted (the ready point)
//! host:  Request::Setup             guest: Outcome::Done, once the root and the shares are mounted
//! host:  Request::Exec              guest: Open::Stream for stdin, stdout and stderr, then Done
//! host:  Request::Wait              guest: Outcome::Exited, when the process ends
//! host:  Request::Quiesce           guest: Done, once all other processes are gone
//! host:  Request::PowerOff
//! ```
//!
//! A share is a directory or file of the host that is mounted in the guest.
//!
//! The host trusts nothing that the guest sends. No message from the guest can change what the
//! sandbox is allowed to do.

pub mod desktop;
pub mod frame;
pub mod git;
pub mod locks;
mod messages;
pub mod replay;
pub mod tree;

pub use messages::*;

/// The version of this protocol. Increase it whenever the encoding of a message changes.
pub const VERSION: u32 = 8;

/// The vsock port on which the supervisor accepts connections.
pub const PORT: u32 = 1024;

/// The host's vsock port for FUSE requests, used when the VM has no virtio-fs device.
pub const FILES_PORT: u32 = 1025;

/// The ports on which the host accepts every outbound connection, because it dials only once it has
/// read a request.
pub const WEB_PORTS: [u16; 2] = [80, 443];

/// The host's first frame on a host port's stream, and on an outbound connection to another port
/// than [`WEB_PORTS`], holds this byte. It lets the program's `connect` succeed. To refuse the
/// connection, the host closes the stream instead.
pub const CONNECTED: u8 = 1;

/// The tag of the virtio-fs device that carries every share.
pub const SHARES_TAG: &str = "belljar";

/// The guest's file that holds the image's root certificates and the sandbox's own.
pub const CA_BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";

/// The guest's file that holds only the sandbox's root certificate.
pub const CA_CERTIFICATE: &str = "/usr/local/share/ca-certificates/belljar.crt";
