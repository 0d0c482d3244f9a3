//! Requests from a guest to open a URL or to copy text on the user's desktop.
//!
//! The client sends [`OPEN`] or [`COPY`] and then the text, shuts down its sending side, and reads
//! the host's reply.

/// The Unix socket in the guest that accepts these requests. The guest agent relays it to the host.
pub const SOCKET: &str = "/run/belljar/desktop";

/// Begins a request to open the URL that follows.
pub const OPEN: &str = "open\n";

/// Begins a request to put the text that follows on the clipboard.
pub const COPY: &str = "copy\n";

/// The reply to a request that now waits for the user's approval. Any other reply is the reason for
/// a refusal.
pub const ACCEPTED: &str = "the user has been asked";
