//! Seeded property tests: however a response is split or compressed, no real value gets through.

use std::io::{Read, Write};

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE};
use bytes::Bytes;
use fastrand::Rng;
use flate2::{Compress, Compression, FlushCompress};
use http_body_util::BodyExt;
use http_body_util::channel::Channel;
use hyper::{HeaderMap, Response};

use super::stream::Scrubber;
use super::*;
use crate::BoxError;

const REAL: &str = "real/Made+Up=secret~0123456789";
const PLACEHOLDER: &str = "PLACEHOLDERplaceholderPLACEHOL";

fn redactions() -> Arc<Redactions> {
    let redactions = Arc::<Redactions>::default();
    assert!(redactions.add("T", REAL, PLACEHOLDER));
    redactions
}

/// Returns random text that holds whole and partial copies of `real`.
fn noisy_text(random: &mut Rng, real: &str) -> String {
    let part = |_| match random.u8(..3) {
        0 => real.to_owned(),
        1 => real[..random.usize(..real.len())].to_owned(),
        _ => (0..random.usize(..40))
            .map(|_| random.char('x'..='z'))
            .collect(),
    };
    (0..12).map(part).collect()
}

/// Splits `bytes` into chunks of random length.
fn random_chunks<'a>(random: &mut Rng, mut bytes: &'a [u8]) -> Vec<&'a [u8]> {
    let next = || {
        bytes
            .split_off(..random.usize(1..50).min(bytes.len()))
            .filter(|chunk| !chunk.is_empty())
    };
    std::iter::from_fn(next).collect()
}

/// Scrubs the chunks as one stream.
fn scrub_chunks(redactions: &Arc<Redactions>, chunks: &[&[u8]]) -> String {
    let mut scrubber = Scrubber::new(Arc::clone(redactions));
    let mut out: Vec<u8> = chunks
        .iter()
        .flat_map(|chunk| scrubber.feed(chunk, false))
        .collect();
    out.extend(scrubber.feed(&[], true));
    String::from_utf8(out).unwrap()
}

/// Scrubs a response with this header and these chunks, and returns its body's frames.
async fn response(header: (&str, &str), chunks: &[&[u8]]) -> Result<Vec<Bytes>, BoxError> {
    let (mut sender, body) = Channel::<Bytes, BoxError>::new(chunks.len());
    for chunk in chunks {
        sender.send_data(Bytes::copy_from_slice(chunk)).await?;
    }
    drop(sender);
    let (mut head, ()) = Response::builder()
        .header(header.0, header.1)
        .body(())?
        .into_parts();
    let mut body = scrub_response(&mut head, body.boxed_unsync(), &redactions())?;
    let mut frames = Vec::new();
    while let Some(frame) = body.frame().await {
        frames.push(frame?.into_data().unwrap());
    }
    Ok(frames)
}

