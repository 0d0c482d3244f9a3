//! What is allowed, what is refused, and what the guest and the log are told.

use belljar_proxy::audit::{Decision, Kind};
use hyper::header::HOST;

use crate::mock::{MOCK_CA, Mock};
use crate::rig::{Guest, Rig, Wire, request, tls};

const ALLOW: &str = r#"network.allow = ["api.test", "other.test"]"#;
const NARROW: &str = r#"network.allow = [
    { host = "api.test", methods = ["GET"], paths = ["/v1/**"] },
    { host = "git.test:8443", methods = ["GET"] },
]"#;
const TUNNEL: &str = r#"network = { allow = ["api.test"], tunnel = ["api.test"] }"#;

/// Nothing is resolved or dialled.
#[tokio::test]
async fn no_rule_refuses_with_a_hint() {
    let mock = Mock::ok();
    let rig = Rig::new("", mock.port).await;
    for wire in Wire::ALL {
        rig.get(wire, "api.test", "/")
            .await
            .expect(403, "To allow it: belljar allow otter api.test ");
        rig.get(wire, "unmapped.test", "/")
            .await
            .expect(403, "blocked unmapped.test:");
    }
    assert_eq!(mock.connections(), 0);
    assert!(rig.resolver.lookups.lock().unwrap().is_empty());
    let records = rig.records();
    assert_eq!(records.len(), 8);
    assert!(
        records
            .iter()
            .all(|record| record.decision == Decision::Deny && record.no_rule)
    );
}

#[tokio::test]
async fn record_omits_the_query() {
    let mock = Mock::ok();
    let rig = Rig::new(ALLOW, mock.port).await;
    for wire in Wire::ALL {
        rig.get(wire, "api.test", "/a?private=1")
            .await
            .expect(200, "ok");
    }
    assert!(
        mock.seen()
            .iter()
            .all(|seen| seen.uri.query() == Some("private=1"))
    );
    let record = &rig.records()[0];
    assert_eq!(
        (record.kind, record.decision),
        (Kind::Request, Decision::Allow)
    );
    assert_eq!(record.place(), "api.test:443");
    assert_eq!(
        (record.method.as_deref(), record.path.as_deref()),
        (Some("GET"), Some("/a"))
    );
    assert!(record.rule.as_ref().unwrap().contains("api.test"));
    assert!(!format!("{:?}", rig.records()).contains("private"));
}

#[tokio::test]
async fn deny_wins_and_has_no_hint() {
    let mock = Mock::ok();
    let rig = Rig::new(
        r#"network = { allow = ["*.wild.test"], deny = ["a.wild.test"] }"#,
        mock.port,
    )
    .await;
    for wire in Wire::TLS {
        let reply = rig.get(wire, "a.wild.test", "/").await;
        reply.expect(403, "deny a.wild.test");
        assert!(!reply.text().contains("belljar allow"));
        assert_eq!(reply.headers["x-belljar-refusal"], reply.text().trim());
    }
    assert_eq!(mock.connections(), 0);
}

#[tokio::test]
async fn other_port_gets_a_refusal() {
    let mock = Mock::ok();
    let rig = Rig::new(ALLOW, mock.port).await;
    let mut guest = rig
        .connect_as(Wire::Http1, "api.test", 8443, "api.test")
        .await;
    guest
        .fetch(request("GET", "/", &[]))
        .await
        .expect(403, "belljar allow otter api.test:8443");
    assert_eq!((mock.connections(), rig.records().len()), (0, 1));
}

/// A refused connection is recorded even if it sends no request.
#[tokio::test]
async fn silent_connection_is_recorded() {
    let rig = Rig::new("", Mock::ok().port).await;
    let mut live = rig.proxy.subscribe();
    drop(rig.dial("api.test", 443));
    assert!(
        live.recv()
            .await
            .unwrap()
            .notice()
            .unwrap()
            .starts_with("blocked api.test:443")
    );
}

#[tokio::test]
async fn malformed_name_is_escaped() {
    let rig = Rig::new(ALLOW, Mock::ok().port).await;
    assert_eq!(
        rig.raw("api.test\x1b]52;c;\0", 80, "GET / HTTP/1.0\r\n\r\n")
            .await,
        ""
    );
    let notice = rig.records()[0].notice().unwrap();
    assert!(
        notice.contains(r"\u{1b}") && !notice.contains(char::is_control),
        "{notice}"
    );
}

