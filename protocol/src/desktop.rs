//! Requests for the user's desktop. One connection carries a verb and its text, and then a reply.

/// Where the agent listens for them, on the host's behalf.
pub const SOCKET: &str = "/run/belljar/desktop";

/// Begins a request to open the URL that follows.
pub const OPEN: &str = "open\n";

/// Begins a request to put the text that follows on the clipboard.
pub const COPY: &str = "copy\n";

/// The reply to a request that now waits for the user. Any other reply says why not.
pub const ACCEPTED: &str = "the user has been asked";
