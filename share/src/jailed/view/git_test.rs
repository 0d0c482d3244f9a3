//! Tests of how the server guards real git repositories.

use belljar_policy::paths::Disposition::Hide;
use rustix::io::Errno;

use crate::testing::{Fixture, Guest};
use crate::{Error, prepare};

/// Appends `text` to `.git/config` in the guest, the way git would.
fn add_config(guest: &Guest, text: &str) {
    guest.put_locked(".git/config", &(guest.read(".git/config").unwrap() + text));
}

/// Writes each path, and checks that all are held.
#[track_caller]
fn assert_held(fixture: &Fixture, guest: &Guest, paths: &[&str]) {
    for path in paths {
        guest.put(path, "planted");
        assert_ne!(fixture.read(path).as_deref(), Some("planted"), "{path}");
        assert!(
            fixture
                .changes()
                .iter()
                .any(|change| change.ends_with(path)),
            "{path}"
        );
    }
}

/// Harmless keys reach the host even while other keys of the same file are held.
#[test]
fn harmless_keys_apply_at_once() {
    let fixture = Fixture::new(&[]).committed();
    fixture.git(".", "remote add origin /nowhere");
    let guest = fixture.start();
    add_config(&guest, "[user]\n\tname = A\n");
    assert_eq!(
        (
            fixture.git(".", "config --local user.name"),
            fixture.changes()
        ),
        ("A".into(), vec![])
    );

    add_config(&guest, "[core]\n\tfsmonitor = evil\n");
    add_config(&guest, "[branch \"t\"]\n\tremote = origin\n");
    assert_eq!(fixture.git(".", "config branch.t.remote"), "origin");
    assert!(!fixture.read(".git/config").unwrap().contains("evil"));
    assert!(guest.read(".git/config").unwrap().contains("evil"));
    assert_eq!(fixture.changes(), ["modified .git/config"]);
}

#[test]
fn host_config_lock_is_untouched() {
    let fixture = Fixture::new(&[]).committed();
    fixture.put(".git/config.lock", "host");
    fixture.start().write(".git/config.lock", "evil").unwrap();
    assert_eq!(fixture.read(".git/config.lock").unwrap(), "host");
}

/// A key that both sides changed is a conflict.
#[test]
fn apply_merges_config_by_key() {
    let fixture = Fixture::new(&[]).committed();
    let guest = fixture.start();
    add_config(&guest, "[alias]\n\tst = status\n");
    fixture.git(".", "config core.editor vi");
    fixture.apply(&[]).unwrap();
    assert_eq!(
        fixture.git(".", "config --get-regexp ^(alias|core.editor)"),
        "core.editor vi\nalias.st status"
    );

    add_config(&guest, "[core]\n\tpager = a\n");
    fixture.git(".", "config core.pager b");
    let error = fixture.apply(&[]).unwrap_err().to_string();
    assert!(error.contains("the host changed core.pager too"), "{error}");
}

#[test]
fn referenced_paths_are_held() {
    let fixture = Fixture::new(&[
        (
            "team.config",
            "[includeIf \"onbranch:x\"]\npath = deep/more.config\n",
        ),
        (
            "deep/more.config",
            "[core]\nhooksPath = tools/hooks\n[filter \"f\"]\nclean = sh bin/clean %f\n",
        ),
        ("bin/clean", ""),
        (".envrc@", "hop"),
        ("hop@", "env/real"),
        ("never/entered/.envrc@", "../../far"),
        ("sub/.vscode/tasks.json@", "../tasks.json"),
    ])
    .committed();
    fixture.git(".", "config include.path ../team.config");
    fixture.put(".git/hooks/pre-push@", "../../scripts/push");
    let guest = fixture.start();
    guest.symlink("tools", "elsewhere").unwrap();
    assert_eq!(fixture.changes(), ["added tools"]);
    guest.unlink("tools").unwrap();
    let paths = [
        "team.config",
        "deep/more.config",
        "tools/hooks/pre-commit",
        ".git/tools/hooks/update",
        "bin/clean",
        "env/real",
        "scripts/push",
        "sub/tasks.json",
        "far",
    ];
    assert_held(&fixture, &guest, &paths);
    guest.put("other", "x");
    guest.rename("other", "hop").unwrap();
    assert!(fixture.path("hop").is_symlink());
    guest.put("bin/other", "shared");
    assert_eq!(fixture.read("bin/other").unwrap(), "shared");
}

/// The guest also cannot turn an ordinary directory into a repository.
#[test]
fn bare_repositories_are_guarded() {
    let fixture = Fixture::new(&[]);
    fixture.git(".", "init -q --bare bare");
    let guest = fixture.start();
    assert_held(
        &fixture,
        &guest,
        &["fake/HEAD", "bare/config", "bare/hooks/update"],
    );
    guest.put("d/config", "[core]\nfsmonitor = evil\n");
    guest.rename("d", ".git").unwrap();
    assert!(guest.read(".git/config").unwrap().contains("evil"));
    assert_eq!(fixture.read(".git/config"), None);
}

