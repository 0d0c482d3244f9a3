//! What a rule lets through, as curl meets it.

use belljar_tests::Scratch;
use belljar_tests::mocks::{self, Mock};

use super::{audit, policy};

#[test]
fn fronting_and_requests_outside_a_narrowed_rule_are_refused() {
    let (scratch, mock) = (Scratch::new(), Mock::text("ok"));
    let rules = "network.allow = ['other.test', { host = 'api.test', methods = ['GET'], paths = ['/v1/**'] }]";
    let ran = mock
        .behind(&["api.test", "other.test", "unlisted.test"], scratch.run())
        .args(["--name=narrow", &policy(&scratch, rules)])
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
    ran.said(&[
        "asks for another host, api.test",
        "TLS asked for another name",
        "no rule allows DELETE /v1/a",
    ]);
    assert_eq!(mock.seen().len(), 1);
    // The guest's own stub answered the lookup, and the host never heard of it.
    assert!(
        audit(&scratch, "narrow")
            .iter()
            .all(|record| record["host"] != "unlisted.test")
    );
}

#[test]
fn a_client_that_pins_works_through_a_tunnel_and_failures_upstream_say_what_they_are() {
    let (scratch, mock, stranger) = (Scratch::new(), Mock::text("ok\n"), Mock::text("untrusted"));
    std::fs::copy(&mock.ca, scratch.workspace.join("pinned.pem")).unwrap();
    let hangs_up = mocks::tcp(drop);
    let ran = mock
        .behind(
            &["pinned.test", "api.test"],
            stranger.behind(&["stranger.test"], scratch.run()),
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
    ran.said(&["--tunnel api.test"]);
    assert!(stranger.seen().is_empty());
}

#[test]
fn malformed_flags_are_refused_without_repeating_a_secret() {
    let scratch = Scratch::new();
    for (flag, phrase) in [
        ("--add-host=api.test", "NAME:IP"),
        ("--publish=0.0.0.0:80:80", "loopback"),
        ("--ssh=*.test", "HOST:PORT"),
        ("--mode=open", "permissive"),
        ("--secret=tok-pasted-by-mistake", "NAME@HOST"),
    ] {
        let ran = scratch.run().arg(flag).sh("true").output();
        ran.refused(&[phrase]);
        assert!(!ran.stderr.contains("pasted"));
    }
}
