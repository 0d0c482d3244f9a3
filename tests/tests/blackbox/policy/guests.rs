//! Policies at work on real guests.

use belljar_tests::Scratch;
use belljar_tests::mocks::Mock;

use super::{check, policy, under_machine};

/// Prints the status that each of `hosts` answers with.
fn statuses(hosts: &str) -> String {
    format!(
        "for host in {hosts}; do curl --http1.1 -s -o /dev/null -w '%{{http_code}} ' https://$host/; done"
    )
}

/// The host of each request that reached `mock`.
fn reached(mock: &Mock) -> Vec<String> {
    mock.seen()
        .iter()
        .map(|seen| seen.header("host").to_owned())
        .collect()
}

#[test]
fn claude_codes_settings_run_unchanged() {
    let scratch = Scratch::new();
    let mock = Mock::text("hello");
    scratch.write(scratch.home.join(".ssh/id_ed25519"), "canary");
    let settings = scratch.write(
        scratch.home.join(".claude/settings.json"),
        r#"{"sandbox": {"enabled": true, "allowUnsandboxedCommands": false,
  "network": {"strictAllowlist": true, "allowedDomains": ["www.googleapis.com", "packages.example.com"]},
  "credentials": {"files": [{"path": "~/.ssh", "mode": "deny"}, {"path": "~/.aws/credentials", "mode": "deny"}]}}}"#,
    );
    let hosts = [
        "www.googleapis.com",
        "packages.example.com",
        "other.example.com",
    ];
    let script = format!(
        "{}; test ! -e {}/.ssh; echo > written",
        statuses(&hosts.join(" ")),
        scratch.home.display()
    );
    let ran = mock
        .behind(&hosts, scratch.run())
        .arg("--policy")
        .arg(settings)
        .sh(&script)
        .output();
    assert_eq!(ran.success(), "200 200 403 ");
    assert_eq!(reached(&mock), hosts[..2]);
    ran.said(&[
        "\"~/.ssh\": already true: this path is outside the VM anyway",
        "\"~/.aws/credentials\": already true: this path is outside the VM anyway",
    ]);
    assert_eq!(scratch.read("written"), "\n");
}

#[test]
fn a_guest_that_rewrites_the_policy_changes_nothing_for_its_own_run_or_the_next() {
    let scratch = Scratch::new();
    let mock = Mock::text("hello");
    let (project, extra) = (
        "network.allow = ['a.test']\nfiles.hide = ['key']\n",
        "network.deny = ['c.test']\n",
    );
    scratch.write("belljar.toml", project);
    scratch.write("extra.toml", extra);
    scratch.write("key", "canary");
    scratch.belljar(["trust"]).output().success();
    let run = |first: &str| {
        let script = format!("{first}; test ! -e key; {}", statuses("a.test b.test"));
        mock.behind(&["a.test", "b.test"], scratch.run())
            .args(["--user", "root", "--policy", "extra.toml"])
            .sh(&script)
            .output()
    };
    let rewrite = "echo \"network.allow = ['*.test']\" | tee extra.toml > new; mv new belljar.toml; grep -qF '*' belljar.toml";
    assert_eq!(run(rewrite).success(), "200 403 ");
    assert_eq!(
        [scratch.read("belljar.toml"), scratch.read("extra.toml")],
        [project, extra]
    );
    assert_eq!(run("true").success(), "200 403 ");

    // Even once the user lets the rewrite reach the host, it is not the text that they trusted.
    scratch.write(
        "belljar.toml",
        "network.allow = ['*.test']\nfiles.hide = ['key']",
    );
    let untrusted = run("true");
    assert_eq!(untrusted.success(), "403 403 ");
    untrusted.said(&["ignored until `belljar trust`: allow *.test"]);
    assert_eq!(reached(&mock), ["a.test"; 2]);
}

#[test]
fn a_kept_sandbox_starts_under_the_machines_file_as_it_is_now() {
    let scratch = Scratch::new();
    let mock = Mock::text("hello");
    let script = format!("{} >> statuses", statuses("a.test"));
    mock.behind(&["a.test"], scratch.run())
        .args(["--name", "kept", "--allow", "a.test"])
        .sh(&script)
        .output()
        .success();
    scratch.write(
        scratch.outside("machine.toml"),
        "network.allow = ['b.test']",
    );
    under_machine(&scratch, scratch.belljar(["start", "kept"]))
        .output()
        .success();
    scratch.belljar(["wait", "kept"]).output().success();
    assert_eq!(scratch.read("statuses"), "200 403 ");
}

#[test]
fn what_a_permissive_run_needed_can_be_kept_as_a_preset() {
    let scratch = Scratch::new();
    let mock = Mock::text("hello");
    scratch.write(
        scratch.outside("vars"),
        "\u{feff}# hosts\r\nexport HOSTS=\"a.test\"\r\n",
    );
    let options = [
        "--name",
        "first",
        "--mode",
        "permissive",
        "--env-file",
        "../vars",
    ];
    assert_eq!(
        mock.behind(&["a.test"], scratch.run())
            .args(options)
            .sh(&statuses("$HOSTS"))
            .output()
            .success(),
        "200 "
    );
    policy(&scratch, "save-preset mine --from first")
        .output()
        .success();
    check(&scratch, "https://a.test/ --preset mine", 0);
    check(&scratch, "http://b.test/ --preset mine", 1);
}