/// A pointer file is applied only if it points into a guarded git directory.
#[test]
fn only_harmless_pointers_apply() {
    let fixture = Fixture::new(&[]).committed();
    let guest = fixture.start();
    let pointer = format!("gitdir: {}\n", fixture.path(".git/worktrees/w").display());
    guest.put(
        ".git/worktrees/w/gitdir",
        fixture.path("w/.git\n").to_str().unwrap(),
    );
    guest.put("w/.git", &pointer);
    guest.put(".git/worktrees/w/commondir", "../..\n");
    assert_eq!(
        (fixture.read("w/.git"), fixture.changes()),
        (Some(pointer), vec![])
    );

    guest.put(".git/refs/x/config", "");
    guest.put("evil/config", "");
    let pointers = [
        ("a/.git", "gitdir: ../evil\n"),
        ("b/.git", "gitdir: ../.git/refs/x\n"),
        ("c/.git", "gitdir: ../link/../.git\n"),
        (".git/commondir", "../evil\n"),
        (".git/worktrees/v/commondir", "../../../evil\n"),
    ];
    for (path, text) in pointers {
        guest.put(path, text);
        assert_eq!(fixture.read(path), None, "{path}");
    }
}

#[test]
fn new_checkout_cannot_add_hooks() {
    let fixture = Fixture::new(&[]).committed();
    fixture.git(".", "config core.hooksPath checks");
    let guest = fixture.start();
    guest.put(".git/worktrees/w/HEAD", "ref: refs/heads/w\n");
    guest.put("early/checks/pre-commit", "planted");
    for checkout in ["early/.git", "late/.git"] {
        guest.put(checkout, "gitdir: ../.git/worktrees/w\n");
    }
    assert_eq!(fixture.changes(), ["added early/.git"]);
    assert_held(&fixture, &guest, &["late/checks/pre-commit"]);
}

/// `core.worktree` must name an ordinary directory, and the guest cannot replace that with a
/// symlink.
#[test]
fn submodule_worktree_is_checked() {
    let fixture = Fixture::new(&[]).committed();
    let guest = fixture.start();
    for (name, checkout) in [
        ("a", "../../../sub"),
        ("b", "../../hooks"),
        ("c", "../../../../outside"),
    ] {
        guest.put_locked(
            &format!(".git/modules/{name}/config"),
            &format!("[core]\n\tworktree = {checkout}\n"),
        );
    }
    guest.symlink("sub", ".git/hooks").unwrap();
    assert_eq!(
        fixture.changes(),
        [
            "added .git/modules/b/config",
            "added .git/modules/c/config",
            "added sub"
        ]
    );
}

/// Moving and removing a repository that the guest created leaves nothing held.
#[test]
fn guest_repository_moves_freely() {
    let fixture = Fixture::new(&[]);
    let guest = fixture.start();
    guest.put("tmp/.git/hooks/a.sample", "");
    guest.put_locked(
        "tmp/.git/config",
        "[remote \"origin\"]\n\turl = https://example.com/a\n",
    );
    let config = guest.read("tmp/.git/config").unwrap();
    let tracking = "[branch \"main\"]\n\tremote = origin\n\tmerge = refs/heads/main\n";
    guest.put_locked("tmp/.git/config", &(config + tracking));
    guest.rename("tmp", "clone").unwrap();
    assert!(
        fixture
            .read("clone/.git/config")
            .unwrap()
            .contains("example.com")
    );
    guest.remove_all("clone");
    assert_eq!((fixture.snapshot().len(), fixture.changes()), (0, vec![]));
}

#[test]
fn outer_git_dir_must_point_back() {
    let mut fixture = Fixture::new(&[("../outside/other/", ""), ("../forged/", "")]).committed();
    fixture.git(".", "worktree add -q ../linked");
    fixture.git(".", "clone -q . ../super");
    fixture.git(
        "../super",
        &format!("submodule add -q {} sub", fixture.path(".").display()),
    );
    fixture.put("../forged/.git", &fixture.read("../linked/.git").unwrap());
    for (workspace, git_dir) in [
        ("../linked", Some(".git")),
        ("../super/sub", Some("../super/.git/modules/sub")),
        ("../forged", None),
    ] {
        fixture.next_sandbox();
        fixture.spec.workspace = Some(fixture.path(workspace));
        let mut guest = fixture.start();
        let outer = guest.host.mounts().iter().find(|mount| mount.name == "git");
        assert_eq!(
            outer.map(|mount| mount.target.clone()),
            git_dir.map(|dir| fixture.path(dir))
        );
        if let Some(dir) = git_dir {
            guest.switch_to("git");
            guest.put("hooks/pre-commit", "planted");
            let hook = fixture.path(dir).join("hooks/pre-commit");
            assert_eq!(fixture.changes(), [format!("added {}", hook.display())]);
            assert!(!hook.exists());
        }
    }
}

