//! The buffer sizes of one connection.
//!
//! Large buffers make a transfer fast, but hundreds of them would take gigabytes. So a new
//! connection's buffers are smaller the more connections are already open.

/// Up to this many open connections, a new one gets large buffers.
const MAX_LARGE_CONNECTIONS: usize = 8;
/// Above this many open connections, a new one gets the smallest buffers. A browser or a package
/// manager opens fewer.
const MAX_SMALL_CONNECTIONS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BufferSizes {
    /// The size of one read from a server, and of the TLS buffer for a guest that is not reading.
    pub chunk_bytes: usize,
    /// The HTTP/2 stream window: the bytes that a server may send while the guest is not reading.
    pub window_bytes: u32,
    /// Whether to choose HTTP/2 for a client that also speaks HTTP/1.1. HTTP/2 takes 50% more
    /// memory.
    pub prefer_http2: bool,
}

impl BufferSizes {
    /// The sizes for the first few connections. hyper doubles its buffer whenever a read fills it,
    /// so the chunk size is one byte less than a power of two: a read then never fills the buffer.
    pub const LARGE: Self = Self {
        chunk_bytes: (64 << 10) - 1,
        window_bytes: 512 << 10,
        prefer_http2: true,
    };
    /// The sizes for a connection that is one of many.
    pub const SMALL: Self = Self {
        chunk_bytes: 4 << 10,
        window_bytes: 32 << 10,
        prefer_http2: false,
    };

    /// Returns the sizes for a new connection. `open` counts the open connections, this one
    /// included.
    pub fn for_open_connections(open: usize) -> Self {
        if open <= MAX_LARGE_CONNECTIONS {
            Self::LARGE
        } else if open <= MAX_SMALL_CONNECTIONS {
            Self::SMALL
        } else {
            Self {
                chunk_bytes: 1 << 10,
                ..Self::SMALL
            }
        }
    }
}
