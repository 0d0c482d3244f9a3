//! Under `--json`, a failure prints an object with a code. None of these tests starts a VM.

use belljar_tests::Scratch;
use serde_json::Value;

#[test]
fn json_errors_carry_codes() {
    let scratch = Scratch::new();
    scratch.write("broken.toml", "netwrok = 1");
    for (words, code) in [
        ("inspect absent --json", "sandbox_not_found"),
        ("diff absent --json", "sandbox_not_found"),
        ("inspect ../up --json", "invalid_usage"),
        (
            "policy show --json --policy broken.toml",
            "policy_key_unknown",
        ),
        (
            "policy show --json --policy absent.toml",
            "config_read_failed",
        ),
        ("policy show --json --memory 1M", "resource_too_small"),
        (
            "policy check --json --recipe absent a.test",
            "recipe_not_found",
        ),
        ("job --json --check broken.toml", "policy_key_unknown"),
    ] {
        let ran = scratch.belljar(words.split(' ')).output();
        let printed: Value = serde_json::from_str(&ran.exited(125)).unwrap();
        assert_eq!(printed["error"]["code"], code, "{words}");
        ran.assert_stderr(&[printed["error"]["message"]
            .as_str()
            .unwrap()
            .lines()
            .next()
            .unwrap()]);
    }
}

#[test]
fn json_error_has_details_and_next_step() {
    let ran = Scratch::new()
        .belljar(["inspect", "absent", "--json"])
        .output();
    let printed: Value = serde_json::from_str(&ran.exited(125)).unwrap();
    assert_eq!(printed["error"]["details"]["sandbox"], "absent");
    assert!(
        printed["error"]["next_step"]
            .as_str()
            .unwrap()
            .contains("belljar ls")
    );
}

/// A command without `--` before it is refused with the command line that would run it.
#[test]
fn run_shows_missing_separator() {
    let scratch = Scratch::new();
    for (typed, shown) in [
        ("run npm test", "run -- npm test"),
        ("run make", "run -- make"),
        ("run ls -la", "run -- ls -la"),
        ("run node -e x", "run -- node -e x"),
        (
            "run -q --allow a.test npm test -- $x",
            "run -q --allow a.test -- npm test -- '$x'",
        ),
        ("exec box claude -c", "exec box -- claude -c"),
        ("run claude fix it", "run claude -- fix it"),
    ] {
        let ran = scratch.belljar(typed.split(' ')).output();
        ran.assert_refused(&[&format!(": belljar {shown}\n")]);
    }
    let ran = scratch.belljar(["run", "--alow", "a.test"]).output();
    ran.assert_refused(&["unexpected argument '--alow'"]);
}
