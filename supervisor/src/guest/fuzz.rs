//! A fuzzing harness for the guest agent's protocol: connections, answers, streams and copied
//! trees.

#![expect(clippy::unwrap_used, reason = "a harness reports by panicking")]

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use arbitrary::{Result, Unstructured};
use belljar_protocol::{frame, tree};
use tokio::io::AsyncReadExt;

use super::{Exchange, Outbound, Stream, post_mortem};

/// Feeds the host frames with arbitrary contents, as if from the guest agent, and panics if the
/// host mishandles them. One frame in 16 lacks its header.
pub fn agent(input: &mut Unstructured<'_>) -> Result<()> {
    let mut wire = Vec::new();
    while !input.is_empty() && wire.len() < 32 << 10 {
        let len = input.int_in_range(0..=15)?.min(input.len());
        let body = input.bytes(len)?;
        if input.int_in_range(0..=15)? != 15 {
            wire.extend(frame::header(len).unwrap());
        }
        wire.extend(body);
    }

    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    runtime.unwrap().block_on(read_as_connections(&wire));
    receive_tree(&wire);
    let explained = post_mortem::explain("it died", &String::from_utf8_lossy(&wire));
    assert!(
        !explained
            .message
            .contains(|c: char| c.is_control() && c != '\n')
    );
    Ok(())
}

/// Reads `wire` as a new connection, as answers, and as a stream.
async fn read_as_connections(wire: &[u8]) {
    let connection = || {
        let (mut guest, host) = UnixStream::pair().unwrap();
        guest.write_all(wire).unwrap();
        host.set_nonblocking(true).unwrap();
        tokio::net::UnixStream::from_std(host).unwrap()
    };
    let (exchange, _control) = Exchange::new(Arc::new(|outbound, _| {
        let (Outbound::Connection { host: name, .. } | Outbound::Lookup { name, .. }) = outbound;
        assert!(name.len() <= frame::MAX_GUEST_MESSAGE);
    }));
    let _expected = (
        exchange.expect_answer(),
        exchange.expect_stream(),
        exchange.expect_connections(),
    );
    // Most inputs are refused. Only a panic is a finding.
    let _ = exchange.route(connection()).await;
    exchange.read_answers(wire).await;

    let mut received = Vec::new();
    let is_complete = Stream::new(connection())
        .read_to_end(&mut received)
        .await
        .is_ok();
    assert!(received.len() <= wire.len());
    assert!(!is_complete || wire.windows(4).any(|header| header == frame::END));
}

/// Checks that a copied tree arrives complete or not at all, and only under the name it was given.
fn receive_tree(mut wire: &[u8]) {
    let top = tempfile::tempdir().unwrap();
    let inner = top.path().join("inner");
    fs::create_dir(&inner).unwrap();
    let received = tree::receive(
        &mut wire,
        File::open(&inner).unwrap().as_fd(),
        "a".as_ref(),
        None,
    );
    let count = |dir| fs::read_dir(dir).unwrap().count();
    assert_eq!(count(top.path()), 1);
    assert_eq!(count(&inner), usize::from(received.is_ok()));
}
