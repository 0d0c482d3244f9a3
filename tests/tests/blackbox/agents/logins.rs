//! One login, shared by the host and its sandboxes.
//!
//! The coding agent's recipe (the file that says how to run it) names the host's login file. A
//! guest gets only a placeholder, a fake token that the proxy swaps for the current real one.

use std::sync::{Arc, Mutex};

use belljar_tests::mocks::{Mock, reply};
use belljar_tests::{Scratch, TestCommand};

use super::{SHELL_AGENT, in_hours, sign_in, write_recipe};

/// Returns the access token that is valid after `generation` refreshes.
fn access(generation: u32) -> String {
    format!("access_madeUpMadeUpMadeUp{generation}")
}

/// Returns the refresh token that is valid after `generation` refreshes.
fn refresh(generation: u32) -> String {
    format!("refresh_madeUpMadeUpMadeUp{generation}")
}

/// Starts an OAuth service that accepts only the newest access token. A refresh token works once,
/// and invalidates all earlier tokens.
fn service() -> Mock {
    let newest = Arc::new(Mutex::new(0));
    Mock::start(move |request| {
        let mut newest = newest.lock().unwrap();
        if request.path == "/token" && request.body == refresh(*newest).as_bytes() {
            *newest += 1;
            reply(
                200,
                &[],
                format!("{} {}", access(*newest), refresh(*newest)),
            )
        } else if request.header("authorization") == format!("Bearer {}", access(*newest)) {
            reply(200, &[], format!("served {newest}\n"))
        } else {
            reply(401, &[], "signed out\n")
        }
    })
}

/// Two sandboxes and the host keep working on one login while the host refreshes it. No guest gets
/// the real tokens.
#[test]
fn shared_login_survives_refresh() {
    let scratch = Scratch::new();
    let service = service();
    write_recipe(&scratch, SHELL_AGENT);
    sign_in(&scratch, &access(0), &refresh(0), in_hours(7));
    let script = r#"while read -r _; do curl -sS -H "Authorization: Bearer $MINE_TOKEN" https://api.test/; done
                    env; find ~ /etc/belljar /run -type f -readable -exec cat {} + 2>&1 || true"#;
    let start = |flag| {
        let run = service.route(&["api.test"], scratch.run()).timeout(600);
        run.args([flag, "mine", "--", script]).start()
    };
    let mut guests = [start("--timeout=8h"), start("--timeout=6h")];
    let on_host = |arguments: String| {
        let url = format!("http://127.0.0.1:{}", service.port);
        scratch.host(&format!("curl -fsS {}", arguments.replace("URL", &url)))
    };
    for generation in 0..3 {
        let served = format!("served {generation}\n");
        for guest in &mut guests {
            guest.write("\n");
            guest.expect(&served);
        }
        let header = format!("Authorization: Bearer {}", access(generation));
        assert_eq!(on_host(format!("-H '{header}' URL")), served);
        let renewed = on_host(format!("-d {} URL/token", refresh(generation)));
        let (access, refresh) = renewed.split_once(' ').unwrap();
        sign_in(&scratch, access, refresh, in_hours(7));
    }
    let [long, short] = guests.map(|guest| guest.finish());
    for ran in [&long, &short] {
        let seen = ran.success();
        assert!(
            seen.contains("MINE_TOKEN=") && !seen.contains("madeUpMadeUp"),
            "{seen}"
        );
        // The host has no API key. A placeholder for one would take precedence over the login.
        assert!(!seen.contains("MINE_KEY") && !seen.contains("signed out"));
    }
    long.assert_stderr(&["expires in 7 h", "For a long run, export MINE_KEY"]);
    assert!(!short.stderr.contains("expires"), "{}", short.stderr);
}

/// A kept (named) sandbox starts again without its recipe file. If secrets are missing, the error
/// names them.
#[test]
fn restart_without_recipe_file() {
    let scratch = Scratch::new();
    let service = service();
    write_recipe(&scratch, SHELL_AGENT);
    let secrets = |command: TestCommand| {
        let command = command.env("SSL_CERT_FILE", service.ca.path());
        command.env("MINE_KEY", access(0)).env("OTHER", access(9))
    };
    let script = r#"echo again >> ~/runs; test -z "${MINE_TOKEN-}"
                    curl -sS -H "Authorization: Bearer $MINE_KEY" https://api.test/ >> ~/runs; cp ~/runs ."#;
    let run = service.route(&["api.test"], secrets(scratch.run()));
    let run = run.args(["--name=kept", "--secret=OTHER@api.test", "--env=MINE_KEY"]);
    let run = run.arg(format!("--env=MINE_TOKEN={}", access(8)));
    run.args(["mine", "--", script]).output().success();
    let options = scratch.read(scratch.sandbox_dir("kept").join("options.json"));
    assert!(options.contains("MINE_KEY") && !options.contains("madeUpMadeUp"));

    write_recipe(&scratch, "not a recipe any more");
    let start = || scratch.belljar(["start", "kept"]);
    start()
        .output()
        .assert_refused(&["the secret MINE_KEY is not available", "OTHER"]);
    secrets(start()).output().success();
    scratch.belljar(["wait", "kept"]).output().success();
    assert_eq!(scratch.read("runs"), "again\nserved 0\n".repeat(2));
}

/// A project's masked key is not the recipe's login, even under the same name. No notice suggests
/// binding it to the recipe's host, from which the model could read it back.
#[test]
fn masked_key_stays_off_recipe_host() {
    let scratch = Scratch::new();
    let mock = Mock::text("ok");
    write_recipe(&scratch, SHELL_AGENT);
    scratch.write(".env", "MINE_KEY=the-projects-made-up-key\n");
    let run = mock.route(&["api.test"], scratch.run());
    let run = run
        .env("MINE_KEY", "the-users-made-up-key")
        .args(["mine", "--"]);
    let script = r#". ./.env; curl -s -H "Authorization: Bearer $MINE_KEY" https://api.test/"#;
    let ran = run.arg(script).output();
    assert!(ran.success().contains("a credential other than MINE_KEY"));
    ran.assert_stderr(&["the placeholder of the masked MINE_KEY was sent to api.test"]);
    assert!(!ran.stderr.contains("--secret"), "{}", ran.stderr);
    assert!(mock.seen().is_empty());
}
