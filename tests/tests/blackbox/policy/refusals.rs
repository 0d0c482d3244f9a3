//! Policies that stop a start.

use std::os::unix::fs::symlink;

use belljar_tests::Scratch;

use super::{assert_contains, check, policy, with_system_policy};

/// An imported restriction that cannot be enforced stops the start.
#[test]
fn unenforceable_restriction() {
    let scratch = Scratch::new();
    scratch.write(
        "settings.json",
        r#"{"sandbox": {"network": {"httpProxyPort": 3128}}}"#,
    );
    scratch
        .run()
        .args(["--policy", "settings.json"])
        .sh("true")
        .output()
        .assert_refused(&["settings.json:1:26", "cannot enforce"]);
}

/// Neither flags nor trust override the system policy.
#[test]
fn system_policy_cannot_be_lifted() {
    let scratch = Scratch::new();
    let system_policy = "[network]\nallow = ['a.test']\n[ceiling]\nforbid = ['permissive', 'no-jail', 'volumes', 'add-host', 'host-ports']";
    scratch.write(scratch.outside("machine.toml"), system_policy);
    scratch.write("belljar.toml", "network.allow = ['b.test']");
    assert_contains(
        &with_system_policy(&scratch, scratch.belljar(["trust"]))
            .output()
            .success(),
        &["exceeds what the system policy allows"],
    );
    check(&scratch, "a.test", 0);
    assert_contains(
        &check(&scratch, "b.test --allow b.test", 1),
        &["machine.toml"],
    );

    let volume = format!(
        "{}:/data",
        scratch.write(scratch.outside("data/a"), "").display()
    );
    for options in [
        &["--mode", "permissive"][..],
        &["--no-jail"],
        &["-v", &volume],
        &["--add-host", "a.test:127.0.0.1"],
        &["--host-port", "9"],
    ] {
        with_system_policy(&scratch, scratch.run())
            .args(options)
            .sh("true")
            .output()
            .assert_refused(&["forbidden by the system policy", "machine.toml:4"]);
    }
    scratch.write(
        scratch.outside("machine.toml"),
        "ceiling.forbid = ['emulation']",
    );
    with_system_policy(&scratch, scratch.belljar(["run", "--vmm", "qemu"]))
        .sh("true")
        .output()
        .assert_refused(&["forbidden by the system policy"]);
}

/// A broken policy file stops the start, and is never treated as empty.
#[test]
fn broken_policy_file() {
    let scratch = Scratch::new();
    let project = scratch.workspace.join("belljar.toml");
    let refused = |phrases: &[&str]| {
        scratch
            .run()
            .args(["--allow", "a.test"])
            .sh("true")
            .timeout(60)
            .output()
            .assert_refused(phrases);
        std::fs::remove_file(&project).unwrap();
    };
    scratch.write(&project, "[network]\n  denny = ['a.test']");
    refused(&["belljar.toml:2:3", "did you mean `deny`?"]);
    scratch.write(&project, b"# fine\n# caf\xe9\n");
    refused(&["line 2 is not UTF-8"]);
    scratch.write(&project, "é".repeat(3_000_000));
    refused(&["4 MB"]);
    symlink("gone", &project).unwrap();
    refused(&["cannot read", "belljar.toml"]);
    symlink(
        scratch.write(scratch.home.join("token"), "canary"),
        &project,
    )
    .unwrap();
    assert!(
        !String::from_utf8_lossy(policy(&scratch, "show").output().stderr.as_ref())
            .contains("canary")
    );
    refused(&["link out of the workspace"]);
    scratch.host("mkfifo belljar.toml");
    refused(&["not a regular file"]);

    policy(&scratch, "show --policy missing.toml")
        .output()
        .assert_refused(&["missing.toml"]);
    policy(&scratch, "show --policy /dev/zero")
        .output()
        .assert_refused(&["4 MB"]);
    scratch.write(&project, "");
    check(&scratch, "a.test", 1);
    assert!(scratch.sandboxes().is_empty());
}
