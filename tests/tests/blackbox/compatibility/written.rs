//! Files that users wrote for version 0.1.0.

use belljar_tests::{Scratch, tools};

/// `policy check` exits with 0 for what is allowed, 1 for what is denied, and 125 for an error.
#[test]
fn old_policies_decide_the_same() {
    let scratch = Scratch::new();
    let files = tools::source("tests/fixtures/0.1.0");
    let check = |question: &str| {
        let check = scratch
            .belljar(["policy", "check", "--policy"])
            .arg(files.join("policy.toml"));
        check.args(question.split(' '))
    };
    for (question, code) in [
        ("a.b.docs.test", 0),
        ("docs.test", 1),
        ("secret.docs.test", 1),
        ("db.test:5439", 0),
        ("db.test:5440", 1),
        ("192.0.2.7", 0),
        ("https://api.test/v1/items", 0),
        ("-X POST https://api.test/v1/items", 1),
        ("https://api.test/v1/admin/users", 1),
        ("https://git.test/me/other.git/info/refs", 1),
        ("bucket.test", 0),
        ("--path key.pem", 1),
        ("--path public.pem", 0),
        ("--path vendor/a", 1),
    ] {
        assert_eq!(check(question).output().code, code, "{question}");
    }
    for (question, code) in [
        ("bucket.test", 0),
        ("192.0.2.7", 1),
        ("--mode=permissive a.test", 125),
    ] {
        let check = check(question).env("BELLJAR_MACHINE_POLICY", files.join("machine.toml"));
        assert_eq!(check.output().code, code, "{question}");
    }
}

/// A job file and a runner file are still accepted.
#[test]
fn old_job_and_runner_files() {
    let scratch = Scratch::new();
    let files = tools::source("tests/fixtures/0.1.0");
    scratch
        .belljar(["job", "--check"])
        .arg(files.join("job.toml"))
        .output()
        .success();
    let gitlab = scratch
        .belljar(["runner", "gitlab", "--config"])
        .arg(files.join("gitlab.toml"))
        .env(
            "JOB_RESPONSE_FILE",
            scratch.write("job.json", r#"{"id": 1}"#),
        );
    assert!(
        gitlab
            .arg("config")
            .output()
            .success()
            .contains("builds_dir")
    );
}
