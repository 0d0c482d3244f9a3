//! The policy's `setup` commands. Each runs once, as a step in a sandbox of its own, and its
//! changes are cached as an image layer.

use std::io::{BufRead, BufReader, Write};

use belljar_tests::Scratch;
use belljar_tests::mocks::{self, Mock};
use serde_json::{Value, json};

use super::{StoredImage, build, setup, user};
use crate::images::fixtures::TestImage;
use crate::images::{CAPABILITIES, User, busybox, shell_layer};

/// A layer records every kind of file change, and a second start runs nothing.
#[test]
fn layer_records_every_change() {
    let lower = [
        "gone",
        "tree/old",
        "replaced/old",
        "moved/deep/old",
        "moved/gone",
        "to-file/old",
        "to-dir",
        "kept",
    ];
    let lower = lower.iter().fold(shell_layer(), |layer, name| {
        layer.file(&format!("t/{name}"), name)
    });
    let lower = lower
        .pax(&[("SCHILY.xattr.security.capability", &CAPABILITIES)])
        .with(0o755, 0, 0)
        .file("capable/old", busybox());
    let user = User::new();
    user.import("lower", &TestImage::new([lower], json!({})));
    let step = "set -e; cd /t; rm -r gone tree replaced to-file to-dir moved/gone
        mkdir replaced to-dir; echo new | tee replaced/new to-file; mv moved renamed
        chown 12:70000 kept; chmod 6751 kept; ln kept twin; mkfifo pipe; ln -s $(seq -s ./ 60) long
        mv /capable/old /capable/cat; cat /proc/sys/kernel/random/uuid >/stamp; sleep 1000 &";
    let script = "cd /t; find . | sort | xargs; cat renamed/deep/old to-file
        stat -c '%a %u %g %h' twin; stat -c %F pipe to-dir; test $(readlink long) = $(seq -s ./ 60)
        /capable/cat /proc/self/status | grep CapEff; cat /stamp";
    let run = || {
        let run = user
            .run_in("lower")
            .args([&setup(&user, &[step], ""), "--user=1234"]);
        run.sh(script).output()
    };

    let first = run();
    first.assert_stderr(&["Running setup, once: set -e; cd /t;"]);
    let expected = ". ./kept ./long ./pipe ./renamed ./renamed/deep ./renamed/deep/old ./replaced \
                    ./replaced/new ./to-dir ./to-file ./twin\nmoved/deep/oldnew\n6751 12 70000 2\n\
                    fifo\ndirectory\nCapEff:\t000000000000000a\n";
    assert!(first.success().starts_with(expected), "{}", first.text());
    let second = run();
    assert_eq!(second.success(), first.success());
    assert!(!second.stderr.contains("setup") && !second.stderr.contains("Building"));
    assert_eq!(user.sandboxes().len(), 2, "a step leaves no sandbox");
}

