//! Messages between the belljar supervisor and the guest agent.
//!
//! Only the guest opens vsock connections, all to [`PORT`], and each begins with an [`Open`].
//! On the control connection the host then sends [`Call`]s, and the agent gives each one
//! [`Answer`]. Every other connection is a byte stream in [`frame`]s. No message from the guest
//! can change what the sandbox is allowed to do.

pub mod desktop;
pub mod frame;
mod messages;
pub mod tree;

pub use messages::*;

/// Raised whenever a message changes its encoding.
pub const VERSION: u32 = 3;

/// The host's vsock port.
pub const PORT: u32 = 1024;

/// The host's vsock port for FUSE, where the machine has no virtio-fs device.
pub const FILES_PORT: u32 = 1025;

/// The tag of the virtio-fs device that carries every share.
pub const SHARES_TAG: &str = "belljar";

/// Where the agent puts the image's root certificates together with the sandbox's own.
pub const CA_BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";

/// Where the agent puts the sandbox's root certificate alone.
pub const CA_CERTIFICATE: &str = "/usr/local/share/ca-certificates/belljar.crt";

/// The modification time, in seconds and nanoseconds, that a [`Request::Touch`] sets.
pub const TOUCH_MTIME: (i64, i64) = (1, 424_242_424);
