//! `belljar init`.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use belljar_tests::{Pty, Scratch, TestCommand};
use serde_json::Value;

const MANIFEST: &str = r#"{"scripts": {"test": "node --test", "dev": "vite"}}"#;
const LOCK_FILE: &str = r#"{"packages": {"a": {"resolved": "https://files.test/a.tgz"}}}"#;

/// Returns `belljar WORDS` on a host that has no package manager to ask, which would take seconds.
fn belljar(scratch: &Scratch, words: &str) -> TestCommand {
    let programs = scratch.outside("programs");
    scratch.belljar(words.split(' ')).env("PATH", programs)
}

fn node_project() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("package.json", MANIFEST);
    scratch.write("package-lock.json", LOCK_FILE);
    scratch
}

/// Returns the policy of a run in the workspace. Asserts that nothing waits for trust.
fn policy(scratch: &Scratch) -> Value {
    let shown = belljar(scratch, "policy show --json").output();
    assert!(
        !shown.stderr.contains("until `belljar trust`"),
        "{}",
        shown.stderr
    );
    serde_json::from_str(&shown.success()).unwrap()
}

#[test]
fn writes_trusts_and_names_commands() {
    let scratch = node_project();
    let unasked = belljar(&scratch, "init").output();
    unasked.exited(125);
    unasked.assert_stderr(&["add --yes"]);
    assert!(!scratch.workspace.join("belljar.toml").exists());

    let printed = belljar(&scratch, "init --yes").output().success();
    assert!(
        printed.starts_with(&scratch.read("belljar.toml")),
        "{printed}"
    );
    for shown in ["tool node", "preset packages", "publish port 5173"] {
        assert!(printed.contains(shown), "{printed}");
    }
    assert!(printed.ends_with("  belljar run -- npm ci\n  belljar run -- npm test\n"));
    let policy = policy(&scratch);
    assert_eq!(policy["tools"][0], "node");
    assert_eq!(policy["network"]["presets"][0], "packages");
    belljar(&scratch, "policy check files.test")
        .output()
        .exited(1);

    // The same file is only trusted again, as on a colleague's computer.
    belljar(&scratch, "trust --revoke").output().success();
    belljar(&scratch, "init --yes").output().success();
    assert_eq!(self::policy(&scratch), policy);
}

#[test]
fn keeps_an_existing_file() {
    let scratch = node_project();
    let theirs = "network.allow = ['theirs.test']";
    let path = scratch.write("belljar.toml", theirs);
    let refuse = || {
        let refused = belljar(&scratch, "init --yes").output();
        refused.exited(125);
        refused.assert_stderr(&["left as it is"]);
    };
    refuse();
    assert_eq!(scratch.read("belljar.toml"), theirs);
    belljar(&scratch, "policy check theirs.test")
        .output()
        .exited(1);

    fs::remove_file(&path).unwrap();
    symlink(scratch.outside("planted"), &path).unwrap();
    refuse();
    assert!(!scratch.outside("planted").exists());
}

/// On a terminal the user decides on the project's hosts, and on replacing a file.
#[test]
fn asks_on_a_terminal() {
    let scratch = node_project();
    let canary = scratch.write(scratch.outside("canary"), "# mine");
    symlink(&canary, scratch.workspace.join("belljar.toml")).unwrap();
    for (answer, code) in [("n\n", 1), ("y\n", 0)] {
        let (pty, mut init) = Pty::start(belljar(&scratch, "init"), 120, 40);
        init.expect("files.test");
        init.expect("allow them?");
        pty.press("y\n");
        init.expect("replace the belljar.toml");
        pty.press(answer);
        init.finish().exited(code);
        let check = belljar(&scratch, "policy check files.test").output();
        check.exited(code);
    }
    assert_eq!(scratch.read(&canary), "# mine");
}

/// The project names programs to run, on the `PATH` and in its settings, and paths of the host.
#[test]
fn hostile_project_gains_nothing() {
    let scratch = node_project();
    let ran = scratch.outside("ran");
    let script = format!("#!/bin/sh\necho \"$0\" >>{}\n", ran.display());
    let programs = [
        "node", "npm", "python3", "pip", "pip3", "cargo", "go", "git", "mvn",
    ];
    let programs = programs.map(|name| format!("bin/{name}"));
    for name in programs
        .iter()
        .map(String::as_str)
        .chain(["gradlew", "setup.py"])
    {
        let path = scratch.write(name, &script);
        fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
    }
    scratch.write("build.gradle", "");
    let dev_container = serde_json::json!({
        "image": "images.test/theirs",
        "initializeCommand": "bin/node",
        "mounts": ["type=bind,source=${localEnv:HOME}/notes,target=/notes"],
        "remoteEnv": { "A": "${localEnv:TOKEN}", "NODE_OPTIONS": "--require ./a.js" },
        "forwardPorts": [5432],
    });
    scratch.write(".devcontainer.json", dev_container.to_string());
    scratch.write(".npmrc", "registry=https://registry.test/");
    let private = scratch.write(scratch.outside("private/version"), "31337");
    symlink(&private, scratch.workspace.join(".nvmrc")).unwrap();
    scratch.write(".python-version", private.to_str().unwrap());

    let init = belljar(&scratch, "init --yes").env("PATH", scratch.workspace.join("bin"));
    let init = init.env("TOKEN", "31337").output();
    let printed = init.success();
    init.assert_stderr(&[".nvmrc: it is a symlink that leads out"]);
    assert!(!ran.exists(), "{}", scratch.read(&ran));
    assert!(
        !printed.contains("31337") && !printed.contains("private"),
        "{printed}"
    );

    let policy = policy(&scratch);
    assert_eq!(
        policy["tools"],
        serde_json::json!(["java", "node", "python"])
    );
    assert_eq!(policy["volumes"], serde_json::json!([]));
    assert_eq!(policy["env"], serde_json::json!({}));
    assert_eq!(policy["image"], Value::Null);
    assert_eq!(policy["network"]["publish"].as_array().unwrap().len(), 1);
    for rule in policy["network"]["allow"].as_array().unwrap() {
        let host = rule["value"]["host"].as_str().unwrap();
        assert!(!host.ends_with(".test") && printed.contains(host), "{host}");
    }
    for offered in [
        "registry.test",
        "~/notes:/notes",
        "\"TOKEN\"",
        "5432",
        "--devcontainer",
    ] {
        assert!(printed.contains(offered), "{printed}");
    }
}

#[test]
fn needs_a_project() {
    let scratch = Scratch::new();
    let init = || belljar(&scratch, "init --yes");
    init().output().assert_refused(&["no manifest", "--tool"]);
    scratch.write(scratch.home.join("package.json"), MANIFEST);
    let in_home = init().dir(&scratch.home).output();
    in_home.assert_refused(&["home directory"]);
}

/// The suggestion comes before the start, so a start that fails at once shows it too.
#[test]
fn first_run_suggests_it() {
    let scratch = node_project();
    let suggests = |flags: &str| {
        let run = belljar(&scratch, &format!("run {flags}--memory 1M -- true")).output();
        run.stderr.contains("package.json and no belljar.toml")
    };
    assert!(!suggests("--quiet ") && !suggests("--tool node ") && !suggests("--image base "));
    assert!(suggests(""));
    assert!(!suggests(""));
}