/// The check works with every index format.
#[test]
fn hiding_tracked_file_is_refused() {
    let fixture = Fixture::new(&[("d/a", ""), ("d/key.pem", "")])
        .committed()
        .rule(Hide, "*.pem");
    for format in ["--index-version 2", "--index-version 4", "--split-index"] {
        fixture.git(".", &format!("update-index {format}"));
        let error = prepare(fixture.spec.clone()).unwrap_err();
        assert!(
            matches!(&error, Error::HidesTrackedFile { path, .. } if path.ends_with("d/key.pem")),
            "{error}"
        );
    }
    fixture.git(".", "update-index --no-split-index");
    fixture.git(".", "rm -q --cached d/key.pem");
    assert_eq!(fixture.start().read("d/key.pem"), Err(Errno::NOENT));
}

/// The guest cannot use modes or a huge config to stop the next run from following references.
#[test]
fn guarded_files_stay_readable() {
    let fixture = Fixture::new(&[("deep/more.config", ""), ("plain/", "")]).committed();
    fixture.git(".", "config include.path ../deep/more.config");
    let guest = fixture.start();
    for (dir, mode) in [(".git/hooks", 0o500), ("deep", 0o500), ("plain", 0)] {
        let node = guest.node(dir).unwrap();
        guest.chmod(node, 0).unwrap();
        assert_eq!(guest.getattr(node).unwrap().mode & 0o777, mode, "{dir}");
        guest.chmod(node, 0o755).unwrap();
    }
    add_config(&guest, &format!("[user]\nname={}\n", "a".repeat(500_000)));
    assert_eq!(fixture.changes(), ["modified .git/config"]);
}

#[test]
fn oversized_config_fails_start() {
    let includes = format!("[include]\n{}", "path = config\n".repeat(20));
    let deep = format!("[core]\nhooksPath = {}\n", "a/".repeat(400_000));
    let many = "[a]\n".repeat(60_000);
    let large = "#".repeat(2 << 20);
    let own = [&includes, &deep, &many, &large].map(|config| (".git/config", config));
    for (path, config) in own.into_iter().chain([(".git/modules/m/config", &large)]) {
        let fixture = Fixture::new(&[(".git/HEAD", "ref: refs/heads/main\n"), (path, config)]);
        let error = format!("{:?}", prepare(fixture.spec.clone()).map(drop).unwrap_err());
        assert!(error.contains("too many includes or paths"), "{error}");
    }
}

/// Creating a directory with the name of a removed config does not undo the removal.
#[test]
fn mkdir_over_removed_config() {
    let fixture = Fixture::new(&[]).committed();
    let guest = fixture.start();
    guest.unlink(".git/config").unwrap();
    assert_eq!(guest.mkdir(".git/config"), Err(Errno::EXIST));
    assert_eq!(fixture.changes(), ["deleted .git/config"]);
}

/// A plan reaches the host unless it has an `exec` line, and then the host has no stale one.
#[test]
fn rebase_plan_lands_without_exec() {
    const PLAN: &str = ".git/rebase-merge/git-rebase-todo";
    let fixture = Fixture::new(&[]).committed();
    let guest = fixture.start();
    guest.put(".git/rebase-merge/head-name", "refs/heads/main\n");
    guest.put_locked(PLAN, "pick 1a2b3c4 one\n");
    assert_eq!(fixture.read(PLAN).unwrap(), "pick 1a2b3c4 one\n");
    assert_eq!(fixture.changes(), [""; 0]);

    guest.put(PLAN, "exec planted\n");
    assert_eq!(fixture.read(PLAN), None);
    assert_eq!(fixture.changes(), [format!("added {PLAN}")]);
    guest.rename(PLAN, ".git/rebase-merge/done").unwrap();
    guest.rename(".git/rebase-merge/done", PLAN).unwrap();
    assert_eq!(fixture.read(PLAN), None, "by a rename");
    let options = [".git/rebase-merge/strategy", ".git/rebase-apply/apply-opt"];
    assert_held(&fixture, &guest, &options);

    guest.put_locked(PLAN, "noop\n");
    assert_eq!(fixture.read(PLAN).unwrap(), "noop\n");
    guest.remove_all(".git/rebase-merge");
    guest.remove_all(".git/rebase-apply");
    assert!(!fixture.path(".git/rebase-merge").exists());
    assert_eq!(fixture.changes(), [""; 0]);
}

/// The summary names the rebase, and the guarded files that its remaining commits would write.
#[test]
fn unfinished_rebase_is_named() {
    let fixture = Fixture::new(&[]).committed();
    fixture.put(".envrc", "planted");
    for args in ["add .envrc", "commit -qm second"] {
        fixture.git(".", args);
    }
    let dangling = fixture.git(".", "rev-parse --short HEAD");
    fixture.git(".", "reset -q --hard HEAD^");
    let guest = fixture.start();
    guest.put(".git/rebase-merge/msgnum", "1\n");
    let plan = format!("pick {dangling} second\n");
    guest.put_locked(".git/rebase-merge/git-rebase-todo", &plan);
    drop(guest);
    let notable = fixture.held().summary().unwrap().notable;
    assert_eq!(notable.unfinished, [".git/rebase-merge/"]);
    assert_eq!(notable.committed, [".envrc"]);
}
