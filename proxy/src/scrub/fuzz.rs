//! A fuzzing harness for the framings through which a secret could come back.

#![allow(clippy::unwrap_used, clippy::indexing_slicing, clippy::panic)]

use std::pin::pin;
use std::sync::{Arc, LazyLock};
use std::task::{Context, Waker};

use arbitrary::{Result, Unstructured};
use hyper::header::{HeaderMap, HeaderValue, SEC_WEBSOCKET_EXTENSIONS};

use super::grpc::GrpcFraming;
use super::stream::Scrubber;
use super::{Redactions, WebSocketScrubber};

const REAL: &str = "madeUpRealValue7";

static REDACTIONS: LazyLock<Arc<Redactions>> = LazyLock::new(|| {
    let redactions = Redactions::default();
    assert!(redactions.add("T", REAL, "standIn"));
    Arc::new(redactions)
});

/// Replaces each `$` in the input with the secret, and scrubs the result as a plain body, as gRPC
/// and as WebSocket frames. Panics if the secret gets through the body or the frames, or if the
/// gRPC output is longer than its input.
pub fn responses(input: &mut Unstructured<'_>) -> Result<()> {
    let chunk_len = input.int_in_range(1..=40)?;
    let parts: Vec<_> = input
        .bytes(input.len())?
        .split(|&byte| byte == b'$')
        .collect();
    let bytes = parts.join(REAL.as_bytes());
    let has_secret = |bytes: &[u8]| {
        bytes
            .windows(REAL.len())
            .any(|part| part == REAL.as_bytes())
    };

    let mut scrubber = Scrubber::new(Arc::clone(&REDACTIONS));
    let mut body: Vec<u8> = bytes
        .chunks(chunk_len)
        .flat_map(|chunk| scrubber.feed(chunk, false))
        .collect();
    body.extend(scrubber.feed(&[], true));
    assert!(!has_secret(&body) && body == REDACTIONS.apply(&bytes));

    let mut messages = GrpcFraming::default();
    let passed = bytes
        .chunks(chunk_len)
        .map_while(|chunk| messages.feed(chunk, &mut scrubber).ok());
    assert!(passed.flatten().count() <= bytes.len());

    let deflate = HeaderValue::from_static("permessage-deflate");
    let headers = HeaderMap::from_iter([(SEC_WEBSOCKET_EXTENSIONS, deflate)]);
    let frames = WebSocketScrubber::new(&headers, Arc::clone(&REDACTIONS));
    let mut passed = Vec::new();
    let ended = pin!(
        frames
            .ok()
            .unwrap()
            .forward_frames(bytes.as_slice(), &mut passed)
    )
    .poll(&mut Context::from_waker(Waker::noop()))
    .is_ready();
    assert!(
        ended
            && !messages_of(&passed)
                .iter()
                .any(|message| has_secret(message))
    );
    Ok(())
}

/// Returns the messages that a client would read from these frames, without the frames' headers.
fn messages_of(mut frames: &[u8]) -> Vec<Vec<u8>> {
    let mut messages = Vec::new();
    let mut message = Vec::new();
    while let [first, length, rest @ ..] = frames {
        let extra = match length {
            126 => 2,
            127 => 8,
            _ => 0,
        };
        let (extended_length, rest) = rest.split_at(extra);
        let extended_length = extended_length
            .iter()
            .map(|&byte| usize::from(byte))
            .reduce(|high, low| high << 8 | low);
        let payload;
        (payload, frames) = rest.split_at(extended_length.unwrap_or(usize::from(*length)));
        let is_last = first & 0x80 != 0;
        let is_control = first & 0x08 != 0;
        if is_control {
            messages.push(payload.to_vec());
            continue;
        }
        message.extend(payload);
        if is_last {
            messages.push(std::mem::take(&mut message));
        }
    }
    messages.push(message);
    messages
}