/// The policy applies to a step, and nothing specific to the step's sandbox ends up in its layer.
#[test]
fn step_obeys_policy_leaks_nothing() {
    let user = User::new();
    let mock = Mock::text("fetched");
    let shared = Scratch::new()
        .belljar(["image", "ls", "--json"])
        .output()
        .success();
    let shared: Vec<Value> = serde_json::from_str(&shared).unwrap();
    let base = shared
        .iter()
        .find(|image| image["names"].as_array().unwrap().contains(&json!("base")));
    let layout = base.expect("`belljar setup` has run")["layout"]
        .as_str()
        .unwrap();
    user.image(["import", layout, "--tag", "base"])
        .output()
        .success();
    user.write("canary", "");

    // Only the sandbox's certificate and one other are left, which makes the update quick.
    let step = format!(
        r#"set -e; test ! -e {}; test -z "$GREETING$TZ"; test -s ~/.netrc; test -s ~/.aws/credentials
        curl -fsS -H "Authorization: Bearer $TOKEN" https://files.test/tool >tool
        if curl -fsS https://other.test; then exit 1; fi
        echo x | sudo tee -a /etc/hosts /etc/resolv.conf ~/.netrc; cp /etc/ssl/certs/ca-certificates.crt copy.pem
        sudo sed -i -n '/^mozilla/{{p;q}}' /etc/ca-certificates.conf; sudo rm /etc/ssl/certs/*; sudo update-ca-certificates
        curl -fsS https://files.test/again; sed -n 2p /usr/local/share/ca-certificates/belljar.crt | rev >reversed"#,
        user.workspace.display()
    );
    let rest = r#"decoys.files = ["~/.aws/credentials"]
        [secrets.TOKEN]
        hosts = ["files.test"]
        guest_file = { path = "~/.netrc", template = "{}" }"#;
    let run = user
        .own(user.run())
        .args([&setup(&user, &[&step], rest), "-e", "GREETING=hello"]);
    let run = mock.route(&["files.test", "other.test"], run);
    let ran = run
        .env("TOKEN", "made-up-token")
        .env("TZ", "UTC")
        .sh("cat ~/tool")
        .output();
    assert_eq!(ran.success(), "fetched");
    ran.assert_stderr(&["blocked other.test:443"]);
    assert_eq!(
        mock.request("/tool").header("authorization"),
        "Bearer made-up-token"
    );

    let layer = StoredImage::find(&user, "base+setup").top_layer();
    let outside = |name: &&String| !name.starts_with("etc/ssl/certs/") && !name.starts_with("run");
    assert_eq!(
        Vec::from_iter(layer.keys().filter(outside)),
        [
            "etc",
            "etc/ca-certificates.conf",
            "etc/hosts",
            "etc/ssl",
            "etc/ssl/certs",
            "home",
            "home/user",
            "home/user/copy.pem",
            "home/user/reversed",
            "home/user/tool",
            "tmp",
        ]
    );
    // The step saved one line of the sandbox's CA certificate backwards, so that belljar would not
    // recognise it. No file in the layer may hold that line forwards.
    let line: String = layer["home/user/reversed"].chars().rev().take(64).collect();
    for (name, entry) in &layer {
        assert!(
            !entry.contains(&line) && !format!("{name}{entry}").contains("belljar"),
            "{name}"
        );
    }
    let certificate_count = |name: &str| layer[name].matches("BEGIN CERTIFICATE").count();
    assert_eq!(certificate_count("etc/ssl/certs/ca-certificates.crt"), 1);
    assert!(certificate_count("home/user/copy.pem") > 10);
}

/// A failed step shows its output, and the steps before it stay cached.
#[test]
fn failed_step_keeps_earlier_cache() {
    let user = user();
    let good = "echo kept >/kept";
    let bad = r"touch /half; echo to output; printf 'to errors\033[2J\n' >&2; exit 3";
    let run = |commands: &[&str]| user.run_in("small").arg(setup(&user, commands, ""));
    let failed = run(&[good, bad]).sh("true").output();
    failed.assert_refused(&[
        "the policy's setup",
        "exited with 3",
        "| to output",
        r"| to errors\u{1b}[2J",
    ]);
    assert_eq!(
        [
            user.entries("steps"),
            user.entries("tmp"),
            user.images().len()
        ],
        [1, 0, 1]
    );
    let sandboxes = user.sandboxes();
    failed.assert_stderr(&[&format!(
        "belljar audit {}",
        sandboxes[0]["name"].as_str().unwrap()
    )]);

    let fixed = run(&[good]).sh("cat /kept; test ! -e /half").output();
    assert_eq!(fixed.success(), "kept\n");
    assert!(!fixed.stderr.contains("Running setup"));
    user.image(["prune"])
        .output()
        .assert_stderr(&["layered images: 1, cached steps: 1"]);
    assert_eq!([user.entries("steps"), user.images().len()], [0, 1]);
}

/// What a step adds to `/etc/hosts` and to Java's trust store is in its layer, and in later guests.
/// The sandbox's own name and certificate are not in the layer.
#[test]
fn step_keeps_hosts_and_java_trust() {
    const STORE: &str = "/opt/java/jdk/lib/security/jssecacerts";
    let user = User::new();
    let root = shell_layer().dir("opt/java/jdk/lib/security");
    user.import("java", &TestImage::new([root], json!({})));
    // As `keytool -importcert` does, this adds an entry before the digest, and raises the count.
    let step = format!(
        r"set -e; echo 192.0.2.7 db >>/etc/hosts; tail -c +13 {STORE} | head -c -20 >/run/old
        {{ printf '\376\355\376\355\0\0\0\2\0\0\0\2'; cat /run/old
          printf '\0\0\0\2\0\4corp12345678\0\5X.509\0\0\0\3DER%20s' ''; }} >{STORE}"
    );
    let script = format!(
        "tail -1 /etc/hosts; grep -c $(hostname) /etc/hosts; strings {STORE} | grep -oE 'root-0|corp'"
    );
    let run = user.run_in("java").arg(setup(&user, &[&step], ""));
    assert_eq!(
        run.sh(&script).output().success(),
        "192.0.2.7 db\n1\nroot-0\ncorp\n"
    );

    let layer = StoredImage::find(&user, "java+setup").top_layer();
    assert_eq!(
        layer["etc/hosts"],
        "644 0:0 127.0.0.1 localhost\n::1 localhost ip6-localhost\n192.0.2.7 db"
    );
    let store = &layer[&STORE[1..]];
    assert!(
        store.contains("corp") && !store.contains("root-0"),
        "{store:?}"
    );
}

/// A Java runtime that a step installs and runs gets a trust store, which is not in the layer.
#[test]
fn step_drops_late_java_trust() {
    let user = user();
    // The shell stands for a JVM: it runs from the runtime's directory, and opens what a JVM opens.
    let step = "set -e; mkdir -p /jdk/bin /jdk/lib/security; cd /jdk; : >lib/security/cacerts
        cp -L /bin/sh bin/sh
        bin/sh -c ': </dev/random; until [ -e lib/security/jssecacerts ]; do sleep 0.1; done'";
    let run = user.run_in("small").arg(setup(&user, &[step], ""));
    let seen = run.sh("ls /jdk/lib/security").output().success();
    assert_eq!(seen, "cacerts\n");
}

/// A step that had a request refused runs again when the rules change. Other steps do not.
#[test]
fn refused_step_reruns_on_new_rules() {
    let user = user();
    let mock = Mock::text("echo installed");
    let policy = setup(&user, &["wget -qO- http://files.test | sh >/state"], "");
    let run = |flags: &[&str]| {
        let run = user.run_in("small").arg(&policy).args(flags);
        let ran = mock
            .route(&["files.test", "other.test"], run)
            .sh("cat /state")
            .output();
        (ran.success(), ran.stderr.contains("Running setup"))
    };
    assert_eq!(run(&[]), ("".into(), true));
    assert_eq!(run(&["--allow=files.test"]), ("installed\n".into(), true));
    assert_eq!(run(&["--allow=other.test"]), ("installed\n".into(), false));
}

/// After a step is killed, two concurrent starts share one run of it.
#[test]
fn concurrent_starts_share_a_step() {
    let user = user();
    let (arrived, arrivals) = std::sync::mpsc::channel();
    let port = belljar_tests::mocks::tcp(move |stream| arrived.send(stream).unwrap());
    let step = "nc gate.test 7 >/stamp; cat /proc/sys/kernel/random/uuid >/stamp";
    let flags = [
        setup(&user, &[step], "network.allow = ['gate.test:7']"),
        format!("--add-host=gate.test:127.0.0.1:{port}"),
    ];
    let start = || user.run_in("small").args(&flags).sh("cat /stamp").start();
    let arrival = || {
        arrivals
            .recv_timeout(belljar_tests::scaled_timeout(240))
            .unwrap()
    };

    let killed = start();
    let _held = arrival();
    let mut both = [start(), start()];
    for run in &mut both {
        run.expect_stderr("Waiting for another belljar");
    }
    killed.signal(rustix::process::Signal::KILL);
    drop(arrival());
    let [first, second] = both.map(|run| run.finish().success());
    // Both runs print the same UUID, which with its newline takes 37 bytes.
    assert_eq!((first.len(), &first), (37, &second));
    assert_eq!([user.entries("steps"), user.entries("tmp")], [1, 0]);
    assert!(arrivals.try_recv().is_err());
}

mod slow {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

    use super::*;

    /// A step that succeeds although its download failed is not cached, however that failed. A good
    /// result is.
    #[test]
    fn failed_download_is_not_cached() {
        let user = user();
        let answers = [
            "",
            "HTTP/1.1 503 Busy\r\ncontent-length: 0\r\n\r\n",
            "HTTP/1.1 200 OK\r\ncontent-length: 99\r\n\r\n# cut",
            "HTTP/1.1 200 OK\r\ncontent-length: 10\r\n\r\necho first",
        ];
        let turn = Arc::new(AtomicUsize::new(0));
        let current = Arc::clone(&turn);
        let port = mocks::tcp(move |mut stream| {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            lines.take_while(|line| !line.is_empty()).for_each(drop);
            stream
                .write_all(answers[current.load(SeqCst)].as_bytes())
                .unwrap();
        });
        let step = "wget -qO- http://files.test | sh >/state";
        let build = || {
            let built = build(&user, &format!("FROM small\nRUN {step}"))
                .arg("--allow=files.test")
                .arg(format!("--add-host=files.test:127.0.0.1:{port}"))
                .output();
            let layer = StoredImage::find(&user, &built.success()).top_layer();
            (
                layer["state"].replace("644 0:0", ""),
                built.stderr.contains("(cached)"),
            )
        };
        for index in 0..3 {
            turn.store(index, SeqCst);
            assert_eq!(build(), ("".into(), false), "answer {index}");
        }
        turn.store(3, SeqCst);
        assert_eq!(build(), (" first".into(), false));
        assert_eq!(build(), (" first".into(), true));
    }

    /// The same holds for `setup`, whose whole image is cached too.
    #[test]
    fn setup_reruns_after_failed_download() {
        let user = user();
        let is_up = Arc::new(AtomicUsize::new(0));
        let state = Arc::clone(&is_up);
        let flaky = Mock::start(move |_| match state.load(SeqCst) {
            0 => mocks::reply(502, &[], ""),
            _ => mocks::reply(200, &[], "echo first"),
        });
        let rule = "network.allow = ['files.test']";
        let policy = setup(&user, &["wget -qO- http://files.test | sh >/state"], rule);
        let run = |mock: &Mock| {
            let run = user.run_in("small").arg(&policy);
            mock.route(&["files.test"], run).sh("cat /state").output()
        };
        run(&flaky).assert_stderr(&["may be incomplete. It is not cached"]);
        is_up.store(1, SeqCst);
        assert_eq!(run(&flaky).success(), "first\n");
        is_up.store(0, SeqCst);
        assert_eq!(run(&flaky).success(), "first\n");
    }
}