/// Every request of a connection is checked, and not only the first.
#[tokio::test]
async fn domain_fronting_is_refused() {
    let mock = Mock::ok();
    let rig = Rig::new(ALLOW, mock.port).await;
    for wire in Wire::ALL {
        let mut guest = rig.connect(wire, "api.test").await;
        guest
            .fetch(request("GET", "/", &[]))
            .await
            .expect(200, "ok");
        for authority in ["other.test", "api.test:444", "api.test.other.test"] {
            guest.authority = authority.into();
            guest
                .fetch(request("GET", "/", &[]))
                .await
                .expect(403, "another host");
        }
        guest.authority = "api.test".into();
        guest
            .fetch(request("GET", "/", &[("host", "other.test")]))
            .await
            .expect(403, "another host");
    }
    for head in [
        "GET http://other.test/ HTTP/1.1\r\nHost: api.test",
        "GET / HTTP/1.1\r\nHost: other.test:hunter2@api.test",
        "GET / HTTP/1.1\r\nHost: api.test:80x",
        "CONNECT api.test:80 HTTP/1.1\r\nHost: api.test",
    ] {
        let reply = rig.raw("api.test", 80, &format!("{head}\r\n\r\n")).await;
        assert!(
            reply.starts_with("HTTP/1.1 403") && !reply.contains("hunter2"),
            "{head}: {reply}"
        );
    }
    assert_eq!(mock.seen().len(), Wire::ALL.len());
}

/// This holds with and without a tunnel.
#[tokio::test]
async fn mismatched_sni_is_refused() {
    let mock = Mock::ok();
    for policy in [ALLOW, TUNNEL] {
        let rig = Rig::new(policy, mock.port).await;
        let mut guest = rig
            .connect_as(Wire::Http1, "api.test", 443, "other.test")
            .await;
        guest.authority = "api.test".into();
        guest
            .fetch(request("GET", "/", &[]))
            .await
            .expect(403, "TLS asked for another name, other.test");
    }
    assert_eq!(mock.connections(), 0);
}

#[tokio::test]
async fn server_gets_canonical_name() {
    let mock = Mock::ok();
    let rig = Rig::new(ALLOW, mock.port).await;
    let mut guest = rig
        .connect_as(Wire::Http1, "API.test.", 443, "api.TEST")
        .await;
    guest.authority = "Api.Test.".into();
    guest
        .fetch(request("GET", "/", &[]))
        .await
        .expect(200, "ok");
    assert_eq!(mock.seen()[0].headers[HOST], "api.test");
}

#[tokio::test]
async fn narrowed_methods_and_paths() {
    let mock = Mock::ok();
    let rig = Rig::new(NARROW, mock.port).await;
    for wire in Wire::ALL {
        let mut guest = rig.connect(wire, "api.test").await;
        guest
            .fetch(request("GET", "/v1/a?x=/../", &[]))
            .await
            .expect(200, "ok");
        for refused in [
            request("POST", "/v1/a", &[]),
            request("GET", "/v2/a", &[]),
            request("GET", "/v1/../admin", &[]),
            request("GET", "/v1/%2e%2e/admin", &[]),
            request("GET", "/v1/..%2fadmin", &[]),
            request("GET", "/v1/a?_method=DELETE", &[]),
            request("GET", "/v1/a", &[("x_http_method_override", "DELETE")]),
            request("GET", "/v1/a", &[("x-forwarded-host", "other.test")]),
            request("GET", "/v1/a", &[("x-http-method-override", "DELETE")]),
        ] {
            guest.fetch(refused).await.expect(403, "blocked api.test");
        }
    }
    assert_eq!(mock.seen().len(), Wire::ALL.len());
}

/// Returns `text` with random letters replaced by their `respell` form.
fn respelled(random: &mut fastrand::Rng, text: &str, respell: fn(char) -> String) -> String {
    let spell = |c: char| {
        if c.is_ascii_lowercase() && random.bool() {
            respell(c)
        } else {
            c.into()
        }
    };
    text.chars().map(spell).collect()
}

/// Spellings that mean the same get the same decision.
#[tokio::test]
async fn equivalent_names_and_paths() {
    let mock = Mock::ok();
    let policy = r#"[network]
        allow = [{ host = "api.test", paths = ["/pub/**"] }, "*.wild.test"]
        deny = [{ host = "api.test", paths = ["/pub/admin/**"] }, "a.wild.test"]"#;
    let rig = Rig::new(policy, mock.port).await;
    let cases = [
        ("api.test", "/pub/file", 200),
        ("api.test", "/pub/admin/users", 403),
        ("api.test", "/pub//admin;x/users", 403),
        ("api.test", "/private", 403),
        ("a.wild.test", "/pub/file", 403),
    ];
    for seed in 0..200 {
        let random = &mut fastrand::Rng::with_seed(seed);
        let (host, path, status) = random.choice(cases).unwrap();
        let mut name = || {
            respelled(random, host, |c| c.to_uppercase().collect()) + [".", ""][random.usize(..2)]
        };
        let dialled = name();
        let stated = name();
        let path = respelled(random, path, |c| format!("%{:02x}", u32::from(c)));
        let mut guest = rig
            .connect_as(Wire::PlainHttp1, &dialled, 80, &stated)
            .await;
        let reply = guest.fetch(request("GET", &path, &[])).await;
        assert_eq!(reply.status, status, "{dialled} {stated} {path}");
    }
}

