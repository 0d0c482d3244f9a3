//! What is said of a recipe before any guest boots.

use std::os::unix::fs::symlink;
use std::time::{Duration, SystemTime};

use belljar_tests::Scratch;

use super::{SHELL_AGENT, in_hours, recipe, sign_in};

const KEY: &str = "sk-ant-api03-madeUpMadeUpMadeUp0123";

#[test]
fn an_unknown_name_lists_the_near_ones_or_else_all() {
    let scratch = Scratch::new();
    recipe(&scratch, SHELL_AGENT);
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
        ran.refused(&[&format!("there is no recipe `{name}`"), advice]);
    }
}

#[test]
fn policy_show_and_check_tell_what_a_recipe_adds_and_the_ceiling_binds_it() {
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
    let machine = scratch.write(
        scratch.outside("machine.toml"),
        "ceiling.allow = ['a.test']",
    );
    let ran = check(messages)
        .env("BELLJAR_MACHINE_POLICY", machine)
        .output();
    ran.exited(1);
    ran.said(&["api.anthropic.com stays closed (machine"]);
}

#[test]
fn a_missing_or_expired_login_stops_the_start_with_the_way_to_get_one() {
    let scratch = Scratch::new();
    scratch.run().args(["-d", "claude"]).output().refused(&[
        "no key or login for claude",
        "run `claude` on the host, or export ANTHROPIC_API_KEY or CLAUDE_CODE_OAUTH_TOKEN",
    ]);
    recipe(&scratch, SHELL_AGENT);
    let past = SystemTime::now() - Duration::from_hours(3);
    sign_in(&scratch, "access-made-up", "refresh-made-up", past);
    let ran = scratch.run().arg("mine").output();
    ran.refused(&["expired 3 h ago", "run `mine login`", "export MINE_KEY"]);
    assert!(scratch.sandboxes().is_empty());
}

#[test]
fn a_login_file_that_the_guest_could_read_stops_the_start_even_if_a_key_is_used() {
    let scratch = Scratch::new();
    recipe(&scratch, SHELL_AGENT);
    symlink(&scratch.workspace, scratch.home.join(".mine")).unwrap();
    sign_in(&scratch, "access-made-up", "refresh-made-up", in_hours(48));
    let run = scratch.run().env("MINE_KEY", KEY);
    let ran = run
        .args(["--deny=api.test", "mine", "--", "cat login.json"])
        .output();
    ran.refused(&["login.json", "which the guest can reach"]);
}
