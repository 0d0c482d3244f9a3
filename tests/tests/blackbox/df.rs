//! `belljar df`, against `du` and against the commands that it suggests.

use std::fs;

use belljar_tests::{TestCommand, tools};
use serde_json::{Value, json};

use crate::images::fixtures::TestImage;
use crate::images::{User, shell_layer};

const MIB: u64 = 1 << 20;

/// Runs `script` on the host. There `belljar` is the binary under test, with the user's own cache.
#[track_caller]
fn shell(user: &User, script: &str) -> String {
    let script = format!("belljar() {{ \"$0\" \"$@\"; }}\n{script}");
    let command = TestCommand::from(user.command("sh")).args(["-ec", &script]);
    user.own(command.arg(tools::binary())).output().success()
}

/// Returns the parts that `df` lists, and asserts that they add up to what `du` counts.
#[track_caller]
fn parts(user: &User) -> Vec<Value> {
    let df: Value = serde_json::from_str(&shell(user, "belljar df --json")).unwrap();
    let du = "du -scB1 ../state/belljar* ../cache/belljar | tail -1 | cut -f1";
    let du: u64 = shell(user, du).trim().parse().unwrap();
    let parts = df["parts"].as_array().unwrap().clone();
    assert_eq!(df["bytes"], du, "{df:#}");
    assert_eq!(parts.iter().map(bytes).sum::<u64>(), du);
    parts
}

fn bytes(part: &Value) -> u64 {
    part["bytes"].as_u64().unwrap()
}

/// Returns the first part of this kind.
#[track_caller]
fn find<'a>(parts: &'a [Value], kind: &str) -> &'a Value {
    let found = parts.iter().find(|part| part["kind"] == kind);
    found.unwrap_or_else(|| panic!("no {kind} in {parts:#?}"))
}

/// Each part has its project and its size, and its command frees it.
#[test]
fn commands_free_each_part() {
    let user = User::new();
    user.import("shell", &TestImage::new([shell_layer()], json!({})));
    let script = "put() { head -c $(($1 << 20)) /dev/urandom >$2; }
        mkdir node_modules; put 2 node_modules/a; put 1 .envrc; put 5 /big";
    let kept = user.run_in("shell").args(["--name", "kept"]);
    kept.sh(script).output().success();
    let second = r#"mkdir "../it's \$here"; cd "../it's \$here"
        belljar run --vmm "$VMM" --image shell -- sh -c 'mkdir node_modules; echo a >node_modules/a'
        history=$XDG_STATE_HOME/belljar/history/$(printf %s "$PWD" | sha256sum | cut -c-64)
        cd "$XDG_STATE_HOME"; rm ../cache/belljar/kernels
        for dir in "$history" belljar/caches belljar/audit belljar-work/jobs/a ../cache/belljar/steps/a
        do mkdir -p "$dir"; echo a >"$dir/a"; done; rm -r ../cache/belljar/steps/a/a"#;
    shell(&user, &second.replace("$VMM", &tools::vmm()));

    let before = parts(&user);
    let first = user.workspace.to_str().unwrap();
    let other = user.outside("it's $here");
    let other = other.to_str().unwrap();
    for (kind, project, mebibytes) in [
        ("held_changes", first, 1),
        ("local_files", first, 2),
        ("finished_runs", other, 0),
        ("agent_history", other, 0),
    ] {
        let part = find(&before, kind);
        assert_eq!(part["project"], project, "{kind}");
        assert_eq!(bytes(part) / MIB, mebibytes, "{kind}");
    }
    assert_eq!(before[0]["name"], "kept", "the largest comes first");
    assert!(bytes(&before[0]) > 5 * MIB);
    let table = shell(&user, "belljar df");
    let words = Vec::from_iter(table.split_whitespace()).join(" ");
    let held = format!("{first} held changes of kept 1.0");
    assert!(words.contains(&held), "{table}");
    assert!(words.contains("MiB belljar discard kept"), "{table}");

    // The kept sandbox has a hard link to its image, which now counts for it.
    let image = find(&before, "image");
    shell(&user, image["command"].as_str().unwrap());
    let mut rest = parts(&user);
    assert!(bytes(find(&rest, "sandbox")) > bytes(&before[0]) + MIB);

    rest.sort_by_key(|part| part["kind"] != "held_changes");
    for command in rest.iter().filter_map(|part| part["command"].as_str()) {
        shell(&user, command);
    }
    let left = parts(&user);
    assert_eq!(left.len(), 1, "{left:#?}");
    assert!(bytes(find(&left, "other")) < MIB, "{left:#?}");
}

/// Hard links, holes, symlinks, long paths and unreadable directories, as a guest may leave them.
#[test]
fn counts_like_du() {
    let user = User::new();
    fs::remove_file(user.cache().join("kernels")).unwrap();
    shell(
        &user,
        r#"head -c 1M /dev/urandom >canary; outside=$PWD
        belljar df; [ ! -e "$XDG_STATE_HOME/belljar" ]
        mkdir -p "$XDG_STATE_HOME/belljar/history/key"; cd "$XDG_STATE_HOME/belljar/history/key"
        cp "$outside/canary" a; ln a b; ln a ../../elsewhere; truncate -s 1G sparse
        ln -s "$outside" link; mkdir closed
        long=$(printf '%0200d/' $(seq 15)); mkdir -p "1/$long" "2/$long"
        cp a "2/$long"; mv 2 "1/$long""#,
    );
    let listed = parts(&user);
    let history = find(&listed, "agent_history");
    assert_eq!(bytes(history) / MIB, 2);
    assert_eq!(history["complete"], true);

    // In a user namespace, not even root can read a directory whose mode forbids it.
    let closed = r#"cd "$XDG_STATE_HOME/belljar/history/key"; chmod 0 closed
        unshare --user "$0" df; chmod 700 closed"#;
    let table = shell(&user, closed);
    assert!(table.contains("over 2."), "{table}");
}