#[tokio::test]
async fn narrowed_rule_on_any_port() {
    let mock = Mock::ok();
    let rig = Rig::new(NARROW, mock.port).await;
    rig.raw("git.test", 8443, "\0\0\0\x08 not HTTP").await;
    assert_eq!(mock.connections(), 0);
    let mut guest = rig
        .connect_as(Wire::Http2, "git.test", 8443, "git.test")
        .await;
    guest
        .fetch(request("PUT", "/", &[]))
        .await
        .expect(403, "blocked");
    guest
        .fetch(request("GET", "/", &[]))
        .await
        .expect(200, "ok");
}

#[tokio::test]
async fn unchecked_paths_are_unchanged() {
    let mock = Mock::ok();
    let rig = Rig::new(ALLOW, mock.port).await;
    rig.get(Wire::Http1, "api.test", "/@scope%2fname//a/../b")
        .await
        .expect(200, "ok");
    assert_eq!(mock.seen()[0].uri, "/@scope%2fname//a/../b");
}

#[tokio::test]
async fn web_ports_refuse_non_http() {
    let mock = Mock::ok();
    for policy in [ALLOW, TUNNEL] {
        let rig = Rig::new(policy, mock.port).await;
        for (port, bytes) in [
            (443, "SSH-2.0-x\r\n"),
            (80, "\0\0\0\x08"),
            (443, "\x16 not TLS"),
        ] {
            rig.raw("api.test", port, bytes).await;
        }
    }
    assert_eq!(mock.connections(), 0);
}

/// The refusal suggests a tunnel, and the client works through one.
#[tokio::test]
async fn pinning_client_needs_a_tunnel() {
    let mock = Mock::ok();
    let rig = Rig::new(ALLOW, mock.port).await;
    let mut live = rig.proxy.subscribe();
    assert!(
        tls(rig.dial("api.test", 443), &MOCK_CA.pem(), "api.test", "h2")
            .await
            .is_err()
    );
    assert!(
        live.recv()
            .await
            .unwrap()
            .notice()
            .unwrap()
            .contains("--tunnel api.test")
    );

    let rig = Rig::new(TUNNEL, mock.port).await;
    let stream = tls(rig.dial("api.test", 443), &MOCK_CA.pem(), "api.test", "h2")
        .await
        .unwrap();
    let mut guest = Guest::over(Box::new(stream), "https", "api.test", true).await;
    guest
        .fetch(request("GET", "/", &[]))
        .await
        .expect(200, "ok");
    assert_eq!(rig.records()[0].kind, Kind::Connect);
}

#[tokio::test]
async fn tunnel_without_sni_is_refused() {
    let mock = Mock::ok();
    let rig = Rig::new(TUNNEL, mock.port).await;
    // A client sends no name when it believes that it is talking to an address.
    assert!(
        tls(rig.dial("api.test", 443), &MOCK_CA.pem(), "192.0.2.1", "h2")
            .await
            .is_err()
    );
    assert!(
        rig.records()[0]
            .notice()
            .unwrap()
            .contains("needs the server's name")
    );
    assert_eq!(mock.connections(), 0);
}

/// The refusal of a path with `%2F` names the cause, and a rule that lets the request pass.
#[tokio::test]
async fn encoded_slash_is_explained() {
    let mock = Mock::ok();
    let narrow = "{ host = 'api.test', methods = ['GET'], paths = ['/projects/*/issues/**'] }";
    let rig = Rig::new(&format!("network.allow = [{narrow}]"), mock.port).await;
    let path = "/projects/me%2fapp/issues/7";
    let reply = rig.get(Wire::Http1, "api.test", path).await;
    reply.expect(403, "a `*` in /projects/*/issues/** does not match `%2F`");
    reply.expect(403, r#"["/projects/me%2Fapp/issues/**"]"#);
    for (method, other) in [
        ("PUT", path),
        ("GET", "/projects/me%2Fapp/members"),
        ("GET", "/projects/me%2F*/issues"),
    ] {
        let reply = rig.fetch("api.test", request(method, other, &[])).await;
        reply.expect(403, "widen the host's rule");
    }

    let hint = rig.records()[0].hint.clone().unwrap();
    let rule = hint.strip_prefix("add the rule ").unwrap();
    let rig = Rig::new(&format!("network.allow = [{rule}]"), mock.port).await;
    assert_eq!(rig.get(Wire::Http1, "api.test", path).await.status, 200);
}
