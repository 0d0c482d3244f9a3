//! Swaps values out of a server's WebSocket frames (RFC 6455, section 5).
//!
//! Compressed messages are unpacked and passed on plain, which RFC 7692 lets a sender choose for
//! each message. So the two ends negotiate compression as if the proxy were not there.

use std::io;
use std::sync::Arc;

use flate2::{Decompress, FlushDecompress, Status};
use hyper::header::{HeaderMap, SEC_WEBSOCKET_EXTENSIONS};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

use super::Redactions;
use super::stream::Scrubber;
use crate::http::tokens;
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
/// What the sender cuts off the end of a compressed message (RFC 7692, section 7.2.1).
const DEFLATE_TAIL: [u8; 4] = [0, 0, 0xff, 0xff];
/// A longer frame is passed on as fragments of this size.
const PIECE_BYTES: usize = 32 << 10;

pub(crate) struct WebSocketScrubber {
    redactions: Arc<Redactions>,
    scrubber: Scrubber,
    inflater: Option<Decompress>,
    /// Whether the message in progress is compressed.
    compressed: bool,
    /// What the next frame to the guest starts with: a message's own opcode goes out only once.
    opcode: u8,
}

impl WebSocketScrubber {
    /// `headers` are those of the server's `101`.
    pub fn new(headers: &HeaderMap, redactions: Arc<Redactions>) -> Result<Self, Refusal> {
        let mut inflater = None;
        for extension in tokens(headers, SEC_WEBSOCKET_EXTENSIONS) {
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

    /// Carries frames until the server ends, or sends one that cannot be searched.
    pub async fn pump(
        mut self,
        server: impl AsyncRead + Unpin,
        mut guest: impl AsyncWrite + Unpin,
    ) -> io::Result<()> {
        let mut server = BufReader::new(server);
        while let Ok(flags) = server.read_u8().await {
            let mut remaining = match server.read_u8().await? {
                length @ ..=MAX_SHORT_LENGTH => length.into(),
                LENGTH_16 => server.read_u16().await?.into(),
                LENGTH_64 => server.read_u64().await?,
                _ => return Err(malformed()),
            };
            self.begin_frame(flags, remaining)?;
            loop {
                let mut piece =
                    vec![0; usize::try_from(remaining).map_or(PIECE_BYTES, |n| n.min(PIECE_BYTES))];
                remaining -= server.read_exact(&mut piece).await? as u64;
                if flags & CONTROL != 0 {
                    write_frame(&mut guest, flags, &self.redactions.apply(&piece)).await?;
                } else {
                    self.pass(piece, flags & FIN != 0 && remaining == 0, &mut guest)
                        .await?;
                }
                if remaining == 0 {
                    break;
                }
            }
        }
        guest.shutdown().await
    }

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
            (self.opcode, self.compressed) = (flags & OPCODE, compressed);
        }
        Ok(())
    }

    /// Passes on a piece of a message; `last` is set for the piece that ends it.
    async fn pass(
        &mut self,
        mut piece: Vec<u8>,
        last: bool,
        guest: &mut (impl AsyncWrite + Unpin),
    ) -> io::Result<()> {
        if !self.compressed {
            return self.send(&piece, last, guest).await;
        }
        if last {
            piece.extend(DEFLATE_TAIL);
        }
        let mut input = piece.as_slice();
        loop {
            let inflater = self.inflater.as_mut().ok_or_else(malformed)?;
            let mut plain = Vec::with_capacity(PIECE_BYTES);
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
            self.send(&plain, last && drained, guest).await?;
            if drained {
                return Ok(());
            }
        }
    }

    async fn send(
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

async fn write_frame(
    guest: &mut (impl AsyncWrite + Unpin),
    flags: u8,
    payload: &[u8],
) -> io::Result<()> {
    let mut frame = vec![flags];
    match (u8::try_from(payload.len()), u16::try_from(payload.len())) {
        (Ok(length @ ..=MAX_SHORT_LENGTH), _) => frame.push(length),
        (_, Ok(length)) => frame.extend([LENGTH_16].into_iter().chain(length.to_be_bytes())),
        _ => frame.extend(
            [LENGTH_64]
                .into_iter()
                .chain((payload.len() as u64).to_be_bytes()),
        ),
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
