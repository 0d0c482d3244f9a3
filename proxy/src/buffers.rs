//! How much one connection may keep in memory.
//!
//! Large buffers make a transfer fast, and hundreds of them would take gigabytes. So the first
//! few connections get large ones, and those that open in a crowd get small ones.

/// How many open connections are not yet a crowd.
const FEW: usize = 8;
/// More than a browser or a package manager opens.
const MANY: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Buffers {
    /// One read from a server, and what TLS keeps for a guest that is not reading.
    pub piece: usize,
    /// What an HTTP/2 server may send on one stream, ahead of a guest that is not reading.
    pub window: u32,
    /// Whether a client that speaks both is offered HTTP/2, which takes half as much again.
    pub prefer_http2: bool,
}

impl Buffers {
    /// hyper doubles its buffer whenever a read fills it, hence one byte less than a power of two.
    pub const LARGE: Self = Self {
        piece: (64 << 10) - 1,
        window: 512 << 10,
        prefer_http2: true,
    };
    pub const SMALL: Self = Self {
        piece: 4 << 10,
        window: 32 << 10,
        prefer_http2: false,
    };

    /// For a new connection, which makes `open` of them.
    pub fn for_crowd(open: usize) -> Self {
        match open {
            ..=FEW => Self::LARGE,
            _ if open <= MANY => Self::SMALL,
            _ => Self {
                piece: 1 << 10,
                ..Self::SMALL
            },
        }
    }
}
