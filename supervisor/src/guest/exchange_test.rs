use tokio::io::AsyncWriteExt;

use super::*;

fn exchange() -> (Exchange, oneshot::Receiver<UnixStream>) {
    Exchange::new(Arc::new(|_, _, _| {}))
}

async fn admits(exchange: &Exchange, open: Open) -> bool {
    let (mut guest, host) = UnixStream::pair().unwrap();
    guest
        .write_all(&frame::encode(&open).unwrap())
        .await
        .unwrap();
    exchange.admit(host).await.is_some()
}

#[tokio::test]
async fn only_the_first_control_connection_of_our_version_is_taken() {
    let (exchange, _control) = exchange();
    assert!(
        !admits(
            &exchange,
            Open::Control {
                version: VERSION + 1
            }
        )
        .await
    );
    assert!(admits(&exchange, Open::Control { version: VERSION }).await);
    assert!(!admits(&exchange, Open::Control { version: VERSION }).await);
}

#[tokio::test]
async fn a_stream_is_taken_once_and_only_if_the_host_asked_for_it() {
    let (exchange, _control) = exchange();
    let (id, _stream) = exchange.expect_stream();
    assert!(!admits(&exchange, Open::Stream(Id(99))).await);
    assert!(!admits(&exchange, Open::Accepted(id)).await);
    assert!(admits(&exchange, Open::Stream(id)).await);
    assert!(!admits(&exchange, Open::Stream(id)).await);
}

#[tokio::test]
async fn an_overlong_answer_ends_the_control_connection() {
    let (exchange, _control) = exchange();
    let (id, answer) = exchange.expect_answer();
    let wire = [
        (Id(99), Outcome::Done),
        (id, Outcome::Failed("x".repeat(frame::MAX_GUEST_MESSAGE))),
    ]
    .map(|(id, outcome)| frame::encode(&Answer { id, outcome }).unwrap())
    .concat();
    assert_eq!(
        exchange.take_answers(wire.as_slice()).await.kind(),
        io::ErrorKind::InvalidData
    );
    assert!(answer.is_empty());
}

#[test]
fn calls_that_the_guest_never_answers_do_not_pile_up() {
    let (exchange, _control) = exchange();
    for _ in 0..10_000 {
        drop(exchange.expect_answer());
    }
    assert!(exchange.expected().answers.len() < 100);
}

#[tokio::test]
async fn connections_that_a_listener_does_not_take_wait_only_up_to_the_limit() {
    let (exchange, _control) = exchange();
    let (id, _never_read) = exchange.expect_connections();
    let _others = exchange
        .waiting
        .try_acquire_many(u32::try_from(MOST_WAITING).unwrap() - 1);
    assert!(admits(&exchange, Open::Accepted(id)).await);
    tokio::select! {
        biased;
        _ = admits(&exchange, Open::Accepted(id)) => panic!("it did not wait"),
        admitted = async {
            while exchange.waiting.available_permits() > 0 {
                tokio::task::yield_now().await;
            }
            admits(&exchange, Open::Accepted(id)).await
        } => assert!(!admitted),
    }
}
