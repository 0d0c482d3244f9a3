use super::*;
use crate::Open;

#[test]
fn message_round_trip() {
    let open = Open::Egress {
        host: "example.com".into(),
        port: 443,
    };
    let bytes = encode(&open).unwrap();
    assert_eq!(
        read::<Open>(bytes.as_slice(), MAX_GUEST_MESSAGE).unwrap(),
        open
    );
}

/// The host must be able to read the version of any guest agent, older or newer.
#[test]
fn control_encoding_is_stable() {
    assert_eq!(
        encode(&Open::Control { version: 7 }).unwrap(),
        [2, 0, 0, 0, 0, 7]
    );
}

/// The header alone is enough to refuse the message.
#[test]
fn oversized_message_is_refused() {
    let error = read::<Open>([0xff; 4].as_slice(), MAX_GUEST_MESSAGE).unwrap_err();
    assert!(error.to_string().contains("over the limit"), "{error}");
}

#[test]
fn truncated_message_is_an_error() {
    let bytes = encode(&Open::Egress {
        host: "example.com".into(),
        port: 443,
    })
    .unwrap();
    for end in 4..bytes.len() {
        assert!(decode::<Open>(&bytes[4..end]).is_err(), "{end} bytes");
    }
}
