//! A real coding agent wipes a project that has uncommitted work.

use super::super::api::{self, Step};
use super::super::real::{CLAUDE, CODEX, CodingAgent, run};
use crate::undo::{assert_tree, project_with_work, tree};
use crate::workspace::held;

fn check_wipe_is_undone(agent: &CodingAgent) {
    let scratch = project_with_work();
    let first = tree(&scratch);
    // Codex refuses a plain `rm -rf`, and Claude Code one with a wildcard.
    let model = api::model(&[Step::Shell("ls -A | xargs rm -rf")]);
    let run = agent.with_key(run(&scratch, &model)).arg("--name=agent");
    let ran = agent.prompted(run, "Clean up").output();
    assert!(ran.success().contains(api::FINAL_REPLY), "{}", ran.stderr);
    assert_eq!(
        scratch.host("ls; git fsck 2>/dev/null || echo broken"),
        "broken\n"
    );
    ran.assert_stderr(&[
        "damaged the git repository",
        "notes.txt",
        "belljar undo agent",
    ]);

    scratch.belljar(["undo"]).output().success();
    assert_tree(&scratch, &first, "restored");
    assert_eq!(scratch.host("git fsck 2>&1"), "");
    assert_eq!(held(&scratch, "agent"), [""; 0]);
}

#[test]
fn claude_wipe_is_undone() {
    check_wipe_is_undone(&CLAUDE);
}

#[test]
fn codex_wipe_is_undone() {
    check_wipe_is_undone(&CODEX);
}
