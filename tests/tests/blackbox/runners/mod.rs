//! `belljar runner`, which runs each GitHub Actions or GitLab CI job in a sandbox of its own.

mod github;
mod gitlab;
mod mock_github;
mod slow;

use belljar_tests::{Running, Scratch};

/// Waits until `runner` prints the address of its metrics, and returns the text that it serves
/// there.
fn metrics(scratch: &Scratch, runner: &mut Running) -> String {
    runner.expect_stderr("/metrics\n");
    let said = runner.stderr();
    let url = said
        .split_whitespace()
        .find(|word| word.ends_with("/metrics"));
    scratch.host(&format!("curl -fsS {}", url.unwrap()))
}

/// Asserts that the Prometheus `text` has each `(name, value)` for `service`.
#[track_caller]
fn assert_metrics(text: &str, service: &str, expected: &[(&str, &str)]) {
    for (name, value) in expected {
        let line = format!("belljar_runner_{name}{{service=\"{service}\"}} {value}\n");
        assert!(text.contains(&line), "no {line}{text}");
    }
}
