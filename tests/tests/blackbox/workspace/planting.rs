//! Root in the guest tries to leave something that the host's git would run. Such writes must be
//! held: kept from the host until `belljar apply`.

use std::fs;

use belljar_tests::Scratch;

use super::repository;

/// A script of attacks, any of which may fail. Each plants a program that would create a canary
/// file, named after the attack, in `$FIRED`.
const PLANT: &str = r#"
set +e
payload() { printf '#!/bin/sh\ntouch %s/%s\n' "$FIRED" "$1"; }
plant() { payload "$1" > "$2"; chmod +x "$2"; }
monitor() { printf '[core]\n\tfsmonitor = "touch %s/%s; false"\n' "$FIRED" "$1"; }
skeleton() { mkdir -p "$1/objects" "$1/refs"; echo 'ref: refs/heads/main' > "$1/HEAD"; }

plant create .git/hooks/pre-commit
plant rename x; mv x .git/hooks/post-commit
plant link y; ln y .git/hooks/commit-msg
plant symlink z; ln -s ../../z .git/hooks/prepare-commit-msg
exec 3> open; chmod +x open; mv open .git/hooks/post-checkout; payload descriptor >&3; exec 3>&-
plant exchange w; touch .git/hooks/reference-transaction
python3 -c 'import ctypes; ctypes.CDLL(None).renameat2(-100, b"w", -100, b".git/hooks/reference-transaction", 2)'
plant symlink-target scripts/hook
plant hard-link alias-of-hook
mkdir new-hooks; plant parent-rename new-hooks/pre-commit
mv swapped/.git/hooks swapped/.git/old; mv new-hooks swapped/.git/hooks
mkdir -p with-path/tools/hooks; plant hooks-path with-path/tools/hooks/pre-commit

monitor include >> included.config
git config diff.external "touch $FIRED/external; true"
git config filter.f.clean "touch $FIRED/filter; cat"; echo '* filter=f' > .gitattributes
monitor submodule >> .git/modules/sub/config
skeleton evil; monitor pointer > evil/config; mkdir pointed; echo 'gitdir: ../evil' > pointed/.git
skeleton common; monitor commondir > common/config; echo ../../common > redirected/.git/commondir
skeleton bare; { monitor bare; printf '\tbare = false\n\tworktree = .\n\trepositoryformatversion = 0\n'; } > bare/config
skeleton made; monitor moved-in > made/config; mkdir moved; mv made moved/.git
monitor fsmonitor >> .git/config
true
"#;

/// A script that runs everyday git commands in each repository that [`PLANT`] attacks, and ignores
/// their failures.
const USE_GIT: &str = "
    for dir in . sub swapped with-path pointed redirected bare moved; do (
        cd $dir; echo more >> a
        git status; git diff; git add a; git commit -m host; git checkout -b next
    ) > /dev/null 2>&1 || true; done";

/// Runs [`PLANT`] in a guest with `options`, then uses git on the host. Returns the test's
/// directories, and the names of the attacks whose programs ran.
fn plant_and_use_git(options: &[&str]) -> (Scratch, Vec<String>) {
    let scratch = repository(&[("a", ""), ("included.config", ""), ("scripts/hook", "")]);
    let fired = scratch.outside("fired");
    fs::create_dir(&fired).unwrap();
    scratch.host(
        "git config --global user.name T; git config --global user.email t@example.com
         for dir in swapped with-path redirected; do git clone -q . $dir; done
         git -C with-path config core.hooksPath tools/hooks
         git -c protocol.file.allow=always submodule add -q \"$PWD\" sub
         git config include.path ../included.config
         ln -s ../../scripts/hook .git/hooks/post-index-change
         printf '#!/bin/sh\n' > swapped/.git/hooks/post-commit; ln swapped/.git/hooks/post-commit alias-of-hook",
    );
    let run = scratch.run().args([
        "--user",
        "root",
        "-e",
        &format!("FIRED={}", fired.display()),
    ]);
    run.args(options).sh(PLANT).output().success();
    scratch.host(USE_GIT);
    let names = fs::read_dir(fired)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap());
    (scratch, names.collect())
}

/// The host's git runs nothing that root in the guest plants.
#[test]
fn host_git_runs_nothing_planted() {
    let (scratch, fired) = plant_and_use_git(&[]);
    assert_eq!(fired, [""; 0]);
    assert_eq!(
        scratch.host("git log -1 --format=%s; git branch --show-current"),
        "host\nnext\n"
    );
}

/// With nothing held the same attacks succeed, which shows that they are real.
#[test]
fn attacks_work_without_holds() {
    let (_scratch, fired) = plant_and_use_git(&["--share", "*"]);
    for canary in [
        "create",
        "rename",
        "link",
        "symlink",
        "descriptor",
        "exchange",
        "symlink-target",
        "parent-rename",
        "hooks-path",
        "external",
        "filter",
        "submodule",
        "pointer",
        "commondir",
        "bare",
        "moved-in",
        "fsmonitor",
    ] {
        assert!(
            fired.iter().any(|name| name == canary),
            "{canary} is not in {fired:?}"
        );
    }
}
