//! Clients that have their own trust stores and proxy handling.

use belljar_tests::mocks::{Mock, reply};
use belljar_tests::{Scratch, tools};

use super::{unpack, with_clients};
use crate::network::TOKEN;

/// Node.js, Python's requests, gh and a JVM all reach the mock with no proxy variable set.
#[test]
fn node_python_gh_and_java() {
    let scratch = Scratch::new();
    let mock = Mock::start(|request| {
        let answer = serde_json::json!({ "seen": request.header("authorization") });
        reply(
            200,
            &[("content-type", "application/json")],
            answer.to_string(),
        )
    });
    scratch.write(
        "fetch.mjs",
        "const authorization = `Bearer ${process.env.GH_TOKEN}`;
         const response = await fetch('https://api.github.com/node', { headers: { authorization } });
         console.log('node', (await response.json()).seen === authorization);",
    );
    scratch.write(
        "get.py",
        "import os, requests
authorization = 'Bearer ' + os.environ['GH_TOKEN']
response = requests.get('https://api.github.com/requests', headers={'Authorization': authorization})
print('requests', response.json()['seen'] == authorization)",
    );
    let ran = mock
        .route(&["api.github.com"], with_clients(&scratch))
        .args(["--secret=GH_TOKEN@api.github.com", "--env=GH_NO_UPDATE_NOTIFIER=1", "--env=GH_TELEMETRY=false"])
        .env("GH_TOKEN", TOKEN)
        // keytool is the only program in a JRE that fetches a URL. It does not matter that the
        // reply is not a CRL.
        .sh(r#"test -z "$https_proxy$HTTPS_PROXY$all_proxy$ALL_PROXY"
               node fetch.mjs
               python3 get.py
               test "$(gh api gh --jq .seen)" = "token $GH_TOKEN" && echo gh
               /usr/lib/jvm/default-java/bin/keytool -J-Xint -printcrl -file https://api.github.com/jvm >&2 || true
               openssl s_client -connect api.github.com:443 -x509_strict -verify_return_error \
                   -verify_hostname api.github.com < /dev/null >&2 && echo strict"#)
        .output();
    assert_eq!(ran.success(), "node true\nrequests True\ngh\nstrict\n");
    for (path, scheme) in [
        ("/node", "Bearer"),
        ("/requests", "Bearer"),
        ("/gh", "token"),
    ] {
        assert_eq!(
            mock.request(path).header("authorization"),
            format!("{scheme} {TOKEN}")
        );
    }
    assert!(
        mock.seen()
            .iter()
            .any(|seen| seen.header("user-agent").starts_with("Java/")),
        "{}",
        ran.stderr
    );
}

/// Chromium loads an HTTPS page once certutil has added the sandbox's CA, as the manual describes.
#[test]
fn chromium_after_certutil() {
    let dir = tools::cached("chromium-1", |dir| {
        unpack(
            dir,
            "/dev/null",
            "base-files dash coreutils chromium-headless-shell libnss3-tools fonts-dejavu-core",
        );
        let finish = "echo root:x:0:0::/root:/bin/sh > root/etc/passwd
                      tar -cf image.tar -C root --owner=0 --group=0 . && rm -r root";
        tools::install(dir, finish);
    });
    let scratch = Scratch::new();
    let mock = Mock::start(|_| {
        reply(
            200,
            &[("content-type", "text/html")],
            "<script>document.write(6 * 7)</script>",
        )
    });
    let page = include_str!("../../../../../docs/friction.md");
    let trust = page
        .split("```sh\n")
        .find(|block| block.contains("certutil -d"));
    let script = format!(
        "{}
         /usr/lib/chromium/chromium-headless-shell --no-sandbox --disable-gpu --disable-quic --no-first-run \
             --disable-background-networking --disable-component-update --dump-dom https://site.test/",
        trust.unwrap().split("```").next().unwrap()
    );
    let run = scratch.run().arg("--image").arg(dir.join("image.tar"));
    let run = mock.route(&["site.test"], run).arg("--allow=site.test");
    let shown = run.timeout(1200).sh(&script).output().success();
    assert!(shown.contains(">42<"), "{shown}");
}
