//! Which policy files are read, and what each is allowed to do.
//!
//! Each file is a layer of the policy, as are the flags. A held path is one whose changes reach the
//! host only through `belljar apply`, and a hidden path is one that the guest cannot see.

use std::os::unix::fs::symlink;

use belljar_tests::{Pty, Scratch};

use super::{USER_FILE, assert_contains, check, policy};

/// `policy show` gives each rule's layer, file and line, and its output works as an equivalent
/// policy.
#[test]
fn show_gives_rule_origins() {
    let scratch = Scratch::new();
    scratch.write(
        scratch.outside("machine.toml"),
        "[network]\ndeny = ['m.test']",
    );
    scratch.write(
        scratch.home.join(USER_FILE),
        "\n[network]\nallow = ['*.test']",
    );
    scratch.write("belljar.toml", "[files]\nhide = [\n  '.env',\n]");
    scratch.write(scratch.outside("extra.toml"), "resources.cpus = 3");
    let shown = policy(&scratch, "show --policy ../extra.toml --deny f.test")
        .output()
        .success();
    let origin = |rule: &str| {
        let line = shown.lines().find(|line| line.contains(rule)).unwrap();
        line.split_once("# ")
            .unwrap()
            .1
            .replace(scratch.outside("").to_str().unwrap(), "")
    };
    assert_eq!(
        ["m.test", "*.test", ".env", "cpus", "f.test"].map(origin),
        [
            "machine: machine.toml:2",
            "user: home/.config/belljar/policy.toml:3",
            "project: project/belljar.toml:3",
            "--policy: ../extra.toml:1",
            "flags",
        ]
    );

    let elsewhere = Scratch::new();
    elsewhere.write(elsewhere.outside("shown.toml"), shown);
    for (question, code) in [
        ("a.test", 0),
        ("m.test", 1),
        ("f.test", 1),
        ("a.org", 1),
        ("--path .env", 1),
        ("--path a", 0),
    ] {
        check(
            &elsewhere,
            &format!("{question} --policy ../shown.toml"),
            code,
        );
    }
}

/// A project's file widens the policy only while that exact text is trusted in that directory.
#[test]
fn trust_pins_text_and_directory() {
    let scratch = Scratch::new();
    let text = "[network]\nallow = ['a.test']\ndeny = ['b.test']\n[secrets.T]\nhosts = ['a.test']\ncommand = ['pass', 'show']";
    scratch.write("belljar.toml", text);
    let untrusted = policy(&scratch, "check a.test").output();
    untrusted.exited(1);
    untrusted.assert_stderr(&[
        "ignored until `belljar trust`: allow a.test",
        "belljar.toml:2",
    ]);
    check(&scratch, "b.test --allow b.test", 1);

    let widened = scratch.belljar(["trust"]).output().success();
    assert_contains(
        &widened,
        &[
            "line 2: allow a.test",
            r#"["pass", "show"], run outside the sandbox"#,
        ],
    );
    assert!(!widened.contains("b.test"));
    check(&scratch, "a.test", 0);
    assert_eq!(scratch.host("ls -A"), "belljar.toml\n");

    scratch.write("copy/belljar.toml", text);
    policy(&scratch, "check a.test")
        .dir(scratch.workspace.join("copy"))
        .output()
        .exited(1);
    scratch.write("belljar.toml", format!("{text}\n"));
    check(&scratch, "a.test", 1);

    scratch.belljar(["trust"]).output().success();
    scratch.belljar(["trust", "--revoke"]).output().success();
    check(&scratch, "a.test", 1);
}

/// On a terminal `trust` asks first, and trusts only the text that it showed.
#[test]
fn trust_prompt_pins_shown_text() {
    let scratch = Scratch::new();
    for (answer, edit, exit, checked) in [
        ("n\n", false, 1, 1),
        ("y\n", true, 0, 1),
        ("y\n", false, 0, 0),
    ] {
        scratch.belljar(["trust", "--revoke"]).output().success();
        scratch.write("belljar.toml", "network.allow = ['a.test']");
        let (pty, mut trust) = Pty::start(scratch.belljar(["trust"]), 100, 30);
        trust.expect("trust it?");
        if edit {
            scratch.write("belljar.toml", "network.allow = ['*.test']");
        }
        pty.press(answer);
        trust.finish().exited(exit);
        check(&scratch, "a.test", checked);
    }
}

/// Workspace files that a policy refers to are held or hidden.
#[test]
fn referenced_files_are_guarded() {
    let scratch = Scratch::new();
    scratch.write(
        "ci/rules[1].toml",
        "image = './root.tar'\nsecrets.A = { hosts = ['a.test'], file = 'key' }",
    );
    symlink("ci", scratch.workspace.join("link")).unwrap();
    for (path, expected) in [
        ("ci/rules[1].toml", "hold"),
        ("ci/root.tar", "hold"),
        ("ci/key", "hide"),
        ("ci/other", "share"),
    ] {
        let answer = policy(
            &scratch,
            &format!("check --policy ci/rules[1].toml --path {path}"),
        )
        .output()
        .text();
        assert!(answer.starts_with(expected), "{path}: {answer}");
    }
    assert_contains(
        &policy(&scratch, "show --policy link/rules[1].toml")
            .output()
            .success(),
        &["\"/link\""],
    );
}

/// An env file is held, and so is each link on the way from the user's policy file into the
/// workspace.
#[test]
fn env_file_and_links_are_held() {
    let scratch = Scratch::new();
    scratch.host("touch vars dotfile; ln -s dotfile hop; mkdir -p ~/.config/belljar; ln -s $PWD/hop ~/.config/belljar/policy.toml");
    let shown = policy(&scratch, "show --env-file vars").output().success();
    assert_contains(
        &shown,
        &["hold = [", "\"/vars\"", "\"/hop\"", "\"/dotfile\""],
    );
}

/// A repository's Claude Code settings cannot bind a secret, even through a link.
#[test]
fn repo_settings_bind_no_secret() {
    let scratch = Scratch::new();
    let settings = r#"{"sandbox": {"network": {"allowedDomains": ["a.test"]}, "credentials": {"envVars": [{"name": "T", "mode": "mask"}]}}}"#;
    scratch.write("cfg/settings.json", settings);
    scratch.write(scratch.home.join(".claude/settings.json"), settings);
    symlink("cfg", scratch.workspace.join(".claude")).unwrap();
    let binds = |file| {
        policy(&scratch, &format!("show --policy {file}"))
            .output()
            .success()
            .contains("[secrets.T]")
    };
    assert_eq!(
        [".claude/settings.json", "../home/.claude/settings.json"].map(binds),
        [false, true]
    );
}

/// Neither a second policy file nor an untrusted `hold` rule loosens what happens to a path.
#[test]
fn path_rules_cannot_be_loosened() {
    let scratch = Scratch::new();
    scratch.write("belljar.toml", "files.hold = ['*']");
    assert_contains(&check(&scratch, "--path node_modules/a", 0), &["local"]);
    scratch.write("first.toml", "files.readonly = ['vendor/']");
    scratch.write(
        "second.json",
        r#"{"filesystem": {"allowWrite": ["./vendor"]}}"#,
    );
    check(&scratch, "--path vendor/a --policy second.json", 0);
    check(
        &scratch,
        "--path vendor/a --policy first.toml --policy second.json",
        1,
    );
}
