//! The network modes `learn`, `permissive` and `ask`, and changing the rules of a running sandbox.
//!
//! For traffic that no rule matches, `learn` refuses and records it, `permissive` lets it through,
//! and `ask` waits for the user's answer.

use belljar_tests::Scratch;
use belljar_tests::mocks::Mock;

use super::policy_flag;

const HOSTS: [&str; 4] = ["one.test", "two.test", "three.test", "denied.test"];
/// A script that fetches each host name on its stdin, and prints the numbered status codes.
const FETCHER: &str = r#"n=0; echo ready; while read -r host; do
    n=$((n + 1)); curl -sS -o /dev/null -w "$n:%{http_code}\n" "http://$host/"; done"#;

/// The policy that is suggested after a `learn` run lets the same run pass.
#[test]
fn learned_policy_passes_same_run() {
    let scratch = Scratch::new();
    let mock = Mock::text("ok");
    let run = |flags: &[&str]| {
        let run = mock.route(&HOSTS, scratch.run()).args(flags).sh(FETCHER);
        run.output_with("one.test\ntwo.test:8080\ndenied.test\n".into())
    };
    let suggest = |name| {
        scratch
            .belljar(["policy", "suggest", name])
            .output()
            .success()
    };

    let learned = run(&["--mode=learn", "--deny=denied.test", "--name=learned"]);
    assert_eq!(
        (learned.success().as_str(), mock.connections()),
        ("ready\n1:403\n2:403\n3:403\n", 0)
    );
    learned.assert_stderr(&["belljar policy suggest learned"]);
    let passed = "ready\n1:200\n2:200\n3:403\n";
    assert_eq!(
        run(&[
            "--mode=permissive",
            "--deny=denied.test",
            "--name=permitted"
        ])
        .success(),
        passed
    );
    assert_eq!(suggest("learned"), suggest("permitted"));
    assert_eq!(
        run(&[&policy_flag(&scratch, &suggest("learned"))]).success(),
        passed
    );
}

/// `belljar watch` accepts the answers once, always and never, and `allow --save` applies to later
/// runs.
#[test]
fn watch_and_allow() {
    let scratch = Scratch::new();
    let mock = Mock::text("ok");
    let run = || mock.route(&HOSTS, scratch.run());
    let mut guest = run()
        .args(["--mode=ask", "--deny=denied.test", "--name=asker"])
        .sh(FETCHER)
        .start();
    guest.expect("ready");
    guest.write("one.test\n");
    guest.expect_stderr("holding one.test:80 (no rule allows it). To answer: belljar watch asker");
    assert_eq!(mock.connections(), 0);

    let mut watch = scratch.belljar(["watch", "asker"]).start();
    watch.expect_stderr("may asker reach one.test:80 (GET /)?");
    watch.write("once\nalways\nnever\n");
    guest.write("one.test\none.test\ntwo.test\ntwo.test\nthree.test\n");
    guest.expect("1:200\n2:200\n3:200\n4:403\n5:403\n");
    watch.expect_stderr("may asker reach three.test:80");
    scratch
        .belljar(["allow", "asker", "denied.test"])
        .output()
        .assert_refused(&["deny denied.test (flags) takes precedence"]);
    scratch
        .belljar(["allow", "--save", "asker", "three.test"])
        .output()
        .success();
    guest.expect("6:200");
    guest.finish().success();
    let watched = watch.finish();
    assert_eq!(watched.stderr.matches("may asker reach").count(), 4);
    assert!(watched.success().contains("two.test:80"));

    scratch
        .belljar(["allow", "asker", "two.test"])
        .output()
        .assert_refused(&["not running", "--save"]);
    let mut later = run().arg("--name=later").sh(FETCHER).start();
    later.write("three.test\none.test\n");
    later.expect("ready\n1:200\n2:403\n");

    // The rule goes from the running sandbox, from its next start and from the saved rules.
    let remove = |words: &[&str]| scratch.belljar(["allow", "--remove"]).args(words).output();
    remove(&["later", "three.test"]).success();
    later.write("three.test\n");
    later.expect("3:403\n");
    later.finish().success();
    remove(&["later", "three.test"]).assert_refused(&["later has no rule for exactly three.test"]);
    let check = || scratch.belljar(["policy", "check", "three.test"]).output();
    check().exited(1);

    let save = scratch.belljar(["allow", "--save", "later", "three.test"]);
    save.output().success();
    check().success();
    scratch.write(
        scratch.home.join(".config/belljar/policy.toml"),
        "network.allow = ['*.test']",
    );
    let removed = remove(&["three.test"]);
    removed.success();
    removed.assert_stderr(&["no longer saved", "still have allow *.test (user: "]);
    remove(&["three.test"]).assert_refused(&["no rule for exactly three.test is saved"]);
}
