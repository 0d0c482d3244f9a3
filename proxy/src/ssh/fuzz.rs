//! A fuzzing harness for the ssh agent's requests.

#![allow(clippy::panic)]

use super::wire::Request;

/// Parses `message`, and checks that a fuzzer's bytes never pass as a server's signature.
pub fn ssh_request(message: &[u8]) {
    if let Some(Request::Bind(bind)) = Request::parse(message) {
        assert!(!bind.is_signed_by_host());
    }
}
