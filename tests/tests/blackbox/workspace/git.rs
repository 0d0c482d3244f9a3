//! Everyday git commands, in the guest and on the host.
//!
//! A write that could make the host run code, such as a git hook or alias, is held: it reaches the
//! host only through `belljar apply`.

use super::{held, repository};

/// Pushing, cloning, worktrees and submodules work without `belljar apply`.
#[test]
fn common_commands_need_no_apply() {
    let scratch = repository(&[("a", "a\n")]);
    scratch.host("git clone -q --bare . ../remote.git && git remote add origin /mnt/remote.git");
    let ran = scratch
        .run()
        .args(["--name", "box", "-v", "../remote.git:/mnt/remote.git"])
        .sh("git checkout -qb t && git push -qu origin t
             git worktree add -q .claude/worktrees/w
             git -c protocol.file.allow=always submodule add -q /mnt/remote.git sub
             git init -q fresh && git -C fresh config core.filemode
             git config alias.st status")
        .output();
    assert_eq!(ran.success(), "true\n");
    assert_eq!(held(&scratch, "box"), ["modified .git/config"]);
    assert_eq!(
        scratch.host(
            "git rev-parse --abbrev-ref t@{upstream}; git config alias.st || echo held
             for dir in .claude/worktrees/w sub fresh; do git -C $dir status --porcelain --branch; done | cut -c1-4"
        ),
        "origin/t\nheld\n## w\n## m\n## N\n"
    );

    scratch.host("git config core.editor vi");
    scratch.belljar(["apply", "box"]).output().success();
    assert_eq!(
        scratch.host("git config alias.st; git config core.editor"),
        "status\nvi\n"
    );
}

/// A linked worktree or a submodule works as the workspace, and the same paths are held.
#[test]
fn worktree_or_submodule_workspace() {
    let mut scratch = repository(&[("a", "a\n")]);
    scratch.host(
        "git worktree add -q ../linked
         git -c protocol.file.allow=always submodule add -q \"$PWD\" sub",
    );
    let main = scratch.workspace.clone();
    for (name, checkout, git_dir) in [
        ("linked", scratch.outside("linked"), main.join(".git")),
        ("sub", main.join("sub"), main.join(".git/modules/sub")),
    ] {
        scratch.workspace = checkout;
        let script = format!(
            r#"echo b > b; git add b; git -c user.name=T -c user.email=t@example.com commit -qm {name}
               echo x > "$(git rev-parse --git-path hooks)/pre-commit"
               test ! -e {}/a"#,
            main.display()
        );
        scratch
            .run()
            .args(["--name", name])
            .sh(&script)
            .output()
            .success();
        assert_eq!(
            scratch.host("git status --porcelain; git log -1 --format=%s"),
            format!("{name}\n")
        );
        let hook = git_dir.join("hooks/pre-commit");
        assert_eq!(held(&scratch, name), [format!("added {}", hook.display())]);
        assert!(!hook.exists());
    }
}
