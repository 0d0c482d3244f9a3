//! Address checks, the host's proxy, and servers that fail.

use std::time::Duration;

use belljar_proxy::Config;
use belljar_proxy::audit::Kind;
use hyper::{Method, Response};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

use crate::mock::{Mock, closed_port, full};
use crate::rig::{Rig, Wire};

const ALLOW: &str = r#"network.allow = ["api.test", "exact.test", "*.wild.test", "127.0.0.1"]"#;

/// Starts a mock of the host's proxy, which tunnels everything to `port`. With it in place, an
/// address from the fake resolver is never dialled, even if a check were to let it through.
fn host_proxy(port: u16) -> Mock {
    Mock::http(move |request| async move {
        if request.method() != Method::CONNECT {
            return Response::new(full("ok from the host's proxy"));
        }
        tokio::spawn(async move {
            let mut client = TokioIo::new(hyper::upgrade::on(request).await.unwrap());
            let mut server = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
            let _ = tokio::io::copy_bidirectional(&mut client, &mut server).await;
        });
        Response::new(full(""))
    })
}

/// Returns a configuration change that makes `host_proxy` the host's proxy.
fn use_host_proxy(host_proxy: &Mock) -> impl FnOnce(&mut Config) {
    let url = format!("http://me:pw@127.0.0.1:{}", host_proxy.port);
    move |config| {
        config.env.extend([
            ("HTTPS_PROXY".into(), url.clone()),
            ("http_proxy".into(), url),
        ])
    }
}

/// An allowed name may not resolve to a loopback, link-local or metadata address, or to the host.
#[tokio::test]
async fn forbidden_addresses_are_refused() {
    let mock = Mock::ok();
    let host_proxy = host_proxy(mock.port);
    let rig = Rig::with(ALLOW, mock.port, use_host_proxy(&host_proxy)).await;
    for (addresses, what) in [
        ("127.0.0.1 ::1", "a loopback address"),
        ("::ffff:127.0.0.1", "a loopback address"),
        ("169.254.169.254", "metadata address"),
        ("203.0.113.8 127.0.0.1", "a loopback address"),
        ("fe80::1", "a link-local address"),
        ("203.0.113.7", "the host's own addresses"),
    ] {
        rig.resolve("exact.test", addresses);
        rig.get(Wire::Http1, "exact.test", "/")
            .await
            .expect(403, what);
    }
    rig.get(Wire::PlainHttp1, "127.0.0.1", "/")
        .await
        .expect(403, "a loopback address");
    assert_eq!(host_proxy.connections(), 0);
}

#[tokio::test]
async fn denied_range_applies_to_names() {
    let mock = Mock::ok();
    let host_proxy = host_proxy(mock.port);
    let policy = format!("{ALLOW}\nnetwork.deny = ['10.0.0.0/8', '127.0.0.0/8']");
    let rig = Rig::with(&policy, mock.port, use_host_proxy(&host_proxy)).await;
    for address in ["10.0.0.5", "64:ff9b::10.0.0.5"] {
        rig.resolve("exact.test", address);
        rig.get(Wire::Http1, "exact.test", "/")
            .await
            .expect(403, "deny 10.0.0.0/8");
    }
    rig.get(Wire::Http1, "api.test", "/")
        .await
        .expect(403, "deny 127.0.0.0/8");
    assert_eq!((host_proxy.connections(), mock.connections()), (0, 0));
}

