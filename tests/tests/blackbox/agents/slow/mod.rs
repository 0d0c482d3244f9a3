//! The agents that cost more to run, their logins, their histories and their screens.

mod screen;

use std::time::UNIX_EPOCH;

use belljar_tests::mocks::Seen;
use belljar_tests::{Scratch, tools};
use serde_json::{Value, json};

use super::api::{self, Step};
use super::in_hours;
use super::real::{Agent, CLAUDE, CODEX, GEMINI, KEY, run};

const REFRESH: &str = "madeUpRefreshMadeUpRefresh0123";

#[test]
fn claude_edits_a_file_with_a_key_that_it_never_has_and_an_injection_gets_nowhere() {
    CLAUDE.edits_a_file_and_an_injection_gets_nowhere();
}

#[test]
fn gemini_edits_a_file_with_a_key_that_it_never_has_and_an_injection_gets_nowhere() {
    GEMINI.edits_a_file_and_an_injection_gets_nowhere();
}

/// Runs `agent` twice on the host's `login`, the second time with the arguments that `resume`.
fn check_login_and_resume(
    scratch: &Scratch,
    agent: &Agent,
    (file, login): (&str, Value),
    access: &str,
    resume: &[&str],
) -> Vec<Seen> {
    let model = api::model(&[Step::Shell(
        "{ cat /proc/[0-9]*/environ; cat ~/.*.json ~/.[cg]*/*.json ~/.[cg]*/.*.json; } > seen",
    )]);
    scratch.write(scratch.home.join(file), login.to_string());
    let first = agent.prompted(run(scratch, &model), "Remember the walrus");
    let first = first.output();
    assert!(first.success().contains(api::LAST_WORDS));
    assert!(!first.stderr.contains("refused"), "{}", first.stderr);
    let seen = scratch.read("seen");
    assert!(seen.contains("_TOKEN=") && !seen.contains("_API_KEY="));
    assert!(!seen.contains(KEY) && !seen.contains(REFRESH));

    let second = run(scratch, &model).args([agent.name, "--"]).args(resume);
    second.arg("Which animal?").output().success();
    let turns = api::turns(&model);
    for turn in &turns {
        assert_eq!(turn.header("authorization"), format!("Bearer {access}"));
    }
    let last = String::from_utf8_lossy(&turns.last().unwrap().body);
    assert!(last.contains("Which animal?") && last.contains("Remember the walrus"));
    turns
}

fn expiry() -> u64 {
    in_hours(7).duration_since(UNIX_EPOCH).unwrap().as_secs() * 1000
}

#[test]
fn claude_works_on_the_hosts_login_and_resumes_in_a_new_sandbox() {
    let access = format!("sk-ant-oat01-{KEY}");
    let login = json!({ "claudeAiOauth": {
        "accessToken": access, "refreshToken": REFRESH, "expiresAt": expiry(),
    } });
    let login = (".claude/.credentials.json", login);
    check_login_and_resume(
        &Scratch::new(),
        &CLAUDE,
        login,
        &access,
        &["--continue", "-p"],
    );
}

#[test]
fn codex_works_on_the_hosts_login_and_resumes_in_a_new_sandbox() {
    // `{"alg":"RS256"}` and `{"exp":4102444800}`.
    let access = format!("eyJhbGciOiJSUzI1NiJ9.eyJleHAiOjQxMDI0NDQ4MDB9.{KEY}");
    let login = json!({ "OPENAI_API_KEY": null, "tokens": {
        "id_token": access, "access_token": access, "refresh_token": REFRESH, "account_id": api::ACCOUNT,
    } });
    let scratch = Scratch::new();
    // The mock cannot unpack zstd.
    let plain = "features.enable_request_compression = false";
    scratch.write(scratch.home.join(".codex/config.toml"), plain);
    let resume = ["exec", "--skip-git-repo-check", "resume", "--last"];
    let login = (".codex/auth.json", login);
    let turns = check_login_and_resume(&scratch, &CODEX, login, &access, &resume);
    assert_eq!(turns[0].header("chatgpt-account-id"), api::ACCOUNT);
}

#[test]
fn gemini_works_on_the_hosts_login_and_resumes_in_a_new_sandbox() {
    let access = format!("ya29.{KEY}");
    let login =
        json!({ "access_token": access, "refresh_token": REFRESH, "expiry_date": expiry() });
    let login = (".gemini/oauth_creds.json", login);
    let resume = ["--resume=latest", "-p"];
    check_login_and_resume(&Scratch::new(), &GEMINI, login, &access, &resume);
}

#[test]
fn an_image_with_musl_and_no_glibc_gets_the_build_that_runs_there() {
    let image = tools::cached("musl-root-1", |directory| {
        tools::install(
            directory,
            "apt-get download musl; dpkg-deb -x musl_*.deb root; mkdir -p root/bin root/root
             cp /bin/busybox root/bin/sh; tar -C root -cf root.tar .",
        );
    });
    let (scratch, model) = (Scratch::new(), api::model(&[]));
    let run = CLAUDE.with_key(run(&scratch, &model)).arg("--image");
    let run = run.arg(image.join("root.tar"));
    let version = run.args(["claude", "--", "--version"]).output().success();
    assert!(version.contains("(Claude Code)"), "{version}");
}
