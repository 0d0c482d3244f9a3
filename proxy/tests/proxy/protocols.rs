//! Allowed traffic passes unchanged, whatever its protocol.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use belljar_proxy::audit::Kind;
use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::{HeaderMap, Request, Response, Version};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::mock::{Body, Mock, channel, full, maybe_tls};
use crate::rig::{Rig, Wire, request};

const ALLOW: &str = r#"network.allow = ["api.test", "api.test:5432"]"#;

/// Sends the request's body back as it arrives, trailers too.
pub async fn echo(request: Request<Incoming>) -> Response<Body> {
    Response::new(
        request
            .into_body()
            .map_err(|error| panic!("{error}"))
            .boxed_unsync(),
    )
}

/// Switches protocols, and then sends back whatever it gets.
pub async fn echo_after_upgrade(mut request: Request<Incoming>) -> Response<Body> {
    let Some(protocol) = request.headers().get("upgrade").cloned() else {
        return Response::new(full("not upgraded"));
    };
    let upgraded = hyper::upgrade::on(&mut request);
    tokio::spawn(async {
        let (mut from, mut to) = tokio::io::split(TokioIo::new(upgraded.await.unwrap()));
        // The copy fails when the test drops its end.
        let _ = tokio::io::copy(&mut from, &mut to).await;
    });
    let response = Response::builder()
        .status(101)
        .header("connection", "upgrade");
    response.header("upgrade", protocol).body(full("")).unwrap()
}

pub async fn next_chunk(body: &mut Incoming) -> Bytes {
    body.frame().await.unwrap().unwrap().into_data().unwrap()
}

/// The server also gets HTTP/2, and trailers arrive.
#[tokio::test]
async fn http2_streams_both_ways() {
    let mock = Mock::http(echo);
    let rig = Rig::new(ALLOW, mock.port).await;
    for wire in [Wire::Http2, Wire::PlainHttp2] {
        let (mut upload, body) = channel();
        let mut guest = rig.connect(wire, "api.test").await;
        let call = request("POST", "/call", &[("te", "trailers")]).map(|_| body);
        let mut download = guest.send(call).await.into_body();
        for message in ["ping", "pong"] {
            upload.send_data(message.into()).await.unwrap();
            assert_eq!(next_chunk(&mut download).await, message);
        }
        let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 7.into())]);
        upload.send_trailers(trailers.clone()).await.unwrap();
        assert_eq!(
            download.collect().await.unwrap().trailers(),
            Some(&trailers)
        );
    }
    for seen in mock.seen() {
        assert_eq!(seen.version, Version::HTTP_2);
        assert_eq!(seen.headers["te"], "trailers");
    }
}

#[tokio::test]
async fn http1_trailers_arrive() {
    let mock = canned(
        "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\nTrailer: sum\r\n\r\n1\r\na\r\n0\r\nsum: 9\r\n\r\n",
    );
    let rig = Rig::new(ALLOW, mock.port).await;
    let reply = rig
        .fetch("api.test", request("GET", "/", &[("te", "trailers")]))
        .await;
    assert_eq!(reply.trailers["sum"], "9");
}

#[tokio::test]
async fn http2_client_to_http1_server() {
    let mock = Mock::offering(&["http/1.1"], echo);
    let rig = Rig::new(ALLOW, mock.port).await;
    let mut guest = rig.connect(Wire::Http2, "api.test").await;
    let (_unfinished, body) = channel();
    let _slow = guest.send(request("POST", "/", &[]).map(|_| body)).await;
    let post = request("POST", "/", &[("cookie", "a=1"), ("cookie", "b=2")]).map(|_| full("hello"));
    guest.fetch(post).await.expect(200, "hello");
    let seen = &mock.seen()[1];
    assert_eq!(seen.version, Version::HTTP_11);
    assert_eq!(seen.headers["host"], "api.test");
    assert_eq!(seen.headers["cookie"], "a=1; b=2");
}

#[tokio::test]
async fn large_bodies_arrive_whole() {
    let mut random = fastrand::Rng::with_seed(1);
    let sent: Bytes = std::iter::repeat_with(|| random.u8(..))
        .take(5 << 20)
        .collect();
    let mock = Mock::http(echo);
    let rig = Rig::new(ALLOW, mock.port).await;
    for wire in Wire::ALL {
        let put = request("PUT", "/", &[]).map(|_| full(sent.clone()));
        assert!(
            rig.connect(wire, "api.test").await.fetch(put).await.bytes == sent,
            "{wire:?}"
        );
    }
}

/// Each event arrives at once, and the stream survives a long silence.
#[tokio::test]
async fn server_sent_events() {
    for wire in Wire::ALL {
        let (mut events, body) = channel();
        let body = Arc::new(Mutex::new(Some(body)));
        let mock = Mock::http(move |_| {
            std::future::ready(Response::new(body.lock().unwrap().take().unwrap()))
        });
        let rig = Rig::new(ALLOW, mock.port).await;
        let mut guest = rig.connect(wire, "api.test").await;
        let mut stream = guest.send(request("GET", "/", &[])).await.into_body();
        for event in ["data: 1\n\n", "data: 2\n\n"] {
            events.send_data(event.into()).await.unwrap();
            assert_eq!(next_chunk(&mut stream).await, event);
            tokio::time::pause();
            tokio::time::sleep(Duration::from_hours(1)).await;
            tokio::time::resume();
        }
    }
}