/// The name is looked up only once.
#[tokio::test]
async fn raw_port_address_is_checked() {
    let mock = Mock::ok();
    let rig = Rig::new(
        &format!(r#"network.allow = ["exact.test:{}"]"#, mock.port),
        mock.port,
    )
    .await;
    rig.resolve("exact.test", "127.0.0.1");
    let reply = rig
        .raw("exact.test", mock.port, "GET / HTTP/1.1\r\n\r\n")
        .await;
    assert!(
        reply.contains("run with --add-host exact.test:127.0.0.1"),
        "{reply}"
    );
    assert_eq!(*rig.resolver.lookups.lock().unwrap(), ["exact.test"]);
    assert_eq!(mock.connections(), 0);
}

#[tokio::test]
async fn private_address_needs_exact_rule() {
    let mock = Mock::ok();
    let host_proxy = host_proxy(mock.port);
    let rig = Rig::with(ALLOW, mock.port, use_host_proxy(&host_proxy)).await;
    rig.resolve("b.wild.test", "10.0.0.5");
    rig.resolve("exact.test", "10.0.0.5");
    rig.get(Wire::Http1, "b.wild.test", "/")
        .await
        .expect(403, "belljar allow otter b.wild.test");
    rig.get(Wire::Http1, "exact.test", "/")
        .await
        .expect(200, "ok");
    assert_eq!(host_proxy.connections(), 1);
}

#[tokio::test]
async fn host_proxy_gets_name_and_login() {
    let mock = Mock::ok();
    let host_proxy = host_proxy(mock.port);
    let rig = Rig::with(ALLOW, mock.port, use_host_proxy(&host_proxy)).await;
    rig.get(Wire::Http2, "exact.test", "/")
        .await
        .expect(200, "ok");
    rig.get(Wire::PlainHttp1, "exact.test", "/a")
        .await
        .expect(200, "ok from the host's proxy");
    let seen = host_proxy.seen();
    assert_eq!(seen[0].uri, "exact.test:443");
    assert_eq!(seen[1].uri, "http://exact.test/a");
    assert!(
        seen.iter()
            .all(|seen| seen.headers["proxy-authorization"] == "Basic bWU6cHc=")
    );
    assert!(!mock.seen()[0].headers.contains_key("proxy-authorization"));
}

/// `NO_PROXY` and `--add-host` both bypass it.
#[tokio::test]
async fn bypassing_the_host_proxy() {
    let mock = Mock::ok();
    let host_proxy = host_proxy(mock.port);
    let rig = Rig::with(ALLOW, mock.port, |config| {
        use_host_proxy(&host_proxy)(config);
        config
            .env
            .insert("NO_PROXY".into(), "localhost, .wild.test".into());
    })
    .await;
    rig.get(Wire::Http1, "b.wild.test", "/")
        .await
        .expect(502, "cannot resolve");
    rig.get(Wire::Http1, "api.test", "/")
        .await
        .expect(200, "ok");
    assert_eq!(host_proxy.connections(), 0);
}

/// The refusal does not show that proxy's password.
#[tokio::test]
async fn host_proxy_refusal_is_502() {
    let host_proxy = crate::protocols::canned("HTTP/1.1 407 Who\r\nContent-Length: 0\r\n\r\n");
    let rig = Rig::with(ALLOW, host_proxy.port, use_host_proxy(&host_proxy)).await;
    let reply = rig.get(Wire::Http1, "exact.test", "/").await;
    reply.expect(502, "the host's proxy gave no tunnel: it answered 407");
    assert!(!reply.text().contains("me:pw"));
}

#[tokio::test]
async fn host_proxy_password_is_scrubbed() {
    let host_proxy = crate::protocols::canned("HTTP/1.1 400 Bad\r\n\r\nYou sent: Basic bWU6cHc=.");
    let rig = Rig::with(ALLOW, host_proxy.port, use_host_proxy(&host_proxy)).await;
    rig.get(Wire::PlainHttp1, "exact.test", "/")
        .await
        .expect(400, "Basic xxxxxxxx.");
}

#[tokio::test]
async fn server_down_is_502() {
    let (_socket, port) = closed_port();
    let rig = Rig::new(ALLOW, port).await;
    for wire in Wire::ALL {
        rig.get(wire, "api.test", "/")
            .await
            .expect(502, "cannot connect: Connection refused");
    }
    assert_eq!(rig.records().last().unwrap().kind, Kind::Error);
}

#[tokio::test]
async fn untrusted_certificate_is_502() {
    let mock = Mock::ok();
    let stranger = rcgen::generate_simple_self_signed(["api.test".into()]).unwrap();
    let rig = Rig::new(ALLOW, mock.port).await;
    std::fs::write(rig.dir.path().join("roots.pem"), stranger.cert.pem()).unwrap();
    rig.get(Wire::Http1, "api.test", "/")
        .await
        .expect(502, "does not trust the server's certificate");
    assert!(mock.seen().is_empty());
}

#[tokio::test]
async fn silent_server_is_504() {
    let mock = Mock::raw(|stream| async move {
        let _open = stream;
        std::future::pending().await
    });
    let brief = Duration::from_millis(200);
    let rig = Rig::with(ALLOW, mock.port, |config| config.limits.connect = brief).await;
    rig.get(Wire::Http1, "api.test", "/")
        .await
        .expect(504, "took more than 200ms");
    let rig = Rig::with(ALLOW, mock.port, |config| config.limits.response = brief).await;
    rig.get(Wire::PlainHttp1, "api.test", "/")
        .await
        .expect(504, "no response in 200ms");
}
