//! Which of the user's files a guest gets, and what it keeps between runs.
//!
//! The coding agent's recipe lists these files. The word `canary` marks text that must never reach
//! the guest.

use std::fs;
use std::os::unix::fs::symlink;

use belljar_tests::Scratch;
use serde_json::{Value, json};

use super::write_recipe;

const RECIPE: &str = r#"
command = ["sh", "-ec"]
instructions = ["~/.mine/RULES.md"]
copy = ["~/.mine/skills"]
history = ["~/.mine/sessions"]
moved."~/.mine" = "$MINE_HOME"

[settings."~/.mine/settings.json"]
keep = ["/servers", "/hook", "/keyHelper", "/projects/{workspace}"]
set.projects."{workspace}".trusted = true
"#;

/// The guest gets the user's settings and git identity without their secrets, and instructions that
/// tell the coding agent about its sandbox.
#[test]
fn settings_copied_without_secrets() {
    let scratch = Scratch::new();
    write_recipe(&scratch, RECIPE);
    let mine = scratch.outside("moved");
    let here = scratch.workspace.to_str().unwrap();
    let write = |path: &str, text: &str| scratch.write(mine.join(path), text);
    let settings = json!({
        "account": "canary",
        "keyHelper": "echo canary",
        "hook": format!("{}/skills/run --token canary", mine.display()),
        "servers": { "db": { "env": { "DB_PASSWORD": "canary-from-env" }, "headers": { "X": "canary" } } },
        "projects": { here: { "mode": "quiet" }, "/another": { "mode": "canary" } },
    });
    write("settings.json", &format!("\u{feff}{settings}\r\n"));
    write("RULES.md", "Be brief. The database takes canary-from-env.");
    write("skills/run", "#!/bin/sh\necho skilled canary-of-the-host");
    write("skills/.env", "canary");
    write("skills/deep/credentials.json", "canary");
    write("skills/large.md", &"canary".repeat(200_000));
    write("sessions/hosts", "canary");
    let linked = scratch.write(scratch.outside("dotfiles/linked.md"), "from the dotfiles");
    symlink(linked, mine.join("skills/linked.md")).unwrap();
    scratch.host(
        r#"git init -q; mkfifo ../moved/skills/pipe
           git config --global user.name 'Some "One" Else'; git config --global user.email home@example.com
           git config --global http.extraHeader canary
           git config --global "includeIf.gitdir:$PWD/.path" work; git config -f ~/work user.email work@example.com"#,
    );
    let terminfo = b"\x1a\x01a made-up terminal";
    scratch.write(scratch.home.join(".terminfo/n/novel"), terminfo);

    let script = r#"cp ~/.mine/settings.json .; ~/.mine/skills/run; git var GIT_AUTHOR_IDENT
                    cat "${TERMINFO_DIRS#:}/n/novel"; grep -r '' ~/.mine ~/.config; echo >> ~/.mine/new"#;
    let run = scratch.run().env("MINE_HOME", &mine).env("TERM", "novel");
    let run = run.env("SOME_TOKEN", "canary-of-the-host");
    let ran = run.args(["--name=told", "mine", "--", script]).output();
    let seen = ran.success();
    assert!(!seen.contains("canary"), "{seen}");
    for text in [
        "skilled",
        r#"Some "One" Else <work@example.com>"#,
        "a made-up terminal",
        "Be brief.",
        "belljar allow told HOST",
        "from the dotfiles",
    ] {
        assert!(seen.contains(text), "no {text} in {seen}");
    }
    let expected = json!({
        "hook": "${HOME}/.mine/skills/run --token REMOVED_BY_BELLJAR",
        "servers": { "db": { "env": {}, "headers": {} } },
        "projects": { here: { "mode": "quiet", "trusted": true } },
    });
    let copied: Value = serde_json::from_str(&scratch.read("settings.json")).unwrap();
    assert_eq!(copied, expected);
    ran.assert_stderr(&[
        "DB_PASSWORD",
        "large.md (it is over 1 MiB)",
        "pipe (it is not a regular file)",
    ]);
}

/// History stays with its project, and a link that a guest plants is never followed.
#[test]
fn history_and_planted_links() {
    let scratch = Scratch::new();
    write_recipe(&scratch, RECIPE);
    let key = scratch.write(scratch.home.join(".ssh/key"), "canary");
    scratch.write("skills/honest.md", "honest");
    let volume = scratch.outside("rules");
    let other = scratch.outside("other");
    scratch.write(volume.join("RULES.md"), "Be brief.");
    scratch.write(scratch.home.join(".mine/sessions/hosts"), "");
    symlink(
        scratch.workspace.join("skills"),
        scratch.home.join(".mine/skills"),
    )
    .unwrap();
    symlink(volume.join("RULES.md"), scratch.home.join(".mine/RULES.md")).unwrap();
    fs::create_dir(&other).unwrap();

    let plant = format!(
        "echo first > ~/.mine/sessions/log; ln -s {0} skills/planted.md; ln -sf {0} /rules/RULES.md",
        key.display()
    );
    let run = scratch.run().arg(format!("-v{}:/rules", volume.display()));
    run.args(["mine", "--", &plant]).output().success();

    let list_files = [
        "mine",
        "--",
        "grep -r '' ~/.mine; ls -A ~/.mine/sessions/..",
    ];
    let elsewhere = scratch.run().dir(other).args(list_files).output();
    elsewhere.assert_stderr(&["planted.md", "RULES.md", "a guest could have made"]);
    let seen = elsewhere.success();
    assert!(seen.contains("honest.md:honest"), "{seen}");
    assert!(
        !seen.contains("canary") && !seen.contains("log:first"),
        "{seen}"
    );
    assert!(
        scratch
            .run()
            .args(list_files)
            .output()
            .success()
            .contains("log:first")
    );
    assert_eq!(scratch.host("ls ~/.mine/sessions"), "hosts\n");
}
