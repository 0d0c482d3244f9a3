use super::*;
use crate::Open;

#[test]
fn a_message_is_read_back_as_it_was_written() {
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

#[test]
fn the_greeting_keeps_its_encoding_so_that_any_version_can_be_told() {
    assert_eq!(
        encode(&Open::Control { version: 7 }).unwrap(),
        [2, 0, 0, 0, 0, 7]
    );
}

#[test]
fn an_overlong_message_is_refused_from_its_header_alone() {
    let error = read::<Open>([0xff; 4].as_slice(), MAX_GUEST_MESSAGE).unwrap_err();
    assert!(error.to_string().contains("over the limit"), "{error}");
}

#[test]
fn every_truncation_of_a_message_is_an_error() {
    let bytes = encode(&Open::Egress {
        host: "example.com".into(),
        port: 443,
    })
    .unwrap();
    for end in 4..bytes.len() {
        assert!(decode::<Open>(&bytes[4..end]).is_err(), "{end} bytes");
    }
}