fn gzip(plain: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(plain).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn value_split_at_any_offsets() {
    let redactions = redactions();
    let sent = format!("re{REAL}{REAL}re");
    let bytes = sent.as_bytes();
    for first in 0..=bytes.len() {
        for second in first..=bytes.len() {
            let chunks = [&bytes[..first], &bytes[first..second], &bytes[second..]];
            assert_eq!(
                scrub_chunks(&redactions, &chunks),
                sent.replace(REAL, PLACEHOLDER)
            );
        }
    }
}

/// Each value is swapped, and nothing else changes.
#[test]
fn random_values_in_random_chunks() {
    for seed in 0..300 {
        let random = &mut Rng::with_seed(seed);
        // Two letters make values that overlap themselves.
        let real: String = (0..random.usize(8..24))
            .map(|_| {
                random
                    .choice(['a', if seed % 2 == 0 { 'b' } else { '!' }])
                    .unwrap()
            })
            .collect();
        let placeholder = "P".repeat(real.len());
        let redactions = Arc::<Redactions>::default();
        assert!(redactions.add("T", &real, &placeholder));
        let sent = noisy_text(random, &real);
        let got = scrub_chunks(&redactions, &random_chunks(random, sent.as_bytes()));
        assert_eq!(got, sent.replace(&real, &placeholder), "seed {seed}");
    }
}

#[test]
fn encoded_values_are_swapped() {
    let redactions = redactions();
    let swapped = |text: &str| {
        scrub_chunks(
            &redactions,
            &random_chunks(&mut Rng::with_seed(0), text.as_bytes()),
        )
    };
    for engine in [BASE64_STANDARD, BASE64_URL_SAFE] {
        for before in ["", "a", "ab", "abc"] {
            let decoded = engine
                .decode(swapped(&engine.encode(format!("{before}{REAL}!"))))
                .unwrap();
            let inside = &decoded[before.len() + 1..][..REAL.len() - 2];
            assert_eq!(inside, &PLACEHOLDER.as_bytes()[1..REAL.len() - 1]);
        }
    }
    for encoded in [
        "real%2FMade%2BUp%3Dsecret%7E0123456789",
        "real%2fMade%2bUp%3dsecret%7e0123456789",
        r"real\/Made+Up=secret~0123456789",
        r"real/Made\u002BUp=secret~0123456789",
        r"real/Made+Up\u003dsecret~0123456789",
        &REAL.to_uppercase(),
    ] {
        assert!(swapped(encoded).starts_with(PLACEHOLDER), "{encoded}");
    }
    assert_eq!(swapped(&hex::encode(REAL)), hex::encode(PLACEHOLDER));
}

/// The scrubber holds back as much of a right guess as of a wrong one.
#[test]
fn held_back_tail_reveals_nothing() {
    let passed = |text: &str| {
        Scrubber::new(redactions())
            .feed(text.as_bytes(), false)
            .len()
    };
    assert_eq!(passed("data: real\n\n"), 12);
    assert_eq!(passed(r#"{"a":"real"}"#), 12);
    for len in 1..REAL.len() {
        assert_eq!(
            passed(&format!("is {}", &REAL[..len])),
            passed(&format!("is {}", "x".repeat(len)))
        );
    }
}

/// Both the old and the new value are swapped.
#[test]
fn rotation_during_a_stream() {
    let redactions = redactions();
    let mut scrubber = Scrubber::new(Arc::clone(&redactions));
    assert!(redactions.add("T", &format!("{REAL}-longer"), PLACEHOLDER));
    let got = [
        scrubber.feed(format!("{REAL} {REAL}").as_bytes(), false),
        scrubber.feed(b"-longer", true),
    ];
    assert_eq!(
        got.concat(),
        format!("{PLACEHOLDER} {PLACEHOLDER}PLACEHO").as_bytes()
    );
}

#[test]
fn rotation_keeps_recent_values() {
    let redactions = redactions();
    let earlier =
        (1..MAX_VALUES).map(|round| Replacement::new("T", &format!("rotated-{round}"), "x"));
    lock(&redactions.0).values.extend(earlier);
    assert!(!redactions.add("T", "one-too-many", PLACEHOLDER));
    assert!(redactions.add("T", REAL, PLACEHOLDER));
    assert!(redactions.add("OTHER", "another-secret", PLACEHOLDER));
    assert_eq!(redactions.apply_to_text(REAL), PLACEHOLDER);
}

#[tokio::test]
async fn compressed_body_is_scrubbed() {
    for seed in 0..50 {
        let random = &mut Rng::with_seed(seed);
        let sent = noisy_text(random, REAL);
        let (first, second) = sent.as_bytes().split_at(random.usize(..sent.len()));
        let members = [gzip(first), gzip(second)].concat();
        let got = response(
            ("content-encoding", "gzip"),
            &random_chunks(random, &members),
        )
        .await
        .unwrap()
        .concat();
        let plain = std::io::read_to_string(flate2::read::GzDecoder::new(&got[..])).unwrap();
        assert_eq!(plain, sent.replace(REAL, PLACEHOLDER), "seed {seed}");

        let mut zlib = Vec::new();
        flate2::read::ZlibEncoder::new(sent.as_bytes(), Compression::best())
            .read_to_end(&mut zlib)
            .unwrap();
        let got = response(
            ("content-encoding", "deflate"),
            &random_chunks(random, &zlib),
        )
        .await
        .unwrap()
        .concat();
        let plain = std::io::read_to_string(flate2::read::ZlibDecoder::new(&got[..])).unwrap();
        assert_eq!(plain, sent.replace(REAL, PLACEHOLDER), "seed {seed}");
    }
}

#[tokio::test]
async fn compression_bomb_is_chunked() {
    let frames = response(("content-encoding", "gzip"), &[&gzip(&vec![0; 8 << 20])])
        .await
        .unwrap();
    assert!(frames.len() >= 64, "{} frames", frames.len());
    let plain =
        std::io::read_to_string(flate2::read::GzDecoder::new(&frames.concat()[..])).unwrap();
    assert_eq!(plain.len(), 8 << 20);
}

#[tokio::test]
async fn unsearchable_body_fails() {
    let whole = gzip(REAL.as_bytes());
    let mut zlib = Vec::new();
    flate2::read::ZlibEncoder::new(REAL.as_bytes(), Compression::best())
        .read_to_end(&mut zlib)
        .unwrap();
    for (header, body) in [
        (("content-encoding", "br"), &b"anything"[..]),
        (("content-encoding", "gzip, gzip"), &gzip(&whole)),
        (("content-encoding", "gzip"), REAL.as_bytes()),
        (("content-encoding", "gzip"), &whole[..whole.len() - 1]),
        (("content-encoding", "deflate"), &zlib[..zlib.len() - 1]),
        (("content-encoding", "deflate"), &zlib[..zlib.len() / 2]),
        (("content-type", "application/grpc"), b"\x01\0\0\0\x01x"),
    ] {
        assert!(response(header, &[body]).await.is_err(), "{header:?}");
    }
}

#[tokio::test]
async fn grpc_message_is_not_held_back() {
    let message = |text: &str| {
        [
            &[0, 0, 0, 0, u8::try_from(text.len()).unwrap()],
            text.as_bytes(),
        ]
        .concat()
    };
    let sent = message(&format!("{REAL} rea"));
    for split in 1..sent.len() {
        let chunks = [&sent[..split], &sent[split..], &message("l")];
        let mut frames = response(("content-type", "application/grpc+proto"), &chunks)
            .await
            .unwrap();
        assert_eq!(frames.pop().unwrap(), message("l"));
        assert_eq!(frames.concat(), message(&format!("{PLACEHOLDER} rea")));
    }
}

/// Returns a WebSocket frame.
fn frame(flags: u8, payload: &[u8]) -> Vec<u8> {
    [
        &[flags, 127],
        &(payload.len() as u64).to_be_bytes()[..],
        payload,
    ]
    .concat()
}

/// Scrubs `frames`, and returns the messages and control frames that the guest gets, each with its
/// opcode.
async fn websocket(frames: &[u8]) -> std::io::Result<Vec<(u8, String)>> {
    let extension = (
        "sec-websocket-extensions".parse().unwrap(),
        "permessage-deflate; x".parse().unwrap(),
    );
    let mut out = Vec::new();
    let scrubber =
        WebSocketScrubber::new(&HeaderMap::from_iter([extension]), redactions()).unwrap();
    scrubber.forward_frames(frames, &mut out).await?;
    let mut rest = &out[..];
    let mut messages = Vec::new();
    let mut unfinished = (0, String::new());
    while let Some(&[flags, length]) = rest.split_off(..2) {
        let length = match length {
            126 => u16::from_be_bytes(rest.split_off(..2).unwrap().try_into().unwrap()).into(),
            short => usize::from(short),
        };
        let payload = str::from_utf8(rest.split_off(..length).unwrap()).unwrap();
        if flags & 0x08 != 0 {
            messages.push((flags & 0x7f, payload.to_owned()));
            continue;
        }
        unfinished = (unfinished.0 + (flags & 0x7f), unfinished.1 + payload);
        if flags & 0x80 != 0 {
            messages.push(std::mem::take(&mut unfinished));
        }
    }
    Ok(messages)
}

/// This holds for any fragmentation, with or without compression.
#[tokio::test]
async fn websocket_messages_are_scrubbed() {
    for seed in 0..50 {
        let random = &mut Rng::with_seed(seed);
        let mut deflater = Compress::new(Compression::default(), false);
        let mut frames = Vec::new();
        let mut expected = Vec::new();
        for _ in 0..4 {
            let sent =
                format!("{}!", noisy_text(random, REAL)).repeat(if seed == 0 { 1000 } else { 1 });
            let mut flags = 1;
            let mut payload = sent.clone().into_bytes();
            if random.bool() {
                flags = 0x41;
                payload = Vec::with_capacity(sent.len() + 64);
                deflater
                    .compress_vec(sent.as_bytes(), &mut payload, FlushCompress::Sync)
                    .unwrap();
                payload.truncate(payload.len() - 4);
            }
            let chunks = if seed == 0 {
                vec![&payload[..]]
            } else {
                random_chunks(random, &payload)
            };
            for chunk in chunks {
                frames.extend(frame(std::mem::take(&mut flags), chunk));
            }
            frames.extend([frame(0x89, REAL.as_bytes()), frame(0x80, b"")].concat());
            expected.extend([
                (9, PLACEHOLDER.to_owned()),
                (1, sent.replace(REAL, PLACEHOLDER)),
            ]);
        }
        assert!(websocket(&frames).await.unwrap() == expected, "seed {seed}");
    }
}

#[tokio::test]
async fn unsearchable_frames_fail() {
    for frames in [
        b"\x81\x81mask!".to_vec(),
        frame(0xa1, b"reserved"),
        frame(0xc9, b"x"),
        frame(0xc1, b"\xff\xff"),
    ] {
        assert!(
            websocket(&frames).await.is_err(),
            "{}",
            frames.escape_ascii()
        );
    }
}

#[test]
fn probing_matches_full_search() {
    let mut rng = fastrand::Rng::with_seed(7);
    for _ in 0..5000 {
        let mut word = || {
            (0..rng.usize(8..14))
                .map(|_| b"ab"[rng.usize(..2)])
                .collect::<Vec<u8>>()
        };
        let values = [word(), word()];
        let patterns =
            super::Patterns::new(values.iter().map(|value| (value.clone(), b"x".to_vec())));
        let mut text = Vec::new();
        for _ in 0..rng.usize(..12) {
            let chunk: &[u8] = [
                &b" "[..],
                b"\xff\n ",
                b"a",
                b"abba",
                &values[0],
                &values[1][1..],
                &values[1],
            ][rng.usize(..7)];
            text.extend_from_slice(chunk);
        }
        let matcher = patterns.matcher.as_ref().unwrap();
        for from in 0..=text.len() {
            let everywhere = matcher.find(aho_corasick::Input::new(&text).range(from..));
            assert_eq!(patterns.find(matcher, &text, from), everywhere);
        }
    }
}
