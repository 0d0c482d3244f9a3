//! Past a limit the guest is refused, and the proxy goes on.

use belljar_proxy::audit::{Decision, Kind};
use http_body_util::BodyExt;

use crate::mock::{Mock, channel};
use crate::protocols::echo;
use crate::rig::{Rig, Wire, request};

const ALLOW: &str = r#"network.allow = ["api.test", "api.test:5432"]"#;

#[tokio::test]
async fn a_connection_past_the_limit_is_closed_and_the_others_go_on() {
    let mock = Mock::ok();
    let rig = Rig::with(ALLOW, mock.port, |config| config.limits.connections = 1).await;
    let mut first = rig.connect(Wire::Http1, "api.test").await;
    assert_eq!(rig.raw("api.test", 80, "GET / HTTP/1.1\r\n\r\n").await, "");
    assert_eq!(rig.records()[0].kind, Kind::Limit);
    first
        .fetch(request("GET", "/", &[]))
        .await
        .expect(200, "ok");
}

#[tokio::test]
async fn streams_cannot_multiply_the_connections_to_servers() {
    let mock = Mock::offering(&["http/1.1"], echo);
    let rig = Rig::with(ALLOW, mock.port, |config| config.limits.connections = 1).await;
    let mut guest = rig.connect(Wire::Http2, "api.test").await;
    let (_unfinished, body) = channel();
    let _first = guest.send(request("POST", "/", &[]).map(|_| body)).await;
    guest
        .fetch(request("GET", "/", &[]))
        .await
        .expect(503, "1 connections to servers");
}

#[tokio::test]
async fn a_request_counts_until_its_response_has_ended() {
    let mock = Mock::http(echo);
    let rig = Rig::with(ALLOW, mock.port, |config| config.limits.requests = 1).await;
    let mut guest = rig.connect(Wire::Http2, "api.test").await;
    let (upload, body) = channel();
    let first = guest.send(request("POST", "/", &[]).map(|_| body)).await;
    guest
        .fetch(request("GET", "/", &[]))
        .await
        .expect(503, "1 requests");
    drop(upload);
    first.into_body().collect().await.unwrap();
    guest.fetch(request("GET", "/", &[])).await.expect(200, "");
}

#[tokio::test]
async fn headers_past_the_limit_get_a_431() {
    let mock = Mock::ok();
    let rig = Rig::new(ALLOW, mock.port).await;
    for (headers, status) in [
        (format!("a: {}\r\n", "x".repeat(60_000)), "200"),
        (format!("a: {}\r\n", "x".repeat(70_000)), "431"),
        ("a: x\r\n".repeat(300), "431"),
    ] {
        let reply = rig
            .raw("api.test", 80, &format!("GET / HTTP/1.1\r\n{headers}\r\n"))
            .await;
        assert!(reply.starts_with(&format!("HTTP/1.1 {status}")), "{reply}");
    }
    assert_eq!(mock.seen().len(), 1);
}

#[tokio::test]
async fn a_refusal_quotes_little_of_the_guest() {
    let rig = Rig::new(ALLOW, Mock::ok().port).await;
    let reply = rig
        .raw(
            "api.test",
            80,
            &format!("GET / HTTP/1.1\r\nHost: {}\r\n\r\n", "é".repeat(30_000)),
        )
        .await;
    assert!(
        reply.contains("another host") && reply.len() < 2000,
        "{} bytes",
        reply.len()
    );
}

#[tokio::test]
async fn what_does_not_fit_in_the_log_is_refused() {
    let mock = Mock::ok();
    let rig = Rig::with(ALLOW, mock.port, |config| config.limits.audit_bytes = 2000).await;
    let mut live = rig.proxy.subscribe();
    let mut guest = rig.connect(Wire::Http1, "api.test").await;
    for _ in 0..30 {
        guest.fetch(request("GET", "/", &[])).await;
    }
    guest
        .fetch(request("GET", "/", &[]))
        .await
        .expect(503, "the audit log has reached its limit");
    assert_eq!(rig.raw("api.test", 5432, "\0").await, "");

    let allowed = rig
        .records()
        .iter()
        .filter(|record| record.decision == Decision::Allow)
        .count();
    assert!(allowed > 0);
    assert_eq!((mock.seen().len(), mock.connections()), (allowed, 1));
    assert!(
        std::fs::metadata(rig.dir.path().join("audit"))
            .unwrap()
            .len()
            <= 2000
    );
    assert!(std::iter::from_fn(|| live.try_recv().ok()).any(|record| record.notice().is_some()));
}
