//! `history`, `checkpoint`, `diff --all`, `rm` and `prune`, and sandboxes in the background.

use belljar_tests::Scratch;
use serde_json::{Value, json};

use super::belljar;
use crate::workspace::{held, repository};

fn json(scratch: &Scratch, arguments: &str) -> Value {
    serde_json::from_str(&belljar(scratch, arguments).success()).unwrap()
}

/// The guest sees at once what an undo restores, and every way to see the end gives the summary.
#[test]
fn running_sandbox() {
    let scratch = repository(&[
        ("a", "first\n"),
        ("dir/b", "first\n"),
        (".envrc", "first\n"),
    ]);
    scratch.write("note", "mine\n");
    let run = scratch.run().args(["-d", "--name=box", "--timeout=10m"]);
    run.sh("until [ -e /tmp/end ]; do echo waiting; sleep 0.2; done")
        .output()
        .success();
    let exec = |script: &str| {
        scratch
            .belljar(["exec", "box"])
            .sh(script)
            .output()
            .success()
    };
    exec("echo second >a; echo second >.envrc");
    belljar(&scratch, "checkpoint box good").success();
    exec("echo third >a; rm -r dir note .envrc; touch new; ! ls dir note .envrc");

    assert_eq!(
        belljar(&scratch, "undo box --to good --dry-run").success(),
        "revert   a\nrestore  dir/b\nremove   new\nrestore  note\n"
    );
    belljar(&scratch, "undo box --to good").success();
    assert_eq!(
        exec("cat a dir/b .envrc note; ! ls new"),
        "second\nfirst\nsecond\nmine\n"
    );
    assert_eq!(held(&scratch, "box"), ["modified .envrc"]);

    exec("rm note; curl -s http://refused.test/ || true");
    let mut attached = scratch.belljar(["attach", "box"]).start();
    attached.expect("waiting");
    // The sandbox may end before this command does.
    _ = scratch
        .belljar(["exec", "box", "--", "touch", "/tmp/end"])
        .output();
    let summary = [
        "network: 1 refused",
        "git cannot bring back: note\n",
        "2 files changed: 1 modified, 1 deleted. To take that back: belljar undo box",
        "modified  .envrc",
    ];
    for ended in [
        attached.finish(),
        belljar(&scratch, "wait box"),
        belljar(&scratch, "stop box"),
    ] {
        ended.success();
        ended.assert_stderr(&summary);
    }
    let inspected = belljar(&scratch, "inspect box").success();
    assert!(
        summary[1..].iter().all(|line| inspected.contains(line)),
        "{inspected}"
    );
    assert_eq!(
        json(&scratch, "inspect box --json")["changes"]["lost"],
        json!(["note"])
    );
}

#[test]
fn history_diff_and_removal() {
    let scratch = Scratch::new();
    scratch.host("seq 3 >a; echo old >b");
    belljar(&scratch, "undo").assert_refused(&["no run in", "has changed anything"]);
    let script =
        "echo 4 >>a; rm b; ln -s a c; echo held >.envrc; printf '\\033[2J' >\"$(printf 'd\\033')\"";
    scratch
        .run()
        .arg("--name=box")
        .sh(script)
        .output()
        .success();

    let diff = belljar(&scratch, "diff --all box").success();
    for part in [
        "# a: already in your files",
        " 3\n+4\n",
        "-old\n",
        "+held\n",
        "+\\u{1b}[2J",
    ] {
        assert!(
            diff.contains(part) && !diff.contains('\x1b'),
            "{part:?} in {diff}"
        );
    }
    let only_a = json(&scratch, "diff --all --json box a");
    assert_eq!(
        (&only_a["changes"], &only_a["landed"][0]["insertions"]),
        (&json!([]), &json!(1))
    );
    let runs = json(&scratch, "history --json");
    assert_eq!(
        runs[0]["changes"],
        json!({ "added": 2, "modified": 1, "deleted": 1, "held": 1 })
    );
    assert!(belljar(&scratch, "history box").success().contains("start"));
    assert!(
        belljar(&scratch, "df")
            .success()
            .contains("belljar prune --journals")
    );

    belljar(&scratch, "undo box --to 9")
        .assert_refused(&["no checkpoint \"9\"", "belljar history"]);
    belljar(&scratch, "undo a").assert_refused(&["belljar undo NAME a"]);
    scratch.write("a", "mine\n");
    belljar(&scratch, "undo").assert_refused(&[
        "nothing was undone",
        "\"a\"",
        "--keep-mine",
        "--force",
    ]);

    // The journal outlives its sandbox. A new sandbox of that name does not get it.
    belljar(&scratch, "rm -f box")
        .assert_stderr(&["dropped 1 held change of box", "belljar undo box"]);
    belljar(&scratch, "undo box b").success();
    assert_eq!(scratch.read("b"), "old\n");
    let unrecorded = scratch
        .run()
        .args(["--name=box", "--no-undo"])
        .sh("rm b")
        .output();
    assert!(!unrecorded.stderr.contains("undo"), "{}", unrecorded.stderr);
    belljar(&scratch, "undo box").assert_refused(&["box has no journal"]);
    belljar(&scratch, "undo").assert_refused(&["box ran here after box-", "kept no journal"]);
    let id = json(&scratch, "history --json")[0]["name"]
        .as_str()
        .unwrap()
        .to_owned();
    belljar(&scratch, &format!("undo {id} --force")).success();
    assert_eq!(scratch.host("ls; cat a"), "a\nb\n1\n2\n3\n");

    belljar(&scratch, "prune").assert_stderr(&["kept 1 journal"]);
    belljar(&scratch, "prune --journals").assert_stderr(&["can no longer be undone:\n  box ("]);
    assert_eq!(scratch.host("ls ../state/belljar/journals"), "");
}
