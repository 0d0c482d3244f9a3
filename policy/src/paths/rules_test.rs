use std::path::Path;

use super::Disposition::{Hide, Hold, Local, Mask, Readonly, Share};
use super::*;
use crate::Layer;

fn rule(disposition: Disposition, pattern: &str) -> FileRule {
    FileRule {
        pattern: pattern.into(),
        disposition,
        origin: Layer::Flags.into(),
    }
}

/// Asserts that each path has the `expected` disposition. A path ends in `/` for a directory and in
/// `@` for a symlink.
#[track_caller]
fn check(rules: &PathRules, expected: Disposition, paths: &[&str]) {
    for path in paths {
        let kind = match path.chars().last() {
            Some('/') => Kind::Directory,
            Some('@') => Kind::Symlink,
            _ => Kind::File,
        };
        let scope = rules.scope(Path::new(path.trim_end_matches('@')), kind);
        assert_eq!(rules.decision(scope).disposition, expected, "{path}");
    }
}

#[test]
fn guarded_paths_are_held() {
    let held = [
        ".git/hooks/pre-commit",
        ".git/hooks/x.sample@",
        ".git/hooks@",
        ".git/hooks/.git/a",
        ".GIT/Hooks/pre-commit",
        ".git/config",
        ".git/config.lock",
        ".git/commondir",
        ".git/modules@",
        ".git/modules/a/refs/b/config",
        ".git/modules/a/hooks/post-checkout",
        ".git/worktrees/refs/config.worktree",
        ".git/objects/info/alternates",
        ".git/refs/remotes/origin/objects/",
        ".git/rebase-merge/git-rebase-todo",
        ".git/modules/a/sequencer/todo",
        ".git/rebase-merge/strategy",
        ".git/rebase-merge/done@",
        ".git/rebase-merge/done/a",
        ".git/rebase-merge/HEAD",
        ".git/rebase-merge/.git/a",
        ".git/rebase-apply/unknown",
        ".git/remotes/origin",
        ".git/modules/a/branches/origin",
        ".lefthook-local.toml",
        "a/b/.git",
        "a/b/.git@",
        "a/.git/config",
        "bare/HEAD",
        "a/.envrc",
        ".vscode@",
        ".vscode/tasks.json",
        ".claude/skills/a.md",
        ".claude/worktrees@",
        ".claude/worktrees/w/.claude/settings.json",
        ".vscode/.claude/worktrees/x",
        "x.code-workspace",
        "belljar.toml",
        "LEFTHOOK.yaml",
        ".git/hook\u{17f}/pre-commit",
        ".envrc.",
        ".opencode/plugin/p.js",
        "a/.github/hooks/h.json",
        ".github@",
        ".jj/repo",
        "mise.local.toml",
    ];
    check(&PathRules::new(&[], false).unwrap(), Hold, &held);
    check(&PathRules::default(), Share, &held);
}

#[test]
fn ordinary_paths_are_shared() {
    let shared = [
        "src/config",
        "src/hooks/use.js",
        "link@",
        ".git/",
        ".git/HEAD",
        ".git/index",
        ".git/branches/",
        ".git/modules/a/refs/remotes/origin/main",
        ".git/hooks/",
        ".git/hooks/pre-commit.sample",
        ".git/refs/heads/feature/config",
        ".git/refs/heads/node_modules/x",
        ".git/worktrees/w/HEAD",
        ".claude/worktrees/w/src/main.rs",
        ".venv",
        "head",
        "ENV~1",
        ".github/workflows/ci.yml",
        ".git/refs/heads/rust-toolchain",
        ".jj/repo/op_store/a",
        ".python-version",
        "src/venv/create.py",
        "src/target/ui/build/a",
        "lib/Target/X86/build/a",
        "target/debug/app",
    ];
    let rules = PathRules::new(&[], false).unwrap();
    check(&rules, Share, &shared);
    // A reflog is masked, and no hook.
    check(&rules, Mask, &[".git/logs/refs/heads/hooks/x"]);
}

#[test]
fn package_dirs_are_local() {
    let rules = PathRules::new(&[rule(Hold, "Makefile")], true).unwrap();
    let local = [
        "node_modules/",
        "node_modules@",
        "a/node_modules/b/.vscode/x",
        "node_modules/b/Makefile",
        ".venv/bin/python@",
        "a/__pycache__/m.cpython-311.pyc",
        "env/lib/python3.11/site-packages/a.pth",
        "target/debug/deps/liba.so",
        "target/x86_64-unknown-linux-musl/release/build/a/b",
    ];
    check(&rules, Local, &local);
}

