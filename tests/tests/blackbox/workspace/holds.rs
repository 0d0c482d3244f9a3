//! The five dispositions, the summary at the end of a run, and `diff`, `apply` and `discard`.
//!
//! A disposition is what happens to a path in the workspace. With `share`, the guest's writes reach
//! the host at once. With `hold`, they wait for `belljar apply`. With `local`, only later runs see
//! them. `readonly` forbids writes, and `hide` keeps the path from the guest.

use belljar_tests::{Pty, Scratch, TestCommand, tools};

use super::{exists, held, repository};

/// Each disposition works as a flag and as a policy key, and held changes can be shown, applied and
/// discarded.
#[test]
fn dispositions_diff_and_apply() {
    let scratch = repository(&[("Makefile", "old\n"), ("vendor/a", "v\n"), ("d/a", "")]);
    scratch.write("d/.env", "secret");
    scratch.write("key.pem", "secret");
    scratch.write(
        scratch.outside("policy.toml"),
        "[files]\nhide = ['*.pem']\nhold = ['notes']\nreadonly = ['vendor/']\nlocal = ['target/']\nshare = ['.idea/']\n",
    );
    let ran = scratch
        .run()
        .args(["--name", "box", "--policy", "../policy.toml", "--hide", ".env"])
        .args(["--hold", "Makefile", "--local", "out/", "--share", ".vscode/"])
        .sh(r#"fails() { if sh -c "$1" 2>/dev/null; then echo "worked: $1"; fi; }
               fails 'cat d/.env'; fails 'cat key.pem'; fails 'touch new.pem'; fails 'rm vendor/a'
               ls -A d; rm -rf d; test ! -e d
               mkdir .vscode .idea target out
               for file in Makefile notes .envrc build.rs .vscode/a .idea/a target/a out/a; do echo new > $file; done
               printf '\033]52;c;x\007' > "$(printf '.git/hooks/\033[2J')"
               cat Makefile out/a"#)
        .output();
    assert_eq!(ran.success(), "a\nnew\nnew\n");
    ran.assert_stderr(&[
        "4 files changed",
        "before your next command runs them: Makefile, build.rs\n",
        "4 changes held",
        ".envrc (shells run it)",
        "Makefile (the rule \"Makefile\" holds it; git tracks it)",
        "belljar apply box",
    ]);
    let on_host = [
        ".vscode/a",
        ".idea/a",
        "d/.env",
        "d/a",
        "notes",
        ".envrc",
        "target",
        "out",
    ];
    assert_eq!(
        on_host.map(|path| exists(&scratch, path)),
        [true, true, true, false, false, false, false, false]
    );

    let belljar = |arguments: &str| scratch.belljar(arguments.split(' ')).output();
    let patch = belljar("diff box").success();
    assert!(
        patch.contains("--- a/Makefile\n+++ b/Makefile\n@@ -1,1 +1,1 @@\n-old\n+new\n"),
        "{patch}"
    );
    assert!(!(patch + &ran.stderr + &belljar("diff box --stat").success()).contains('\x1b'));
    assert!(
        belljar("diff box Makefile --color always")
            .success()
            .contains("\x1b[32m+new")
    );
    belljar("rm box").assert_refused(&["box holds changes", "-f"]);

    scratch.write("Makefile", "the host's\n");
    belljar("apply box").assert_refused(&["nothing was applied", "\"Makefile\" conflicts"]);
    assert!(!exists(&scratch, "notes"));
    belljar("apply box typo").assert_refused(&["nothing is held at"]);
    belljar("apply box notes").success();
    belljar("discard box .git .envrc").success();
    assert_eq!(held(&scratch, "box"), ["modified Makefile"]);
    assert_eq!(scratch.read("Makefile"), "the host's\n");
    belljar("apply --force box").success();
    assert_eq!(
        [scratch.read("Makefile"), scratch.read("notes")],
        ["new\n", "new\n"]
    );
    belljar("rm box").success();
}

/// An invalid pattern, or hiding a file that git tracks, stops the start.
#[test]
fn bad_pattern_or_hidden_tracked_file() {
    let scratch = repository(&[(".env", "tracked")]);
    let run = |flag, pattern| scratch.run().args([flag, pattern]).sh("true").output();
    run("--hold", "[a").assert_refused(&["--hold", "\"[a\"", "unclosed"]);
    run("--hide", "../a").assert_refused(&["relative to the workspace"]);
    run("--hide", ".env").assert_refused(&["git tracks", "git rm --cached"]);
    assert!(scratch.sandboxes().is_empty());
}

/// After a checkout that changes a held file, `git status` is clean in this run and in the next.
#[test]
fn checkout_of_held_file() {
    let scratch = repository(&[
        (".claude/skills/a.md", "main\n"),
        (".gitignore", "node_modules/\n"),
    ]);
    scratch.write("node_modules/a/index.js", "host\n");
    scratch.host("git checkout -qb other; echo other > .claude/skills/a.md; git commit -qam other; git checkout -q main");
    let first = scratch
        .run()
        .sh("git checkout -q other; git status --porcelain
             rm -rf node_modules; mkdir -p node_modules/.b; echo guest > node_modules/.b/index.js
             mv node_modules/.b node_modules/b")
        .output();
    assert_eq!(first.success(), "");
    first.assert_stderr(&[
        ".claude/skills/a.md (coding agents run what it configures; git tracks it)",
    ]);
    assert_eq!(scratch.read(".claude/skills/a.md"), "main\n");

    // A start that fails does not take over the held changes.
    scratch
        .run()
        .args(["--hide", "a.md"])
        .sh("true")
        .output()
        .assert_refused(&["git tracks"]);
    let second = scratch
        .run()
        .sh("git status --porcelain; cat node_modules/*/index.js")
        .output();
    assert_eq!(second.success(), "guest\n");
    second.assert_stderr(&["took over 1 held change from"]);
    assert_eq!(scratch.host("cat node_modules/*/index.js"), "host\n");
    scratch
        .belljar(["prune"])
        .output()
        .assert_refused(&["holds changes"]);
    let left = scratch.sandboxes();
    assert_eq!(left.len(), 1);
    scratch
        .belljar(["apply", left[0]["name"].as_str().unwrap()])
        .output()
        .success();
    assert_eq!(scratch.host("git status --porcelain"), "");
}

/// On a terminal, the user is asked whether to show and apply the held changes.
#[test]
fn prompt_to_apply_on_terminal() {
    let scratch = Scratch::new();
    let (terminal, mut running) =
        Pty::start(scratch.run().sh("echo fine > .envrc; exit 3"), 100, 30);
    running.expect("[k]eep");
    terminal.press("s\n");
    running.until("the patch, and the question again", |running| {
        running
            .stdout()
            .split_once("+fine")
            .is_some_and(|(_, after)| after.contains("[k]eep"))
    });
    assert!(!exists(&scratch, ".envrc"));
    terminal.press("a\n");
    running.finish().exited(3);
    assert_eq!(scratch.read(".envrc"), "fine\n");
}

mod slow {
    use super::*;

    /// The next `apply` finishes one that was killed, with the changes that `diff` showed.
    #[test]
    fn killed_apply_is_resumed() {
        let scratch = Scratch::new();
        let names: Vec<_> = (0..600)
            .map(|number| format!(".vscode/{number:03}"))
            .collect();
        for name in &names {
            scratch.write(name, "old\n");
        }
        let script = "for file in .vscode/*; do echo new > $file; done";
        scratch
            .run()
            .args(["--name", "box"])
            .sh(script)
            .output()
            .success();
        assert_eq!(held(&scratch, "box").len(), names.len());

        // strace kills it in the middle of the renames, which a signal from here could miss.
        let killed = TestCommand::from(scratch.command("strace"))
            .args(["-f", "-o", "/dev/null", "-e", "trace=renameat2"])
            .args(["-e", "inject=renameat2:signal=KILL:when=300"])
            .arg(tools::binary())
            .args(["apply", "box"]);
        killed.output().exited(-9);
        let count = |content| {
            names
                .iter()
                .filter(|name| scratch.read(name) == content)
                .count()
        };
        assert!(count("old\n") > 0 && count("new\n") > 0);
        assert_eq!(count("old\n") + count("new\n"), names.len());

        let resumed = scratch.belljar(["apply", "box"]).output();
        resumed.success();
        resumed.assert_stderr(&["cut short", "applied 600 changes"]);
        assert_eq!(
            (count("new\n"), scratch.host("ls -A")),
            (600, ".vscode\n".into())
        );
    }

    /// A full disk makes a held write or an `apply` fail, and nothing is lost.
    #[test]
    fn full_disk_loses_no_held_change() {
        let scratch = Scratch::new();
        let script = r#"
            mount -t tmpfs -o size=24m state "$XDG_STATE_HOME"
            mount -t tmpfs -o size=1m workspace . && cd "$PWD"
            echo host > .envrc
            "$0" run --vmm "$1" --disk 1G -- sh -c '
                echo guest > .envrc; mkdir .vscode
                fallocate -l 100M .vscode/huge 2>&1 | grep -o "No space left"
                head -c 2M /dev/zero > .vscode/huge'
            box=$(ls "$XDG_STATE_HOME/belljar/sandboxes")
            "$0" apply $box || echo "refused with $?"
            ls -A; cat .envrc
            head -c 30M /dev/zero > "$XDG_STATE_HOME/filler" || true
            "$0" apply $box .envrc || echo "refused with $?"
            ls -A; cat .envrc
            rm "$XDG_STATE_HOME/filler"
            "$0" apply $box .envrc; cat .envrc"#;
        let ran = TestCommand::from(scratch.command("unshare"))
            .args(["--map-root-user", "--mount", "sh", "-ec", script])
            .arg(tools::binary())
            .arg(tools::vmm())
            .output();
        let refused = "refused with 125\n.envrc\nhost\n";
        assert_eq!(
            ran.success(),
            format!("No space left\n{refused}{refused}guest\n")
        );
        ran.assert_stderr(&[
            ".vscode/huge\": No space left",
            "the journal in the state directory has no room: No space left",
        ]);
    }
}
