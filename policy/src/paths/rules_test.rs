use std::path::Path;

use super::Disposition::{Hide, Hold, Local, Readonly, Share};
use super::*;
use crate::Layer;

fn rule(disposition: Disposition, pattern: &str) -> FileRule {
    FileRule {
        pattern: pattern.into(),
        disposition,
        origin: Layer::Flags.into(),
    }
}

/// A path ends in `/` for a directory and in `@` for a symlink.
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
fn what_the_host_would_run_is_held_at_any_depth() {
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
    ];
    check(&PathRules::new(&[], false).unwrap(), Hold, &held);
    check(&PathRules::default(), Share, &held);
}

#[test]
fn ordinary_work_is_shared() {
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
        ".git/logs/refs/heads/hooks/x",
        ".git/refs/heads/node_modules/x",
        ".git/worktrees/w/HEAD",
        ".claude/worktrees/w/src/main.rs",
        ".venv",
    ];
    check(&PathRules::new(&[], false).unwrap(), Share, &shared);
}

#[test]
fn packages_are_local_with_all_that_is_in_them() {
    let rules = PathRules::new(&[rule(Hold, "Makefile")], true).unwrap();
    let local = [
        "node_modules/",
        "node_modules@",
        "a/node_modules/b/.vscode/x",
        "node_modules/b/Makefile",
        ".venv/bin/python@",
    ];
    check(&rules, Local, &local);
}

#[test]
fn the_strictest_rule_wins_and_share_lifts_only_defaults() {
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
fn a_projects_hold_does_not_lift_the_local_default() {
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
fn review_holds_even_what_a_rule_shares() {
    let rules = PathRules::new(&[rule(Share, ".vscode/")], true).unwrap();
    check(&rules, Hold, &["a", ".git/HEAD", ".vscode/x"]);
}

#[test]
fn a_negation_takes_back_only_its_own_layer() {
    let mut project = rule(Hide, "!a.pem");
    project.origin = Layer::Project.into();
    let rules = [rule(Hide, "*.pem"), rule(Hide, "!b.pem"), project];
    let rules = PathRules::new(&rules, false).unwrap();
    check(&rules, Hide, &["a.pem"]);
    check(&rules, Share, &["b.pem"]);
}

#[test]
fn a_symlink_on_the_way_to_a_guarded_path_is_held() {
    let mut rules = PathRules::new(&[rule(Readonly, "./ci/jobs/run.sh")], false).unwrap();
    rules.follow(Path::new("tools/hooks"), Followed::Target);
    rules.follow(Path::new("store"), Followed::GitDir);
    let held = ["ci@", "ci/jobs@", "tools@", "tools/hooks/a", "store/config"];
    check(&rules, Hold, &held);
    check(&rules, Share, &["ci/", "a/ci@", "tools/b", "store/HEAD"]);
}

#[test]
fn patterns_that_could_never_match_are_refused() {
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
