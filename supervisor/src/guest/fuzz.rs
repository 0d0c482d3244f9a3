//! A fuzzing harness for the agent's protocol: connections, answers, streams and copied trees.

#![expect(clippy::unwrap_used, reason = "a harness reports by panicking")]

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use arbitrary::{Result, Unstructured};
use belljar_protocol::{frame, tree};
use tokio::io::AsyncReadExt;

use super::{Exchange, Stream, post_mortem};

/// Frames with any contents, and now and then a wrong length.
pub fn agent(input: &mut Unstructured<'_>) -> Result<()> {
    let mut wire = Vec::new();
    while !input.is_empty() && wire.len() < 32 << 10 {
        let len = input.int_in_range(0..=15)?.min(input.len());
        let body = input.bytes(len)?;
        match input.int_in_range(0..=15)? {
            15 => {}
            _ => wire.extend(frame::header(len).unwrap()),
        }
        wire.extend(body);
    }
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    runtime.unwrap().block_on(converse(&wire));
    receive_a_tree(&wire);
    let explained = post_mortem::explain("it died", &String::from_utf8_lossy(&wire));
    assert!(
        !explained
            .message
            .contains(|c: char| c.is_control() && c != '\n')
    );
    Ok(())
}

async fn converse(wire: &[u8]) {
    let connection = || {
        let (mut guest, host) = UnixStream::pair().unwrap();
        guest.write_all(wire).unwrap();
        host.set_nonblocking(true).unwrap();
        tokio::net::UnixStream::from_std(host).unwrap()
    };
    let (exchange, _control) = Exchange::new(Arc::new(|host: String, _, _| {
        assert!(host.len() <= frame::MAX_GUEST_MESSAGE);
    }));
    let _expected = (
        exchange.expect_answer(),
        exchange.expect_stream(),
        exchange.expect_connections(),
    );
    exchange.admit(connection()).await;
    exchange.take_answers(wire).await;

    let mut carried = Vec::new();
    let is_whole = Stream::new(connection())
        .read_to_end(&mut carried)
        .await
        .is_ok();
    assert!(carried.len() <= wire.len());
    assert!(!is_whole || wire.windows(4).any(|header| header == frame::END));
}

/// It arrives whole or not at all, and under its one name.
fn receive_a_tree(mut wire: &[u8]) {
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
    assert_eq!(
        (count(top.path()), count(&inner)),
        (1, received.is_ok().into())
    );
}
