//! What each kind of rule allows, tested with curl.

use belljar_tests::Scratch;
use belljar_tests::mocks::{self, Mock};

use super::{audit, policy_flag};

/// Domain fronting (dialling one host, and naming another inside) is refused, and so is any request
/// outside a rule's methods and paths.
#[test]
fn fronting_and_narrowed_rules() {
    let scratch = Scratch::new();
    let mock = Mock::text("ok");
    let rules = "network.allow = ['other.test', { host = 'api.test', methods = ['GET'], paths = ['/v1/**'] }]";
    let ran = mock
        .route(&["api.test", "other.test", "unlisted.test"], scratch.run())
        .args(["--name=narrow", &policy_flag(&scratch, rules)])
        .sh(
            r#"try() { curl -sS -o /dev/null -w '%{http_version} %{http_code}\n' "$@"; }
               try https://api.test/v1/a
               try --http1.1 -H 'Host: api.test' https://other.test/admin
               try --http2 -H 'Host: api.test' https://other.test/admin
               try --connect-to api.test:443:other.test:443 https://api.test/admin
               try -X DELETE https://api.test/v1/a
               head -c 3000000 /dev/zero > /tmp/large; try -T /tmp/large https://api.test/v1/a
               try --path-as-is https://api.test/v1/../admin
               getent ahostsv4 unlisted.test > /dev/null"#,
        )
        .output();
    assert_eq!(
        ran.success(),
        "2 200\n1.1 403\n2 403\n2 403\n2 403\n2 403\n2 403\n"
    );
    ran.assert_stderr(&[
        "asks for another host, api.test",
        "TLS asked for another name",
        "no rule allows DELETE /v1/a",
    ]);
    assert_eq!(mock.seen().len(), 1);
    // The guest's DNS stub answered the lookup, so the host never saw it.
    assert!(
        audit(&scratch, "narrow")
            .iter()
            .all(|record| record["host"] != "unlisted.test")
    );
}

/// A client that pins certificates works through a tunnel, and upstream failures are explained.
#[test]
fn tunnels_and_upstream_errors() {
    let scratch = Scratch::new();
    let mock = Mock::text("ok\n");
    let stranger = Mock::text("untrusted");
    std::fs::copy(&mock.ca, scratch.workspace.join("pinned.pem")).unwrap();
    let hangs_up = mocks::tcp(drop);
    let ran = mock
        .route(
            &["pinned.test", "api.test"],
            stranger.route(&["stranger.test"], scratch.run()),
        )
        .args([
            "--allow=pinned.test",
            "--allow=api.test",
            "--allow=stranger.test",
            "--allow=down.test",
            "--tunnel=pinned.test",
        ])
        .arg(format!("--add-host=down.test:127.0.0.1:{hangs_up}"))
        .sh(r#"mkdir /tmp/none
               curl -sS --cacert pinned.pem --capath /tmp/none https://pinned.test/
               curl -s --cacert pinned.pem --capath /tmp/none https://api.test/ || echo pinned
               curl -sS -w '%{http_code}\n' https://stranger.test/ http://down.test/"#)
        .output();
    let output = ran.success();
    assert!(
        output.starts_with("ok\npinned\n") && output.matches("\n502\n").count() == 2,
        "{output}"
    );
    assert!(
        output.contains("does not trust the server's certificate")
            && output.contains("gave no response"),
        "{output}"
    );
    ran.assert_stderr(&[
        "add /usr/local/share/ca-certificates/belljar.crt",
        "--tunnel api.test",
    ]);
    assert!(stranger.seen().is_empty());
}

/// Malformed flags are refused, and the error does not repeat a secret that was pasted in one.
#[test]
fn malformed_network_flags() {
    let scratch = Scratch::new();
    for (flag, phrase) in [
        ("--add-host=api.test", "NAME:IP"),
        ("--publish=0.0.0.0:80:80", "loopback"),
        ("--ssh=*.test", "HOST:PORT"),
        ("--mode=open", "permissive"),
        ("--secret=tok-pasted-by-mistake", "NAME@HOST"),
    ] {
        let ran = scratch.run().arg(flag).sh("true").output();
        ran.assert_refused(&[phrase]);
        assert!(!ran.stderr.contains("pasted"));
    }
}