#[tokio::test]
async fn websocket_carries_both_ways() {
    let mock = Mock::http(echo_after_upgrade);
    let rig = Rig::new(ALLOW, mock.port).await;
    for wire in [Wire::Http1, Wire::PlainHttp1] {
        let offer = request(
            "GET",
            "/",
            &[
                ("connection", "keep-alive, Upgrade"),
                ("upgrade", "websocket"),
            ],
        );
        let response = rig.connect(wire, "api.test").await.send(offer).await;
        let mut socket = TokioIo::new(hyper::upgrade::on(response).await.unwrap());
        socket.write_u32(0xbe11).await.unwrap();
        assert_eq!(socket.read_u32().await.unwrap(), 0xbe11);
    }
}

#[tokio::test]
async fn h2c_upgrade_is_dropped() {
    let mock = Mock::http(echo_after_upgrade);
    let rig = Rig::new(ALLOW, mock.port).await;
    for offer in ["h2c", "websocket, h2c"] {
        let offer = request("GET", "/", &[("connection", "Upgrade"), ("upgrade", offer)]);
        rig.fetch("api.test", offer)
            .await
            .expect(200, "not upgraded");
    }
}

/// The server may speak first, and may reply after the guest's half-close.
#[tokio::test]
async fn raw_port_greeting_and_half_close() {
    let mock = Mock::raw(|mut stream| async move {
        stream.write_all(b"!").await.unwrap();
        let mut asked = Vec::new();
        stream.read_to_end(&mut asked).await.unwrap();
        stream.write_all(&asked.repeat(100_000)).await.unwrap();
    });
    let rig = Rig::new(ALLOW, mock.port).await;
    let mut stream = rig.dial("api.test", 5432);
    assert_eq!(stream.read_u8().await.unwrap(), b'!');
    stream.write_all(b"query").await.unwrap();
    stream.shutdown().await.unwrap();
    let mut reply = Vec::new();
    stream.read_to_end(&mut reply).await.unwrap();
    assert!(reply == b"query".repeat(100_000));

    rig.proxy.finish();
    let closes: Vec<_> = rig
        .records()
        .into_iter()
        .filter(|record| record.kind == Kind::Close)
        .collect();
    assert_eq!(closes.len(), 1);
    assert_eq!(
        (closes[0].sent, closes[0].received),
        (Some(5), Some(500_001))
    );
}

/// Starts a server that answers each connection's first request with `response`, and then closes it
/// without a TLS close_notify.
pub fn canned(response: impl Into<Bytes>) -> Mock {
    let response = response.into();
    Mock::raw(move |stream| {
        let response = response.clone();
        async move {
            let mut stream = maybe_tls(stream, &[]).await.unwrap();
            let mut head = Vec::new();
            while !head.ends_with(b"\r\n\r\n") {
                head.push(stream.read_u8().await.unwrap());
            }
            stream.write_all(&response).await.unwrap();
            stream.flush().await.unwrap();
        }
    })
}

/// The guest's connection stays usable when the server ends each body by closing.
#[tokio::test]
async fn close_delimited_bodies() {
    let mock = canned("HTTP/1.0 200 OK\r\n\r\nall of it");
    let rig = Rig::new(ALLOW, mock.port).await;
    let mut guest = rig.connect(Wire::Http1, "api.test").await;
    for _ in 0..2 {
        guest
            .fetch(request("GET", "/", &[]))
            .await
            .expect(200, "all of it");
    }
}

#[tokio::test]
async fn truncated_body_stays_truncated() {
    let mock = canned("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n");
    let rig = Rig::new(ALLOW, mock.port).await;
    let reply = rig.raw("api.test", 80, "GET / HTTP/1.1\r\n\r\n").await;
    assert!(!reply.ends_with("0\r\n\r\n"), "{reply}");
    assert_eq!(mock.connections(), 1);
}

#[tokio::test]
async fn head_length_and_header_case() {
    let mock = canned("HTTP/1.1 200 OK\r\nContent-Length: 1234\r\nX-OddCase: 1\r\n\r\n");
    let rig = Rig::new(ALLOW, mock.port).await;
    let reply = rig
        .raw("api.test", 80, "HEAD / HTTP/1.1\r\nHost: api.test\r\n\r\n")
        .await;
    assert_eq!(
        reply,
        "HTTP/1.1 200 OK\r\nContent-Length: 1234\r\nX-OddCase: 1\r\n\r\n"
    );
}

#[tokio::test]
async fn chunked_drops_content_length() {
    let mock = Mock::http(echo);
    let rig = Rig::new(ALLOW, mock.port).await;
    let head = "POST / HTTP/1.1\r\nContent-Length: 3\r\nTransfer-Encoding: chunked\r\n\r\n";
    let reply = rig
        .raw("api.test", 80, &format!("{head}5\r\nhello\r\n0\r\n\r\n"))
        .await;
    assert!(reply.contains("hello"), "{reply}");
    assert!(!mock.seen()[0].headers.contains_key("content-length"));
}
