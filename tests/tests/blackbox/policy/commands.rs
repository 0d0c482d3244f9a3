//! `belljar policy check`, `import` and `save-preset`.

use belljar_tests::Scratch;
use serde_json::{Value, json};

use super::{assert_contains, check, policy};

#[test]
fn check_url_names_rule() {
    let scratch = Scratch::new();
    let rules = "[network]\nallow = [\n  '*.a.test',\n  { host = 'api.test', methods = ['GET'], paths = ['/v1/**'] },\n]\ndeny = ['x.a.test']";
    scratch.write("p.toml", rules);
    for (question, code, phrase) in [
        (
            "https://B.a.test./x?y#z",
            0,
            "allowed: allow *.a.test (--policy: p.toml:3)",
        ),
        (
            "https://x.a.test",
            1,
            "denied: deny x.a.test (--policy: p.toml:6)",
        ),
        ("https://b.a.test@c.test/", 1, "--allow c.test"),
        ("b.a.test:22", 1, "--allow b.a.test:22"),
        ("https://api.test/v1/a", 0, "p.toml:4"),
        ("https://api.test/v1/a -X post", 1, "no rule"),
        ("https://api.test/v1/%2e%2e/admin", 1, "`..` segment"),
        ("c.test --mode permissive", 0, "mode permissive"),
        ("x.a.test --mode permissive", 1, "deny x.a.test"),
        ("c.test --mode ask", 1, "held"),
        ("http://127.1/ --allow 127.0.0.1", 1, "loopback"),
    ] {
        assert_contains(
            &check(&scratch, &format!("{question} --policy p.toml"), code),
            &[phrase],
        );
    }
    let answer: Value =
        serde_json::from_str(&check(&scratch, "x.a.test --policy p.toml --json", 1)).unwrap();
    assert_eq!(
        answer,
        json!({ "decision": "deny", "rule": "deny x.a.test", "origin": { "layer": "file", "file": "p.toml", "line": 6 } })
    );
    policy(&scratch, "check *.a.test")
        .output()
        .assert_refused(&["not one host"]);
}

#[test]
fn check_path_names_rule() {
    let scratch = Scratch::new();
    scratch.write(
        "belljar.toml",
        "[files]\nhide = ['*.pem']\nreadonly = ['vendor/']",
    );
    scratch.host("ln -s .. up");
    for (path, code, phrase) in [
        ("d/key.pem", 1, "hide: *.pem (project: "),
        (
            scratch.workspace.join("d/../vendor/a").to_str().unwrap(),
            1,
            "belljar.toml:3",
        ),
        (".git/hooks/pre-commit", 0, "hold: by default"),
        ("src/a", 0, "share"),
        ("../a", 1, "outside"),
        ("up/home", 1, "outside"),
    ] {
        assert_contains(&check(&scratch, &format!("--path {path}"), code), &[phrase]);
    }
}

/// Importing another tool's file gives a report, and a policy that decides as the original does.
#[test]
fn import_other_tools_policies() {
    let scratch = Scratch::new();
    let workspace = scratch.workspace.display();
    for (format, text) in [
        ("Claude Code", "\u{feff}{\r\n// mine\r\n\"permissions\": {\"allow\": [\"WebFetch(domain:A.test.)\"], \"deny\": [\"Read(./key)\"]},\r\n}".to_owned()),
        ("sandbox-runtime", r#"{"network": {"allowedDomains": ["a.test"], "deniedDomains": []}, "filesystem": {"denyRead": ["key"], "allowWrite": ["."], "denyWrite": []}}"#.to_owned()),
        ("Codex", "default_permissions = 'p'\nfeatures.network_proxy = true\n[permissions.p]\nextends = ':workspace'\nfilesystem.':workspace_roots'.key = 'deny'\nnetwork = { enabled = true, domains = { 'a.test' = 'allow' } }".to_owned()),
        ("MXC", format!(r#"{{"version": "0.7.0-alpha", "network": {{"allowedHosts": ["a.test"]}}, "filesystem": {{"readwritePaths": ["{workspace}"], "deniedPaths": ["{workspace}/key"]}}}}"#)),
    ] {
        scratch.write(scratch.outside("theirs"), text);
        let imported = policy(&scratch, "import ../theirs").output();
        imported.assert_stderr(&[&format!("a policy for {format}"), "carried over: allow"]);
        scratch.write(scratch.outside("ours"), imported.success());
        for file in ["../theirs", "../ours"] {
            for (question, code) in [("a.test", 0), ("b.test", 1), ("--path key", 1), ("--path src/a", 0)] {
                check(&scratch, &format!("{question} --policy {file}"), code);
            }
        }
        let report: Value = serde_json::from_str(&policy(&scratch, "import ../theirs --json").output().success()).unwrap();
        assert!(report["report"].as_array().unwrap().iter().any(|finding| finding["outcome"] == "carried-over"));
    }
}

/// A saved preset holds the rules from the flags, and is not overwritten by accident.
#[test]
fn save_preset() {
    let scratch = Scratch::new();
    scratch.write(
        scratch.home.join(super::USER_FILE),
        "network.allow = ['user.test']",
    );
    policy(&scratch, "save-preset work --allow a.test")
        .output()
        .success();
    check(&scratch, "a.test", 1);
    assert_contains(
        &check(&scratch, "a.test --preset work", 0),
        &["presets/work.toml:3"],
    );

    policy(&scratch, "save-preset work --allow b.test")
        .output()
        .assert_refused(&["--force"]);
    policy(&scratch, "save-preset work --preset work --allow b.test")
        .output()
        .success();
    let saved = scratch.read(scratch.home.join(".config/belljar/presets/work.toml"));
    assert_eq!(
        saved,
        "[network]\nallow = [\n  \"a.test\",\n  \"b.test\",\n]\n"
    );

    policy(&scratch, "save-preset claude --allow a.test")
        .output()
        .assert_refused(&["built-in"]);
    policy(&scratch, "save-preset ../x --allow a.test")
        .output()
        .assert_refused(&["preset's name"]);
    policy(&scratch, "save-preset empty")
        .output()
        .assert_refused(&["no network rule"]);
    policy(&scratch, "show --preset wrok")
        .output()
        .assert_refused(&["did you mean `work`?"]);
}

/// Allowing a host on which anyone can receive data prints a warning.
#[test]
fn warns_of_public_upload_host() {
    let ran = policy(&Scratch::new(), "show --allow storage.googleapis.com").output();
    ran.success();
    ran.assert_stderr(&["anyone can receive data on storage.googleapis.com"]);
}
