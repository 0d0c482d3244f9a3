//! The proxy refuses whatever exceeds a limit, and keeps running.

use belljar_proxy::audit::{Decision, Kind};
use http_body_util::BodyExt;

use crate::mock::{Mock, channel};
use crate::protocols::echo;
use crate::rig::{Rig, Wire, request};

const ALLOW: &str = r#"network.allow = ["api.test", "api.test:5432"]"#;

/// The extra connection is closed, and the others keep working.
#[tokio::test]
async fn guest_connection_limit() {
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

/// HTTP/2 streams cannot open more connections to servers than the limit.
#[tokio::test]
async fn server_connection_limit() {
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

/// A request counts until its response has ended.
#[tokio::test]
async fn request_limit() {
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
async fn oversized_headers_get_431() {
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
async fn refusal_text_is_truncated() {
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
async fn full_audit_log_refuses_traffic() {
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
