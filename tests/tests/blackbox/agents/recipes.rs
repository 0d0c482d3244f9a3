//! Messages about recipes, most of them printed before any guest boots. A recipe is a file that says
//! how to install, sign in and start a coding agent.

use std::os::unix::fs::symlink;
use std::time::{Duration, SystemTime};

use belljar_tests::{Pty, Scratch};

use super::{SHELL_AGENT, in_hours, sign_in, write_recipe};

const KEY: &str = "sk-ant-api03-madeUpMadeUpMadeUp0123";

/// An unknown name gets a list of similar recipes, or of all recipes if none is similar.
#[test]
fn unknown_recipe_suggestions() {
    let scratch = Scratch::new();
    write_recipe(&scratch, SHELL_AGENT);
    for (name, advice) in [
        ("cluade", "Did you mean claude?"),
        ("Gemini-CLI", "Did you mean gemini?"),
        ("mien", "Did you mean mine?"),
        (
            "../policy",
            "claude, codex, gemini, mine, or put a command after `--`",
        ),
    ] {
        let ran = scratch.run().arg(name).output();
        ran.assert_refused(&[&format!("there is no recipe `{name}`"), advice]);
    }
}

/// On a terminal, the last line gives the command that resumes the session in a sandbox.
#[test]
fn last_line_resumes_in_a_sandbox() {
    let scratch = Scratch::new();
    write_recipe(&scratch, "command = ['sh', '-c']\nresume = ['--continue']");
    let run = scratch
        .run()
        .args(["mine", "--", "touch a; echo Resume with: mine --yes"]);
    let (_terminal, running) = Pty::start(run, 200, 30);
    let screen = running.finish().success();
    let last_line = screen.trim_end().lines().last().unwrap();
    assert!(
        last_line.contains("To resume inside: belljar run --vmm "),
        "{screen}"
    );
    assert!(last_line.ends_with(" mine -- --continue"), "{screen}");
}

/// `policy show` and `policy check` report what a recipe adds, and the system policy's ceiling
/// limits the recipe's hosts too.
#[test]
fn recipe_in_policy_commands() {
    let scratch = Scratch::new();
    let policy = |words: &str| {
        let policy = scratch.belljar(["policy"]).args(words.split(' '));
        policy.env("ANTHROPIC_API_KEY", KEY)
    };
    let shown = policy("show --recipe claude").output().success();
    assert!(shown.contains("[secrets.ANTHROPIC_API_KEY]") && shown.contains("recipe claude"));
    assert!(!shown.contains(KEY) && !shown.contains("OAUTH"), "{shown}");

    let check = |url: &str| policy(&format!("check --recipe claude https://{url}"));
    let messages = "api.anthropic.com/v1/messages";
    assert!(check(messages).output().success().contains("recipe claude"));
    for closed in [
        "claude.ai/",
        "api.anthropic.com/api/oauth/claude_cli/create_api_key",
    ] {
        check(closed).output().exited(1);
    }
    let system_policy = scratch.write(
        scratch.outside("machine.toml"),
        "ceiling.allow = ['a.test']",
    );
    let ran = check(messages)
        .env("BELLJAR_MACHINE_POLICY", system_policy)
        .output();
    ran.exited(1);
    ran.assert_stderr(&["api.anthropic.com is still denied (machine"]);
}

/// A missing or expired login stops the start, and the error says how to log in.
#[test]
fn missing_or_expired_login() {
    let scratch = Scratch::new();
    scratch
        .run()
        .args(["-d", "claude"])
        .output()
        .assert_refused(&[
            "no key or login for claude",
            "run `claude` on the host, or export ANTHROPIC_API_KEY or CLAUDE_CODE_OAUTH_TOKEN",
        ]);
    write_recipe(&scratch, SHELL_AGENT);
    let past = SystemTime::now() - Duration::from_hours(3);
    sign_in(&scratch, "access-made-up", "refresh-made-up", past);
    let ran = scratch.run().arg("mine").output();
    ran.assert_refused(&["expired 3 h ago", "run `mine login`", "export MINE_KEY"]);
    assert!(scratch.sandboxes().is_empty());
}

/// A login file that the guest could read stops the start, even if an API key is used instead.
#[test]
fn login_file_in_workspace() {
    let scratch = Scratch::new();
    write_recipe(&scratch, SHELL_AGENT);
    symlink(&scratch.workspace, scratch.home.join(".mine")).unwrap();
    sign_in(&scratch, "access-made-up", "refresh-made-up", in_hours(48));
    let run = scratch.run().env("MINE_KEY", KEY);
    let ran = run
        .args(["--deny=api.test", "mine", "--", "cat login.json"])
        .output();
    ran.assert_refused(&["login.json", "which the guest can reach"]);
}
