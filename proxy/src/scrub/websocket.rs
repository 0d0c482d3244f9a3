//! Swaps secrets' real values out of a server's WebSocket frames (RFC 6455, section 5).
//!
//! After the HTTP upgrade, each side sends frames. A frame's first byte holds the FIN bit, three
//! reserved bits and an opcode. The second holds the length, or 126 or 127 if a 16-bit or 64-bit
//! length follows. A message is a text or binary frame plus continuation frames, up to one with
//! FIN. Control frames (close, ping, pong) are short, and may come in between. Only clients mask
//! their payloads.
//!
//! A value may span frames, so the proxy scrubs each message as a stream, and writes new frames.
//!
//! With `permessage-deflate`, the first reserved bit marks a compressed message. The proxy
//! decompresses such a message and forwards it uncompressed, which RFC 7692 lets a sender choose
//! for each message. So the two ends negotiate compression as if the proxy were not there.

use std::io;
use std::sync::Arc;

use flate2::{Decompress, FlushDecompress, Status};
use hyper::header::{HeaderMap, SEC_WEBSOCKET_EXTENSIONS};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

use super::Redactions;
use super::stream::Scrubber;
use crate::http::header_tokens;
use crate::refusal::Refusal;

const FIN: u8 = 0x80;
const COMPRESSED: u8 = 0x40;
const OTHER_RESERVED: u8 = 0x30;
const CONTROL: u8 = 0x08;
const OPCODE: u8 = 0x0f;
const CONTINUATION: u8 = 0;
const MAX_SHORT_LENGTH: u8 = 125;
const LENGTH_16: u8 = 126;
const LENGTH_64: u8 = 127;
/// The bytes that a sender removes from the end of a compressed message (RFC 7692, section 7.2.1).
const DEFLATE_TAIL: [u8; 4] = [0, 0, 0xff, 0xff];
/// A longer frame is forwarded as fragments of this size.
const MAX_CHUNK_BYTES: usize = 32 << 10;

/// Scrubs the frames that one WebSocket carries from the server to the guest.
pub(crate) struct WebSocketScrubber {
    redactions: Arc<Redactions>,
    scrubber: Scrubber,
    inflater: Option<Decompress>,
    /// Whether the message in progress is compressed.
    compressed: bool,
    /// The opcode of the next data frame to the guest. Only a message's first frame has the
    /// message's own opcode.
    opcode: u8,
}

impl WebSocketScrubber {
    /// Returns a scrubber for the WebSocket that follows a `101` response with these `headers`.
    /// Fails on any extension but `permessage-deflate`.
    pub fn new(headers: &HeaderMap, redactions: Arc<Redactions>) -> Result<Self, Refusal> {
        let mut inflater = None;
        for extension in header_tokens(headers, SEC_WEBSOCKET_EXTENSIONS) {
            let name = extension
                .split(|&byte| byte == b';')
                .next()
                .unwrap_or_default()
                .trim_ascii();
            if name != b"permessage-deflate" {
                let name = name.escape_ascii();
                return Err(Refusal::bad_gateway(format!(
                    "a WebSocket with {name} cannot be searched for secrets"
                )));
            }
            inflater = Some(Decompress::new(false));
        }
        let scrubber = Scrubber::new(Arc::clone(&redactions));
        Ok(Self {
            redactions,
            scrubber,
            inflater,
            compressed: false,
            opcode: CONTINUATION,
        })
    }

    /// Forwards scrubbed frames until the server's stream ends, and then half-closes `guest`. Fails
    /// on a frame that cannot be searched.
    pub async fn forward_frames(
        mut self,
        server: impl AsyncRead + Unpin,
        mut guest: impl AsyncWrite + Unpin,
    ) -> io::Result<()> {
        let mut server = BufReader::new(server);
        // Between frames, any read error counts as the end, because many servers close without a
        // close_notify.
        while let Ok(flags) = server.read_u8().await {
            let mut remaining = match server.read_u8().await? {
                length @ ..=MAX_SHORT_LENGTH => length.into(),
                LENGTH_16 => server.read_u16().await?.into(),
                LENGTH_64 => server.read_u64().await?,
                // The mask bit is set, which a server must not do.
                _ => return Err(malformed()),
            };
            self.begin_frame(flags, remaining)?;

            loop {
                let mut chunk = vec![
                    0;
                    usize::try_from(remaining)
                        .map_or(MAX_CHUNK_BYTES, |n| n.min(MAX_CHUNK_BYTES))
                ];
                remaining -= server.read_exact(&mut chunk).await? as u64;
                if flags & CONTROL != 0 {
                    write_frame(&mut guest, flags, &self.redactions.apply(&chunk)).await?;
                } else {
                    self.forward_chunk(chunk, flags & FIN != 0 && remaining == 0, &mut guest)
                        .await?;
                }
                if remaining == 0 {
                    break;
                }
            }
        }
        guest.shutdown().await
    }