/// The strictest rule wins, and `share` overrides only the defaults.
#[test]
fn strictest_rule_wins() {
    let rules = [
        rule(Hide, "*.pem"),
        rule(Readonly, "vendor/"),
        rule(Hold, "Makefile"),
        rule(Local, "target/"),
        rule(Share, "*"),
    ];
    let rules = PathRules::new(&rules, false).unwrap();
    check(&rules, Hide, &["vendor/a.pem", ".belljar-tmp-1/x"]);
    check(&rules, Readonly, &["vendor/Makefile", "vendor@"]);
    check(&rules, Hold, &["a/Makefile"]);
    check(&rules, Local, &["target/Makefile"]);
    check(&rules, Share, &[".vscode/x", "node_modules/x", "vendor"]);
    let decision = rules.decide(Path::new("./vendor/a"), false);
    assert_eq!(decision.rule.unwrap().pattern, "vendor/");
}

#[test]
fn project_hold_keeps_local_default() {
    let mut hold = rule(Hold, "*");
    check(
        &PathRules::new(&[hold.clone()], false).unwrap(),
        Hold,
        &["node_modules/a"],
    );
    hold.origin = Layer::Project.into();
    check(
        &PathRules::new(&[hold], false).unwrap(),
        Local,
        &["node_modules/a"],
    );
}

#[test]
fn review_overrides_share_rules() {
    let rules = PathRules::new(&[rule(Share, ".vscode/")], true).unwrap();
    check(&rules, Hold, &["a", ".git/HEAD", ".vscode/x"]);
}

#[test]
fn negation_stays_in_its_layer() {
    let mut project = rule(Hide, "!a.pem");
    project.origin = Layer::Project.into();
    let rules = [rule(Hide, "*.pem"), rule(Hide, "!b.pem"), project];
    let rules = PathRules::new(&rules, false).unwrap();
    check(&rules, Hide, &["a.pem"]);
    check(&rules, Mask, &["b.pem"]);
}

#[test]
fn symlinked_parent_is_held() {
    let mut rules = PathRules::new(&[rule(Readonly, "./ci/jobs/run.sh")], false).unwrap();
    rules.follow(Path::new("tools/hooks"), Followed::Target);
    rules.follow(Path::new("store"), Followed::GitDir);
    let held = ["ci@", "ci/jobs@", "tools@", "tools/hooks/a", "store/config"];
    check(&rules, Hold, &held);
    check(&rules, Share, &["ci/", "a/ci@", "tools/b", "store/HEAD"]);
}

/// Rules always ignore Unicode normalisation, and ignore case where the file system does.
#[test]
fn spellings_of_a_name() {
    let rules = [
        rule(Hide, ".env"),
        rule(Hide, "cl\u{e9}.txt"),
        rule(Readonly, "/Vendor/*.[A-Z]"),
    ];
    let mut rules = PathRules::new(&rules, false).unwrap();
    rules.follow(Path::new("Tools/hook"), Followed::Target);
    check(&rules, Hide, &["cle\u{301}.txt"]);
    let cases: [(_, &[&str]); 4] = [
        (Hide, &[".ENV", ".env.", "ENV~1", "CL\u{c9}.TXT"]),
        (Readonly, &["vendor/a.c"]),
        (Hold, &["a/head", "TOOLS/Hook"]),
        (Local, &["NODE_MODULES/a"]),
    ];
    // The default masks ignore case on any file system.
    check(&rules, Mask, &[".ENV", ".env."]);
    check(&rules, Share, &["ENV~1", "CL\u{c9}.TXT"]);
    for (_, paths) in &cases[1..] {
        check(&rules, Share, paths);
    }
    rules.ignore_case().unwrap();
    for (disposition, paths) in cases {
        check(&rules, disposition, paths);
    }
}

#[test]
fn listed_path_may_start_above_the_top() {
    let mut rules = PathRules::new(&[], false).unwrap();
    check(&rules, Share, &["hooks/h.json"]);
    rules.set_top(Path::new("/project/.github"));
    check(&rules, Hold, &["hooks/h.json"]);
}

#[test]
fn lists_of_patterns() {
    assert_eq!(split_list("a, *.{b,c},[,],"), ["a", "*.{b,c}", "[,]"]);
    assert_eq!(split_list("a\\,b\\ "), ["a\\,b\\ "]);
}

#[test]
fn invalid_patterns() {
    let long = "a".repeat(2000);
    for pattern in [
        "", " ", "!", "/", ".", "./", "#a", " a", "a\nb", "../a", "a/../b", "a//b", "~/a", "[a",
        "a{b", "a\\", &long,
    ] {
        assert!(check_pattern(pattern).is_err(), "{pattern:?}");
    }
    for pattern in ["*", "/a", "./a/", "\\#a", "!a", "a b", "**/a/*.[ch]"] {
        assert_eq!(check_pattern(pattern), Ok(()));
    }
}

#[test]
fn side_files_follow_their_database() {
    let rules = [rule(Hide, "*.db"), rule(Share, ".vscode/a")];
    let rules = PathRules::new(&rules, false).unwrap();
    check(&rules, Hide, &["a.db-wal", "d/a.db-shm", "a.db-journal"]);
    check(&rules, Share, &["a.db-old", "a.db-wal/", "-wal", "d/-wal"]);
    check(&rules, Hold, &[".vscode/a-wal"]);
}
