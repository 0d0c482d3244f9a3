//! Seeded property tests: however a response is cut up or packed, no real value gets through.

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

/// Noise with whole values and near misses in it.
fn text(random: &mut Rng, real: &str) -> String {
    let part = |_| match random.u8(..3) {
        0 => real.to_owned(),
        1 => real[..random.usize(..real.len())].to_owned(),
        _ => (0..random.usize(..40))
            .map(|_| random.char('x'..='z'))
            .collect(),
    };
    (0..12).map(part).collect()
}

fn cut<'a>(random: &mut Rng, mut bytes: &'a [u8]) -> Vec<&'a [u8]> {
    let next = || {
        bytes
            .split_off(..random.usize(1..50).min(bytes.len()))
            .filter(|piece| !piece.is_empty())
    };
    std::iter::from_fn(next).collect()
}

fn stream(redactions: &Arc<Redactions>, pieces: &[&[u8]]) -> String {
    let mut scrubber = Scrubber::new(Arc::clone(redactions));
    let mut out: Vec<u8> = pieces
        .iter()
        .flat_map(|piece| scrubber.feed(piece, false))
        .collect();
    out.extend(scrubber.feed(&[], true));
    String::from_utf8(out).unwrap()
}

async fn response(header: (&str, &str), pieces: &[&[u8]]) -> Result<Vec<Bytes>, BoxError> {
    let (mut sender, body) = Channel::<Bytes, BoxError>::new(pieces.len());
    for piece in pieces {
        sender.send_data(Bytes::copy_from_slice(piece)).await?;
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
fn a_value_split_at_any_two_offsets_is_swapped() {
    let redactions = redactions();
    let sent = format!("re{REAL}{REAL}re");
    let bytes = sent.as_bytes();
    for first in 0..=bytes.len() {
        for second in first..=bytes.len() {
            let pieces = [&bytes[..first], &bytes[first..second], &bytes[second..]];
            assert_eq!(
                stream(&redactions, &pieces),
                sent.replace(REAL, PLACEHOLDER)
            );
        }
    }
}

#[test]
fn any_value_in_any_pieces_is_swapped_and_nothing_else_changes() {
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
        let sent = text(random, &real);
        let got = stream(&redactions, &cut(random, sent.as_bytes()));
        assert_eq!(got, sent.replace(&real, &placeholder), "seed {seed}");
    }
}

#[test]
fn encoded_values_are_swapped_too() {
    let redactions = redactions();
    let swapped = |text: &str| stream(&redactions, &cut(&mut Rng::with_seed(0), text.as_bytes()));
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

#[test]
fn what_is_held_back_does_not_tell_a_right_guess_from_a_wrong_one() {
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

#[test]
fn a_value_that_rotates_mid_stream_is_swapped_and_so_is_the_old_one() {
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
fn rotation_cannot_push_a_recent_value_out() {
    let redactions = redactions();
    let earlier = (1..MAX_VALUES).map(|round| Swap::new("T", &format!("rotated-{round}"), "x"));
    lock(&redactions.0).values.extend(earlier);
    assert!(!redactions.add("T", "one-too-many", PLACEHOLDER));
    assert!(redactions.add("T", REAL, PLACEHOLDER));
    assert!(redactions.add("OTHER", "another-secret", PLACEHOLDER));
    assert_eq!(redactions.apply_to_text(REAL), PLACEHOLDER);
}

#[tokio::test]
async fn a_compressed_body_in_any_pieces_is_swapped() {
    for seed in 0..50 {
        let random = &mut Rng::with_seed(seed);
        let sent = text(random, REAL);
        let (first, second) = sent.as_bytes().split_at(random.usize(..sent.len()));
        let members = [gzip(first), gzip(second)].concat();
        let got = response(("content-encoding", "gzip"), &cut(random, &members))
            .await
            .unwrap()
            .concat();
        let plain = std::io::read_to_string(flate2::read::GzDecoder::new(&got[..])).unwrap();
        assert_eq!(plain, sent.replace(REAL, PLACEHOLDER), "seed {seed}");

        let mut zlib = Vec::new();
        flate2::read::ZlibEncoder::new(sent.as_bytes(), Compression::best())
            .read_to_end(&mut zlib)
            .unwrap();
        let got = response(("content-encoding", "deflate"), &cut(random, &zlib))
            .await
            .unwrap()
            .concat();
        let plain = std::io::read_to_string(flate2::read::ZlibDecoder::new(&got[..])).unwrap();
        assert_eq!(plain, sent.replace(REAL, PLACEHOLDER), "seed {seed}");
    }
}

#[tokio::test]
async fn a_compression_bomb_is_unpacked_in_small_steps() {
    let frames = response(("content-encoding", "gzip"), &[&gzip(&vec![0; 8 << 20])])
        .await
        .unwrap();
    assert!(frames.len() >= 64, "{} frames", frames.len());
    let plain =
        std::io::read_to_string(flate2::read::GzDecoder::new(&frames.concat()[..])).unwrap();
    assert_eq!(plain.len(), 8 << 20);
}

#[tokio::test]
async fn what_cannot_be_searched_fails() {
    let whole = gzip(REAL.as_bytes());
    for (header, body) in [
        (("content-encoding", "br"), &b"anything"[..]),
        (("content-encoding", "gzip, gzip"), &gzip(&whole)),
        (("content-encoding", "gzip"), REAL.as_bytes()),
        (("content-encoding", "gzip"), &whole[..whole.len() - 1]),
        (("content-type", "application/grpc"), b"\x01\0\0\0\x01x"),
    ] {
        assert!(response(header, &[body]).await.is_err(), "{header:?}");
    }
}

#[tokio::test]
async fn a_grpc_message_is_swapped_and_none_of_it_is_held_back() {
    let message = |text: &str| {
        [
            &[0, 0, 0, 0, u8::try_from(text.len()).unwrap()],
            text.as_bytes(),
        ]
        .concat()
    };
    let sent = message(&format!("{REAL} rea"));
    for split in 1..sent.len() {
        let pieces = [&sent[..split], &sent[split..], &message("l")];
        let mut frames = response(("content-type", "application/grpc+proto"), &pieces)
            .await
            .unwrap();
        assert_eq!(frames.pop().unwrap(), message("l"));
        assert_eq!(frames.concat(), message(&format!("{PLACEHOLDER} rea")));
    }
}

fn frame(flags: u8, payload: &[u8]) -> Vec<u8> {
    [
        &[flags, 127],
        &(payload.len() as u64).to_be_bytes()[..],
        payload,
    ]
    .concat()
}

/// The messages and control frames that the guest gets for `frames`, each with its opcode.
async fn websocket(frames: &[u8]) -> std::io::Result<Vec<(u8, String)>> {
    let extension = (
        "sec-websocket-extensions".parse().unwrap(),
        "permessage-deflate; x".parse().unwrap(),
    );
    let mut out = Vec::new();
    let scrubber =
        WebSocketScrubber::new(&HeaderMap::from_iter([extension]), redactions()).unwrap();
    scrubber.pump(frames, &mut out).await?;
    let (mut rest, mut messages, mut open) = (&out[..], Vec::new(), (0, String::new()));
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
        open = (open.0 + (flags & 0x7f), open.1 + payload);
        messages.extend((flags & 0x80 != 0).then(|| std::mem::take(&mut open)));
    }
    Ok(messages)
}

#[tokio::test]
async fn websocket_messages_in_any_fragments_are_swapped_compressed_or_not() {
    for seed in 0..50 {
        let random = &mut Rng::with_seed(seed);
        let mut deflater = Compress::new(Compression::default(), false);
        let (mut frames, mut expected) = (Vec::new(), Vec::new());
        for _ in 0..4 {
            let sent = format!("{}!", text(random, REAL)).repeat(if seed == 0 { 1000 } else { 1 });
            let (mut flags, mut payload) = (1, sent.clone().into_bytes());
            if random.bool() {
                (flags, payload) = (0x41, Vec::with_capacity(sent.len() + 64));
                deflater
                    .compress_vec(sent.as_bytes(), &mut payload, FlushCompress::Sync)
                    .unwrap();
                payload.truncate(payload.len() - 4);
            }
            let pieces = if seed == 0 {
                vec![&payload[..]]
            } else {
                cut(random, &payload)
            };
            for piece in pieces {
                frames.extend(frame(std::mem::take(&mut flags), piece));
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
async fn websocket_frames_that_cannot_be_searched_end_the_connection() {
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
fn skipping_short_words_finds_all_that_a_search_of_every_byte_does() {
    let mut rng = fastrand::Rng::with_seed(7);
    for _ in 0..5000 {
        let mut word = || {
            (0..rng.usize(8..14))
                .map(|_| b"ab"[rng.usize(..2)])
                .collect::<Vec<u8>>()
        };
        let values = [word(), word()];
        let needles =
            super::Needles::new(values.iter().map(|value| (value.clone(), b"x".to_vec())));
        let mut text = Vec::new();
        for _ in 0..rng.usize(..12) {
            let piece: &[u8] = [
                &b" "[..],
                b"\xff\n ",
                b"a",
                b"abba",
                &values[0],
                &values[1][1..],
                &values[1],
            ][rng.usize(..7)];
            text.extend_from_slice(piece);
        }
        let matcher = needles.matcher.as_ref().unwrap();
        for from in 0..=text.len() {
            let everywhere = matcher.find(aho_corasick::Input::new(&text).range(from..));
            assert_eq!(needles.find(matcher, &text, from), everywhere);
        }
    }
}
