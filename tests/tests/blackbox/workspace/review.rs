//! `--review`, which holds every change: nothing that the guest writes reaches the workspace until
//! `belljar apply`.

use super::{held, repository};

/// Two sandboxes review one directory, and their commits arrive on the host as refs.
#[test]
fn two_reviews_of_one_directory() {
    let scratch = repository(&[("a", "old\n"), ("d/b", "old\n"), (".gitignore", "*.log\n")]);
    let state = || scratch.host("find . -printf '%p %T@ %s %m\n' | sort");
    let before = state();
    let start = |name, script| {
        scratch
            .run()
            .args(["--review", "--name", name])
            .sh(script)
            .start()
    };
    let one = start(
        "one",
        "echo one > a; git mv d e; git commit -qam one; git status --porcelain",
    );
    let two = start(
        "two",
        "git checkout -qb topic; echo two > a; git commit -qam two; touch new x.log",
    );
    let one = one.finish();
    assert_eq!(
        (one.success(), two.finish().success()),
        (String::new(), String::new())
    );
    one.assert_stderr(&["commits   main is at"]);
    assert_eq!(state(), before);
    assert_eq!(
        held(&scratch, "one"),
        ["modified a", "deleted d/b", "added e/b"]
    );

    scratch
        .belljar(["apply", "--branch", "work", "two"])
        .output()
        .success();
    assert_eq!(
        scratch.host("git status --porcelain; git log --format=%s belljar/two/topic; git diff --name-only main work"),
        "two\nfirst\na\nnew\n"
    );
    scratch.belljar(["apply", "one"]).output().success();
    assert_eq!(
        scratch.host("git fsck --strict; git log --format=%s main; git add -A; git diff --cached belljar/one/main"),
        "first\n"
    );
    scratch
        .belljar(["apply", "two"])
        .output()
        .assert_refused(&["\"a\" conflicts"]);
}
