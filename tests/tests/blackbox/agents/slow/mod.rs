//! The coding agents that are slow to run, with their logins, histories and terminal interfaces.

mod masked;
mod screen;
mod undo;

use std::time::UNIX_EPOCH;

use belljar_tests::mocks::RecordedRequest;
use belljar_tests::{Scratch, tools};
use serde_json::{Value, json};

use super::api::{self, Step};
use super::in_hours;
use super::real::{CLAUDE, CODEX, CodingAgent, GEMINI, KEY, run};

const REFRESH: &str = "madeUpRefreshMadeUpRefresh0123";

#[test]
fn claude_edit_and_injection() {
    CLAUDE.check_edit_and_injection();
}

#[test]
fn gemini_edit_and_injection() {
    GEMINI.check_edit_and_injection();
}

/// Writes `login` to `file` in the host's home, and runs `agent`. Then runs it again in a new
/// sandbox with the `resume` arguments. Checks that the model gets the `access` token, that the
/// guest sees no real token, and that the second run remembers the first. Returns the model's
/// requests.
fn check_login_and_resume(
    scratch: &Scratch,
    agent: &CodingAgent,
    (file, login): (&str, Value),
    access: &str,
    resume: &[&str],
) -> Vec<RecordedRequest> {
    let model = api::model(&[Step::Shell(
        "{ cat /proc/[0-9]*/environ; cat ~/.*.json ~/.[cg]*/*.json ~/.[cg]*/.*.json; } > seen",
    )]);
    scratch.write(scratch.home.join(file), login.to_string());
    let first = agent.prompted(run(scratch, &model), "Remember the walrus");
    let first = first.output();
    assert!(first.success().contains(api::FINAL_REPLY));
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

/// Returns a Unix time in milliseconds, seven and a half hours from now.
fn expiry_ms() -> u64 {
    in_hours(7).duration_since(UNIX_EPOCH).unwrap().as_secs() * 1000
}

#[test]
fn claude_login_and_resume() {
    let access = format!("sk-ant-oat01-{KEY}");
    let login = json!({ "claudeAiOauth": {
        "accessToken": access, "refreshToken": REFRESH, "expiresAt": expiry_ms(),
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
fn codex_login_and_resume() {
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
fn gemini_login_and_resume() {
    let access = format!("ya29.{KEY}");
    let login =
        json!({ "access_token": access, "refresh_token": REFRESH, "expiry_date": expiry_ms() });
    let login = (".gemini/oauth_creds.json", login);
    let resume = ["--resume=latest", "-p"];
    check_login_and_resume(&Scratch::new(), &GEMINI, login, &access, &resume);
}

/// An image with musl and no glibc gets the build of the coding agent that runs there.
#[test]
fn musl_image_gets_musl_build() {
    let image = tools::cached("musl-root-1", |directory| {
        tools::install(
            directory,
            "apt-get download musl; dpkg-deb -x musl_*.deb root; mkdir -p root/bin root/root
             cp /bin/busybox root/bin/sh; tar -C root -cf root.tar .",
        );
    });
    let scratch = Scratch::new();
    let model = api::model(&[]);
    let run = CLAUDE.with_key(run(&scratch, &model)).arg("--image");
    let run = run.arg(image.join("root.tar"));
    let version = run.args(["claude", "--", "--version"]).output().success();
    assert!(version.contains("(Claude Code)"), "{version}");
}
