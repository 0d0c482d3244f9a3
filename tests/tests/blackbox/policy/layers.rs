//! Which files are read, and what each may do.

use std::os::unix::fs::symlink;

use belljar_tests::{Pty, Scratch};

use super::{USER_FILE, assert_has, check, policy, under_machine};

#[test]
fn show_gives_the_layer_file_and_line_of_each_rule_and_reads_back_the_same() {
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

#[test]
fn a_project_widens_only_while_its_very_text_is_trusted_in_that_directory() {
    let scratch = Scratch::new();
    let text = "[network]\nallow = ['a.test']\ndeny = ['b.test']\n[secrets.T]\nhosts = ['a.test']\ncommand = ['pass', 'show']";
    scratch.write("belljar.toml", text);
    let untrusted = policy(&scratch, "check a.test").output();
    untrusted.exited(1);
    untrusted.said(&[
        "ignored until `belljar trust`: allow a.test",
        "belljar.toml:2",
    ]);
    check(&scratch, "b.test --allow b.test", 1);

    let widened = scratch.belljar(["trust"]).output().success();
    assert_has(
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

#[test]
fn on_a_terminal_trust_asks_and_pins_only_what_it_showed() {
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

#[test]
fn neither_flags_nor_trust_lift_the_machines_file() {
    let scratch = Scratch::new();
    let machine = "[network]\nallow = ['a.test']\n[ceiling]\nforbid = ['permissive', 'no-jail', 'volumes', 'add-host', 'host-ports']";
    scratch.write(scratch.outside("machine.toml"), machine);
    scratch.write("belljar.toml", "network.allow = ['b.test']");
    assert_has(
        &under_machine(&scratch, scratch.belljar(["trust"]))
            .output()
            .success(),
        &["goes beyond what this machine allows"],
    );
    check(&scratch, "a.test", 0);
    assert_has(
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
        under_machine(&scratch, scratch.run())
            .args(options)
            .sh("true")
            .output()
            .refused(&["forbidden on this machine", "machine.toml:4"]);
    }
    scratch.write(
        scratch.outside("machine.toml"),
        "ceiling.forbid = ['emulation']",
    );
    under_machine(&scratch, scratch.belljar(["run", "--vmm", "qemu"]))
        .sh("true")
        .output()
        .refused(&["forbidden on this machine"]);
}

#[test]
fn a_layer_that_is_broken_stops_the_start_and_is_never_taken_as_empty() {
    let scratch = Scratch::new();
    let project = scratch.workspace.join("belljar.toml");
    let refused = |phrases: &[&str]| {
        scratch
            .run()
            .args(["--allow", "a.test"])
            .sh("true")
            .deadline(60)
            .output()
            .refused(phrases);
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
        .refused(&["missing.toml"]);
    policy(&scratch, "show --policy /dev/zero")
        .output()
        .refused(&["4 MB"]);
    scratch.write(&project, "");
    check(&scratch, "a.test", 1);
    assert!(scratch.sandboxes().is_empty());
}

#[test]
fn what_a_policy_points_at_in_the_workspace_is_guarded() {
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
    assert_has(
        &policy(&scratch, "show --policy link/rules[1].toml")
            .output()
            .success(),
        &["\"/link\""],
    );
}

#[test]
fn an_env_file_and_each_link_from_the_users_own_files_are_held() {
    let scratch = Scratch::new();
    scratch.host("touch vars dotfile; ln -s dotfile hop; mkdir -p ~/.config/belljar; ln -s $PWD/hop ~/.config/belljar/policy.toml");
    let shown = policy(&scratch, "show --env-file vars").output().success();
    assert_has(
        &shown,
        &["hold = [", "\"/vars\"", "\"/hop\"", "\"/dotfile\""],
    );
}

#[test]
fn a_repositorys_claude_settings_bind_no_secret_even_behind_a_link() {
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

#[test]
fn neither_a_second_file_nor_an_untrusted_hold_loosens_a_path() {
    let scratch = Scratch::new();
    scratch.write("belljar.toml", "files.hold = ['*']");
    assert_has(&check(&scratch, "--path node_modules/a", 0), &["local"]);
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
