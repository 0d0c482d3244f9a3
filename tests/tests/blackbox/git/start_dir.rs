//! Starting in a subdirectory of the project, or through a symlink.

use belljar_tests::{Scratch, tools};

use super::with_identity;

/// Git works, both paths work, flags start at the user's directory, and the project's rules apply.
#[test]
fn subdirectory_through_symlink() {
    let scratch = with_identity();
    scratch.write("belljar.toml", "files.hide = ['/src/secret']");
    for name in ["f", "secret", "conf/key", "data/d"] {
        scratch.write(format!("src/{name}"), format!("{name}\n"));
    }
    scratch.host("git add belljar.toml src/f src/data; ln -s project ../link");
    let logical = scratch.outside("link/src");
    let ran = scratch
        .run()
        .dir(&logical)
        .env("PWD", &logical)
        .args(["--hide", "conf/key", "-v", "data:/data:ro"])
        .sh(r#"git commit -qam second; git status --short; pwd; pwd -P; cat "$PWD/f" /data/d; ls . conf"#)
        .output();
    let real = scratch.workspace.join("src");
    assert_eq!(
        ran.success(),
        format!(
            "{}\n{}\nf\ndata/d\n.:\nconf\ndata\nf\n\nconf:\n",
            logical.display(),
            real.display()
        )
    );
    ran.assert_stderr(&["sharing the whole project", "--workspace ."]);
    assert_eq!(scratch.host("git log -1 --format='%an %s'"), "Ada second\n");
}

/// Returns the first word of the answer of `belljar policy check ARGUMENTS`, in `dir`.
fn check(scratch: &Scratch, dir: &str, arguments: &str) -> String {
    let belljar = tools::binary();
    let script = format!("cd {dir}; {belljar:?} policy check {arguments} || true");
    let answer = scratch.host(&script);
    answer.split([' ', ':']).next().unwrap().to_lowercase()
}

/// No choice of workspace gets round a project's restrictions, and a guest can make that choice by
/// creating a repository.
#[test]
fn plan_keeps_enclosing_restrictions() {
    let scratch = with_identity();
    scratch.write(
        "belljar.toml",
        "files.hide = ['/*/secret']\nnetwork.deny = ['bad.test']",
    );
    scratch.write("own/belljar.toml", "files.hide = ['/key']");
    scratch.host("mkdir plain; git init -q planted");
    for (dir, flags) in [
        ("plain", ""),
        ("plain", "--workspace ."),
        ("planted", ""),
        ("own", ""),
        ("own", "--workspace .."),
    ] {
        let answer = |arguments| check(&scratch, dir, &format!("{flags} {arguments}"));
        assert_eq!(answer("--path secret"), "hide", "{dir} {flags}");
        assert_eq!(answer("--path other"), "share", "{dir} {flags}");
        assert_eq!(
            answer("--allow bad.test bad.test"),
            "denied",
            "{dir} {flags}"
        );
    }
    assert_eq!(check(&scratch, "own", "--workspace .. --path key"), "hide");
}

/// A repository of dotfiles does not make the home directory the workspace, and trust that is given
/// in a subdirectory is for the project.
#[test]
fn plan_finds_the_project() {
    let scratch = with_identity();
    scratch.host("git init -q ~; mkdir ~/notes src");
    assert_eq!(check(&scratch, "~/notes", "--path a"), "share");
    assert_ne!(check(&scratch, "~/notes", "--path ../a"), "share");

    scratch.write("belljar.toml", "network.allow = ['a.test']");
    assert_ne!(check(&scratch, "src", "a.test"), "allowed");
    let trust = scratch.belljar(["trust", "--yes"]);
    trust.dir(scratch.workspace.join("src")).output().success();
    assert_eq!(check(&scratch, ".", "a.test"), "allowed");
}
