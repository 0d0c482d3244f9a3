//! The proxy, through which all of a guest's outbound traffic goes, on the back end under test.

use std::io::{Read, Write};

use belljar_tests::Scratch;
use belljar_tests::mocks::{self, Mock, git_backend, reply};

use crate::network::{audit, forge};

/// With no rule nothing gets out, and both the guest's program and the user are told why.
#[test]
fn denied_by_default() {
    let scratch = Scratch::new();
    let mock = Mock::text("reached");
    let script = format!(
        r#"curl -sS -w '%{{http_code}}\n' https://api.test/secret?token=1 http://api.test:8080/
           curl -sS http://127.0.0.1:{}/ || echo no loopback"#,
        mock.port
    );
    let ran = mock
        .route(&["api.test"], scratch.run())
        .arg("--name=closed")
        .sh(&script)
        .output();
    let output = ran.success();
    let advice =
        "blocked api.test:443 (no rule allows it). To allow it: belljar allow closed api.test ";
    assert!(
        output.contains(advice) && output.ends_with("403\nno loopback\n"),
        "{output}"
    );
    ran.assert_stderr(&[advice, "belljar allow closed api.test:8080", "2 refused"]);
    assert_eq!(mock.connections(), 0);

    let records = audit(&scratch, "closed");
    assert_eq!(records.len(), 2);
    for (field, value) in [
        ("kind", "request"),
        ("decision", "deny"),
        ("host", "api.test"),
        ("method", "GET"),
        ("path", "/secret"),
    ] {
        assert_eq!(records[0][field], value);
    }
    assert!(records[0]["port"] == 443 && records[0]["time"].is_string());
}

/// curl, Python, git and a raw socket reach the allowed hosts and no others.
#[test]
fn clients_reach_only_allowed_hosts() {
    let scratch = Scratch::new();
    let root = forge(&scratch);
    let mock = Mock::start(move |request| {
        if request.path.starts_with("/me/") {
            git_backend(&root, request)
        } else {
            reply(200, &[], format!("hello {}\n", request.path))
        }
    });
    let other = Mock::text("reached");
    // This server sends first, and sends a long reply only after the client has half-closed.
    let raw_port = mocks::tcp(|mut stream| {
        stream.write_all(b"ready").unwrap();
        let mut asked = Vec::new();
        stream.read_to_end(&mut asked).unwrap();
        stream.write_all(&asked.repeat(200_000)).unwrap();
    });
    scratch.write(
        "job.py",
        "import socket, urllib.request
print(urllib.request.urlopen('https://api.test/python').read().decode(), end='')
raw = socket.create_connection(('db.test', 5432))
assert raw.recv(5) == b'ready'
raw.sendall(b'query')
raw.shutdown(socket.SHUT_WR)
print(raw.makefile('rb').read() == b'query' * 200000)
",
    );
    let run = mock.route(
        &["api.test"],
        other.route(&["other.test", "no.wild.test"], scratch.run()),
    );
    let ran = run
        .args(["--name=open", "--allow=api.test", "--allow=db.test:5432", "--allow=*.wild.test", "--deny=no.wild.test"])
        .arg(format!("--add-host=db.test:127.0.0.1:{raw_port}"))
        .sh(r#"env -i curl -fsS https://api.test/curl http://api.test/plain
               python3 job.py
               git clone -q https://api.test/me/app.git /tmp/app && cat /tmp/app/README
               curl -sS -o /dev/null -o /dev/null -w '%{http_code}\n' https://no.wild.test/ https://other.test/"#)
        .output();
    assert_eq!(
        ran.success(),
        "hello /curl\nhello /plain\nhello /python\nTrue\nthe app\n403\n403\n"
    );
    ran.assert_stderr(&[
        "blocked no.wild.test:443 (deny no.wild.test",
        "belljar allow open other.test",
    ]);
    assert!(mock.request("/curl").http2 && !mock.request("/python").http2);
    assert_eq!(other.connections(), 0);

    let table = scratch.belljar(["audit", "open"]).output().success();
    let has_row = |cells: &str| {
        table.lines().any(|line| {
            line.split_whitespace()
                .collect::<Vec<_>>()
                .join(" ")
                .contains(cells)
        })
    };
    assert!(
        has_row("allow request api.test:443 GET /curl [allow api.test"),
        "{table}"
    );
    assert!(
        has_row("db.test 1 0 0 5 B 976.57 KiB") && has_row("other.test 0 1 0 0 B 0 B"),
        "{table}"
    );
}
