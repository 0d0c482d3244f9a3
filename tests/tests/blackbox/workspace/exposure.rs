//! What a share exposes besides the project: credentials, a volume's hooks, and the other names of
//! a hidden file.

use std::os::unix::fs::symlink;

use belljar_tests::Scratch;

use super::{held, repository};

/// A directory with credentials is refused as the workspace, as a volume and as a job's source.
#[test]
fn credentials_are_refused() {
    let scratch = Scratch::new();
    let home = |path: &str| scratch.home.join(path);
    for path in [
        ".ssh/work",
        ".ssh/known_hosts",
        ".ssh/old/key",
        ".codex/auth.json",
        ".codex/skills/a",
        "moved/pubring.kbx",
        "dotfiles/aws/sso",
        "backup/.ssh/work",
    ] {
        scratch.write(home(path), "made up\n");
    }
    symlink("dotfiles/aws", home(".aws")).unwrap();
    let run = || scratch.run().env("GNUPGHOME", home("moved"));
    let volume = |path: &str, target: &str| format!("-v{}:{target}:ro", home(path).display());

    for path in [
        ".ssh",
        ".ssh/old",
        ".codex",
        "moved",
        "dotfiles",
        "backup/.ssh",
    ] {
        for command in [run().dir(home(path)), run().arg(volume(path, "/c"))] {
            let ran = command.sh("true").output();
            ran.assert_refused(&["has your credentials", "--secret", "--unmask"]);
        }
    }
    let ran = run().arg(volume(".ssh/work", "/c")).sh("true").output();
    ran.assert_refused(&["has your credentials"]);
    let job = scratch.write("job.toml", "directory = '../home/.ssh'\ncommand = ['true']");
    let ran = scratch
        .belljar(["job", "--out", "../out"])
        .arg(job)
        .output();
    ran.exited(125);
    ran.assert_stderr(&["has your credentials"]);

    // Their harmless parts can be shared, and so can the rest if it is hidden or unmasked.
    let policy = scratch.write(scratch.outside("policy.toml"), "files.unmask = ['moved']");
    let allowed = run()
        .dir(home("dotfiles"))
        .args(["--hide", "aws/", "--policy"])
        .arg(policy)
        .arg(volume(".ssh/known_hosts", "/hosts"))
        .arg(volume(".codex/skills", "/skills"))
        .arg(volume("moved", "/moved"))
        .sh("ls; cat /hosts /skills/a; ls /moved");
    assert_eq!(
        allowed.output().success(),
        "made up\nmade up\npubring.kbx\n"
    );
}

/// A volume has the workspace's defaults, and its held changes land in it.
#[test]
fn volume_has_holds() {
    let scratch = Scratch::new();
    scratch.host("git init -q ../other; echo host > ../.bashrc");
    let ran = scratch
        .run()
        .args(["--name", "box", "--user", "root", "-v", "../other:/other"])
        .sh("cd /other; mkdir __pycache__
             for file in .git/hooks/pre-commit __pycache__/m.pyc AGENTS.md; do echo guest > $file; done")
        .output();
    ran.success();
    ran.assert_stderr(&[
        "other/.git/hooks/pre-commit (git runs hooks)",
        "other/AGENTS.md",
    ]);
    let hook = scratch.outside("other/.git/hooks/pre-commit");
    assert_eq!(held(&scratch, "box"), [format!("added {}", hook.display())]);
    assert!(!hook.exists());
    assert_eq!(scratch.host("ls ../other"), "AGENTS.md\n");
    scratch.belljar(["apply", "box"]).output().success();
    assert_eq!(scratch.read(hook), "guest\n");

    // A volume that is a single file has no store to hold a write in.
    let file = scratch.run().args(["-v", "../.bashrc:/rc"]).sh("true");
    file.output()
        .assert_refused(&["shells run it", "read-only"]);
}

/// A list hides each of its patterns, and the start names what stays readable.
#[test]
fn hide_says_what_it_misses() {
    let scratch = repository(&[("old", "committed"), ("a/gone", "committed")]);
    scratch.host(
        "git rm -q --cached old a/gone; git commit -qm second
         echo x | tee one two real linked > /dev/null; ln -s ../real a/link; ln linked alias",
    );
    let policy = scratch.write(scratch.outside("policy.toml"), "files.hide = ['x,y']");
    let ran = scratch
        .run()
        .args([
            "--hide",
            "one,two,{old,gone}",
            "--hide=link",
            "--hide=linked",
        ])
        .arg("--policy")
        .arg(policy)
        .sh("ls . a")
        .output();
    assert_eq!(ran.success(), ".:\na\nalias\nreal\n\na:\n");
    ran.assert_stderr(&[
        "a/link is hidden, but it is a symlink to real, which is not",
        "linked is hidden, but its other hard links are not",
        "old is hidden, but git's history has it",
        "a/gone is hidden, but git's history has it",
        "the pattern x,y hides only a name with that comma",
    ]);
    assert!(!ran.stderr.contains("one,two"), "{}", ran.stderr);
}

/// The directories of the user's `PATH` are held, whether or not they exist.
#[test]
fn search_path_is_held() {
    let scratch = repository(&[("tools/a", "")]);
    let usual = std::env::var("PATH").unwrap();
    let path = format!("./bin:{}/tools:{usual}:.", scratch.workspace.display());
    let run = scratch
        .run()
        .args(["-d", "--name", "box"])
        .env("PATH", path);
    run.sh("mkdir bin; touch bin/ls tools/ls work")
        .output()
        .success();
    scratch.belljar(["wait", "box"]).output().success();
    assert_eq!(held(&scratch, "box"), ["added bin/ls", "added tools/ls"]);
    assert_eq!(scratch.host("find * -type f"), "tools/a\nwork\n");
}
