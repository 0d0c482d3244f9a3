//! The accidents that users fear most, with no flags.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use belljar_tests::{Scratch, TestCommand, tools};

use super::{assert_tree, belljar, tree};
use crate::workspace::repository;

/// Returns a repository with an uncommitted edit, an untracked note and ignored files.
pub fn project_with_work() -> Scratch {
    let scratch = repository(&[
        ("src/main.c", "first\n"),
        ("README", "read me\n"),
        (".gitignore", "out/\n"),
    ]);
    scratch.host(
        "echo edited >src/main.c; echo idea >notes.txt; chmod 600 notes.txt; ln -s src/main.c latest
         mkdir out; echo result >out/run.log; ln out/run.log out/last.log",
    );
    scratch
}

#[test]
fn git_reset_and_clean() {
    let scratch = project_with_work();
    let first = tree(&scratch);
    let ran = scratch
        .run()
        .sh("git reset -q --hard; git clean -qfdx")
        .output();
    ran.success();
    ran.assert_stderr(&[
        "deleted, and git cannot bring back: latest, notes.txt, out/last.log, out/run.log\n",
        "5 files changed: 1 modified, 4 deleted. To take that back: belljar undo ",
    ]);
    // A run that only looks is not the one to undo.
    let looked = scratch.run().sh("git --no-optional-locks status").output();
    assert!(!looked.stderr.contains("undo"), "{}", looked.stderr);

    let undone = belljar(&scratch, "undo");
    undone.success();
    undone.assert_stderr(&["4 files restored, 1 file reverted"]);
    let outside_index = |tree: &str| {
        tree.lines()
            .filter(|line| !line.contains(".git/index"))
            .collect::<Vec<_>>()
            .join("\n")
    };
    assert_eq!(outside_index(&tree(&scratch)), outside_index(&first));
    assert_eq!(
        scratch.host("git status --short"),
        " M src/main.c\n?? latest\n?? notes.txt\n"
    );
    belljar(&scratch, "undo").assert_stderr(&["nothing to undo"]);
}

#[test]
fn deleted_repository() {
    let scratch = project_with_work();
    let first = tree(&scratch);
    let ran = scratch.run().sh("rm -rf .git/objects .git/refs").output();
    ran.assert_stderr(&[
        "the guest damaged the git repository in .git\n",
        "belljar undo ",
    ]);
    belljar(&scratch, "undo").success();
    assert_tree(&scratch, &first, "restored");
    assert_eq!(scratch.host("git fsck --no-dangling 2>&1"), "");
}

/// A user who is not root gets back read-only directories, and files that the guest has locked up.
#[test]
fn permissions_do_not_get_in_the_way() {
    let scratch = Scratch::new();
    scratch.host(
        "mkdir -p cache/pkg open/inner; for name in cache/pkg/a open/inner/b secret; do seq 9 >$name; done
         chmod 444 cache/pkg/a; chmod 555 cache/pkg cache",
    );
    let first = tree(&scratch);
    // The user of this namespace owns the files, and has no privileges.
    let as_user = |arguments: &[&str]| {
        let unshare = TestCommand::from(scratch.command("unshare"))
            .args(["--map-user=1000", "--map-group=1000"]);
        unshare.arg(tools::binary()).args(arguments)
    };
    let script = "chmod -R u+w cache; rm -r cache; echo more >>open/inner/b; mv open/inner open/moved
                  chmod 0 open/moved open secret; rm -f secret; mkdir new; touch new/c; chmod 500 new";
    let ran = as_user(&["run", "--vmm", &tools::vmm()])
        .sh(script)
        .output();
    ran.success();
    ran.assert_stderr(&["5 files changed: 2 added, 3 deleted"]);
    as_user(&["undo"]).output().success();
    assert_tree(&scratch, &first, "restored");
    for dir in ["cache", "cache/pkg"] {
        fs::set_permissions(
            scratch.workspace.join(dir),
            fs::Permissions::from_mode(0o700),
        )
        .unwrap();
    }
}

/// If a version cannot be saved, the guest's change fails. Automatic checkpoints go first.
#[test]
fn full_state_disk() {
    let scratch = Scratch::new();
    scratch
        .host("for name in a b c; do head -c 8M /dev/urandom >$name; done; cksum a b c >../first");
    let script = r#"
        mount -t tmpfs -o size=200m,mode=700 state "$XDG_STATE_HOME"
        "$0" run --vmm "$VMM" --disk 64M -- sh -c '
            head -c 15M /dev/zero >own; sleep 1.1; rm own; touch up
            until [ -e full ]; do sleep 0.2; done
            for name in a b c; do echo guest >$name && echo wrote $name; done
            rm c || dd if=/dev/zero of=c conv=notrunc count=1 || mv up c || truncate -s 1 c || echo refused' &
        until [ -e up ]; do kill -0 $!; sleep 0.1; done
        free=$(df --output=avail -k "$XDG_STATE_HOME" | tail -1)
        fallocate -l $((free - 14 * 1024))K "$XDG_STATE_HOME/filler"
        touch full; wait $!
        cksum c | grep -cFf - ../first
        "$0" undo; cksum a b c | cmp - ../first"#;
    let ran = TestCommand::from(scratch.command("unshare"))
        .args(["--map-root-user", "--mount", "sh", "-ec", script])
        .arg(tools::binary())
        .env("VMM", tools::vmm())
        .output();
    assert_eq!(
        ran.success(),
        "wrote a\nwrote b\nrefused\n1\n",
        "{}",
        ran.stderr
    );
    ran.assert_stderr(&["c: No space left on device"]);
}

#[test]
fn damaged_journal() {
    let scratch = Scratch::new();
    scratch.host("for name in first second third; do echo $name >$name; done");
    scratch.guest("rm first second third");
    scratch.host("sed -i s/second/xxxxxx/ ../state/belljar/journals/*/guest/0/log");
    let undone = belljar(&scratch, "undo");
    undone.exited(125);
    undone.assert_stderr(&[
        "the journal are damaged",
        "/guest/0/log",
        "2 files restored",
    ]);
    assert_eq!(scratch.host("cat *"), "first\nthird\n");
}