    /// Validates a frame's header, and notes the opcode and compression of a new message.
    fn begin_frame(&mut self, flags: u8, length: u64) -> io::Result<()> {
        let is_control = flags & CONTROL != 0;
        let starts_message = !is_control && flags & OPCODE != CONTINUATION;
        let compressed = flags & COMPRESSED != 0;
        if flags & OTHER_RESERVED != 0
            || (compressed && !(starts_message && self.inflater.is_some()))
            || (is_control && length > MAX_SHORT_LENGTH.into())
        {
            return Err(malformed());
        }
        if starts_message {
            self.opcode = flags & OPCODE;
            self.compressed = compressed;
        }
        Ok(())
    }

    /// Decompresses a chunk of a message if necessary, and scrubs and forwards it. `last` is set
    /// for the message's final chunk.
    async fn forward_chunk(
        &mut self,
        mut chunk: Vec<u8>,
        last: bool,
        guest: &mut (impl AsyncWrite + Unpin),
    ) -> io::Result<()> {
        if !self.compressed {
            return self.scrub_and_send(&chunk, last, guest).await;
        }
        if last {
            chunk.extend(DEFLATE_TAIL);
        }

        let mut input = chunk.as_slice();
        loop {
            let inflater = self.inflater.as_mut().ok_or_else(malformed)?;
            let mut plain = Vec::with_capacity(MAX_CHUNK_BYTES);
            let before = inflater.total_in();
            let status = inflater.decompress_vec(input, &mut plain, FlushDecompress::Sync)?;
            let used = usize::try_from(inflater.total_in() - before).map_err(|_| malformed())?;
            input = input.get(used..).unwrap_or_default();
            if status == Status::StreamEnd {
                // A final block ends the DEFLATE stream, but not the message (section 7.2.3.4).
                inflater.reset(false);
            } else if used == 0 && plain.is_empty() && !input.is_empty() {
                return Err(malformed());
            }

            let drained = input.is_empty() && plain.len() < plain.capacity();
            self.scrub_and_send(&plain, last && drained, guest).await?;
            if drained {
                return Ok(());
            }
        }
    }

    /// Scrubs uncompressed bytes, and writes those that are not held back as one frame. `last` ends
    /// the message. Otherwise, no frame is written if all the bytes are held back.
    async fn scrub_and_send(
        &mut self,
        plain: &[u8],
        last: bool,
        guest: &mut (impl AsyncWrite + Unpin),
    ) -> io::Result<()> {
        let clean = self.scrubber.feed(plain, last);
        if clean.is_empty() && !last {
            return Ok(());
        }
        let opcode = std::mem::replace(&mut self.opcode, CONTINUATION);
        write_frame(guest, if last { FIN | opcode } else { opcode }, &clean).await
    }
}

/// Writes one unmasked frame, whose first byte is `flags`.
async fn write_frame(
    guest: &mut (impl AsyncWrite + Unpin),
    flags: u8,
    payload: &[u8],
) -> io::Result<()> {
    let mut frame = vec![flags];
    if let Ok(length @ ..=MAX_SHORT_LENGTH) = u8::try_from(payload.len()) {
        frame.push(length);
    } else if let Ok(length) = u16::try_from(payload.len()) {
        frame.push(LENGTH_16);
        frame.extend(length.to_be_bytes());
    } else {
        frame.push(LENGTH_64);
        frame.extend((payload.len() as u64).to_be_bytes());
    }
    frame.extend(payload);
    guest.write_all(&frame).await?;
    guest.flush().await
}

fn malformed() -> io::Error {
    io::Error::new(
        io::ErrorKind::InvalidData,
        "the server sent a malformed WebSocket frame",
    )
}
