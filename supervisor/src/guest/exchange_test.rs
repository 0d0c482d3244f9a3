use tokio::io::AsyncWriteExt;

use super::*;

fn exchange() -> (Exchange, oneshot::Receiver<UnixStream>) {
    Exchange::new(Arc::new(|_, _| {}))
}

/// Opens a connection with `open`, and returns whether the exchange accepts it.
async fn is_accepted(exchange: &Exchange, open: Open) -> bool {
    let (mut guest, host) = UnixStream::pair().unwrap();
    guest
        .write_all(&frame::encode(&open).unwrap())
        .await
        .unwrap();
    exchange.route(host).await.is_ok()
}

/// Only the first control connection with the host's version is accepted.
#[tokio::test]
async fn one_control_connection() {
    let (exchange, _control) = exchange();
    let version = VERSION + 1;
    assert!(!is_accepted(&exchange, Open::Control { version }).await);
    assert!(is_accepted(&exchange, Open::Control { version: VERSION }).await);
    assert!(!is_accepted(&exchange, Open::Control { version: VERSION }).await);
}

/// A stream is accepted once, and only if the host asked for it.
#[tokio::test]
async fn only_expected_streams() {
    let (exchange, _control) = exchange();
    let (id, _stream) = exchange.expect_stream();
    assert!(!is_accepted(&exchange, Open::Stream(Id(99))).await);
    assert!(!is_accepted(&exchange, Open::Accepted(id)).await);
    assert!(is_accepted(&exchange, Open::Stream(id)).await);
    assert!(!is_accepted(&exchange, Open::Stream(id)).await);
}

#[tokio::test]
async fn oversized_answer_is_fatal() {
    let (exchange, _control) = exchange();
    let (id, answer) = exchange.expect_answer();
    let wire = [
        (Id(99), Outcome::Done),
        (id, Outcome::Failed("x".repeat(frame::MAX_GUEST_MESSAGE))),
    ]
    .map(|(id, outcome)| frame::encode(&Answer { id, outcome }).unwrap())
    .concat();
    assert_eq!(
        exchange.read_answers(wire.as_slice()).await.kind(),
        io::ErrorKind::InvalidData
    );
    assert!(answer.is_empty());
}

#[test]
fn abandoned_calls_are_removed() {
    let (exchange, _control) = exchange();
    for _ in 0..10_000 {
        drop(exchange.expect_answer());
    }
    assert!(exchange.lock_expected().answers.len() < 100);
}

/// Connections that a listener does not take can wait only up to the limit.
#[tokio::test]
async fn waiting_connection_limit() {
    let (exchange, _control) = exchange();
    let (id, _never_read) = exchange.expect_connections();
    let _others = exchange
        .waiting_permits
        .try_acquire_many(u32::try_from(MAX_WAITING_CONNECTIONS).unwrap() - 1);
    assert!(is_accepted(&exchange, Open::Accepted(id)).await);
    tokio::select! {
        biased;
        _ = is_accepted(&exchange, Open::Accepted(id)) => panic!("it did not wait"),
        accepted = async {
            while exchange.waiting_permits.available_permits() > 0 {
                tokio::task::yield_now().await;
            }
            is_accepted(&exchange, Open::Accepted(id)).await
        } => assert!(!accepted),
    }
}
