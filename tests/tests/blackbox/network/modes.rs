//! Learning a policy, answering questions, and changing a sandbox that runs.

use belljar_tests::Scratch;
use belljar_tests::mocks::Mock;

use super::policy;

const HOSTS: [&str; 4] = ["one.test", "two.test", "three.test", "denied.test"];
/// Fetches each host that it is sent, and numbers its answers.
const FETCHER: &str = r#"n=0; echo ready; while read -r host; do
    n=$((n + 1)); curl -sS -o /dev/null -w "$n:%{http_code}\n" "http://$host/"; done"#;

#[test]
fn the_policy_suggested_after_learning_makes_the_same_run_pass() {
    let (scratch, mock) = (Scratch::new(), Mock::text("ok"));
    let run = |flags: &[&str]| {
        let run = mock.behind(&HOSTS, scratch.run()).args(flags).sh(FETCHER);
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
    learned.said(&["belljar policy suggest learned"]);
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
        run(&[&policy(&scratch, &suggest("learned"))]).success(),
        passed
    );
}

#[test]
fn watch_takes_once_always_and_never_and_allow_saves_for_later_runs() {
    let (scratch, mock) = (Scratch::new(), Mock::text("ok"));
    let run = || mock.behind(&HOSTS, scratch.run());
    let mut guest = run()
        .args(["--mode=ask", "--deny=denied.test", "--name=asker"])
        .sh(FETCHER)
        .start();
    guest.expect("ready");
    guest.write("one.test\n");
    guest.expect_error("holding one.test:80 (no rule allows it). To answer: belljar watch asker");
    assert_eq!(mock.connections(), 0);

    let mut watch = scratch.belljar(["watch", "asker"]).start();
    watch.expect_error("may asker reach one.test:80 (GET /)?");
    watch.write("once\nalways\nnever\n");
    guest.write("one.test\none.test\ntwo.test\ntwo.test\nthree.test\n");
    guest.expect("1:200\n2:200\n3:200\n4:403\n5:403\n");
    watch.expect_error("may asker reach three.test:80");
    scratch
        .belljar(["allow", "asker", "denied.test"])
        .output()
        .refused(&["no rule lifts deny denied.test"]);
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
        .refused(&["not running", "--save"]);
    let later = run()
        .sh(FETCHER)
        .output_with("three.test\none.test\n".into());
    assert_eq!(later.success(), "ready\n1:200\n2:403\n");
}
