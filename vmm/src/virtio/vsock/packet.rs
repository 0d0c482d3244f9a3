//! The packet header and its constants (virtio 1.2, section 5.10.6).

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The context ID (CID), or vsock address, that always means the host.
pub const HOST_CID: u64 = 2;
/// Every guest has the same CID, because a guest can talk only to its own device.
pub const GUEST_CID: u64 = 3;

pub const TYPE_STREAM: u16 = 1;

pub const OP_REQUEST: u16 = 1;
pub const OP_RESPONSE: u16 = 2;
pub const OP_RESET: u16 = 3;
pub const OP_SHUTDOWN: u16 = 4;
pub const OP_DATA: u16 = 5;
pub const OP_CREDIT_UPDATE: u16 = 6;
pub const OP_CREDIT_REQUEST: u16 = 7;

/// The sender will receive no more.
pub const SHUTDOWN_RECEIVE: u32 = 1;
/// The sender will send no more.
pub const SHUTDOWN_SEND: u32 = 2;
pub const SHUTDOWN_BOTH: u32 = SHUTDOWN_RECEIVE | SHUTDOWN_SEND;

/// Linux drops a packet that carries more data than this.
pub const MAX_PAYLOAD_BYTES: usize = 64 << 10;

/// The start of every packet.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    pub src_cid: U64,
    pub dst_cid: U64,
    pub src_port: U32,
    pub dst_port: U32,
    /// The number of data bytes that follow the header.
    pub len: U32,
    /// The socket type. Only [`TYPE_STREAM`] is supported.
    pub kind: U16,
    /// One of the `OP_*` constants.
    pub op: U16,
    /// For [`OP_SHUTDOWN`], the `SHUTDOWN_*` flags.
    pub flags: U32,
    /// The size of the sender's receive buffer for this connection.
    pub buf_alloc: U32,
    /// How many bytes the sender has consumed from that buffer so far.
    pub fwd_cnt: U32,
}

impl Header {
    /// Returns a packet without data, addressed to this packet's sender.
    pub fn reply(&self, op: u16) -> Self {
        Self {
            src_cid: self.dst_cid,
            dst_cid: self.src_cid,
            src_port: self.dst_port,
            dst_port: self.src_port,
            kind: self.kind,
            op: op.into(),
            ..Self::default()
        }
    }
}
