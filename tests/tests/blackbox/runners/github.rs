//! `belljar runner github`, against a mock of GitHub and with a fake runner program.

use belljar_tests::{Scratch, TestCommand, eventually, scaled_timeout, tools};
use rustix::process::Signal;
use serde_json::json;

use super::mock_github::{APP_ID, Fault, GitHub, Job, TOKEN, app_key};
use super::{assert_metrics, metrics};
use crate::images::fixtures::TestImage;
use crate::images::mock_registry::{Mock as Registry, Reply};
use crate::images::{User, shell_layer};
use crate::jobs::assert_nothing_is_left;

/// Writes `runner.toml`, and returns `belljar runner github` for it. Each guest runs `runner.sh` in
/// place of GitHub's runner program. `more` is appended to the `[github]` table.
fn runner(scratch: &Scratch, github: &GitHub, more: &str) -> TestCommand {
    let text = format!(
        "image = 'base'
         metrics = '127.0.0.1:0'
         resources = {{ cpus = 1, memory = '512M' }}
         network.allow = ['broker.test']
         [github]
         api = 'http://127.0.0.1:{}/api/v3'
         command = ['sh', '-c', '''{}''']
         {more}",
        github.mock.port,
        include_str!("runner.sh"),
    );
    scratch.write("runner.toml", text);
    let runner = scratch.belljar(["runner", "github", "--config=runner.toml"]);
    let runner = runner.args(["--vmm", &tools::vmm()]).timeout(900);
    github.mock.route(&["broker.test", "other.test"], runner)
}

/// Returns a job that runs `script`, and is not from a fork.
fn job(script: &str) -> Job {
    Job {
        script: script.into(),
        ..Job::default()
    }
}

/// Six jobs each get a fresh guest, despite API errors and a killed belljar, and nothing is left
/// behind.
#[test]
fn jobs_survive_faults_and_kill() {
    const INSPECT_GUEST: &str = "ls ~/mark /var/tmp/mark 2>/dev/null || echo fresh; touch ~/mark /var/tmp/mark
        touch here 2>/dev/null || echo read-only; cat ./* /proc/cmdline; env; sudo cat /proc/1/environ";
    let scratch = Scratch::new();
    let github = GitHub::start(app_key(&scratch));
    let others = ["desktop", "belljar-old", "belljar-0000000a-0000000b"];
    github.change(|state| {
        for name in others {
            state.add_runner(name, json!([]));
        }
        state.faults.extend([Fault::ServerError, Fault::RateLimit]);
        state.jobs.extend([INSPECT_GUEST; 3].map(job));
    });
    let more = format!(
        "repository = 'me/app'\nslots = 2\nlabels = ['vm']
         app = {{ id = {APP_ID}, key_file = 'app.pem' }}\n[admission]\ncpus = 2"
    );
    let has_run = |jobs| {
        let state = github.state();
        state.logs().len() == jobs && state.listening().len() == 2
    };

    let mut first = runner(&scratch, &github, &more).start();
    first.until("a job", |_| !github.state().logs().is_empty());
    github.change(|state| state.tokens.clear());
    first.until("three jobs, and two runners that wait", |_| has_run(3));
    let duplicate = runner(&scratch, &github, &more).output();
    duplicate.assert_refused(&["another belljar manages"]);
    let orphans = github.state().listening();
    let processes = first.descendants();
    assert_eq!(github.state().runners[&orphans[0]].labels, json!(["vm"]));
    first.signal(Signal::KILL);
    first
        .finish()
        .assert_stderr(&["answered 500", "rate limit"]);
    eventually("the guests end", scaled_timeout(30), || {
        !processes.iter().copied().any(tools::is_alive)
    });

    let mut second = runner(&scratch, &github, &more).start();
    second.expect_stderr("that were left behind");
    assert!(
        orphans
            .iter()
            .all(|id| !github.state().runners.contains_key(id))
    );
    let last =
        "curl -s https://other.test >/dev/null; until curl -fs broker.test/broker/gate; do :; done";
    let last = format!("{INSPECT_GUEST}; {last}");
    github.change(|state| {
        state
            .jobs
            .extend([INSPECT_GUEST, INSPECT_GUEST, &last].map(job))
    });
    second.until("the last job", |_| has_run(5));
    second.expect_stderr("blocked other.test");
    let counts = [
        ("jobs_started_total", "6.0"),
        ("jobs_ended_total", "5.0"),
        ("api_errors_total", "1.0"),
        ("rate_limits_total", "1.0"),
        ("sandboxes", "2"),
        ("busy_sandboxes", "1"),
    ];
    assert_metrics(&metrics(&scratch, &mut second), "github", &counts);
    second.signal(Signal::TERM);
    second.expect_stderr("letting its job finish");
    second.until("the idle runner goes", |_| {
        github.state().listening().len() == 1
    });
    github.change(|state| state.gate_is_open = true);
    second.finish().success();

    let state = github.state();
    let names: Vec<&str> = state.runners.values().map(|runner| &*runner.name).collect();
    // The third runner is removed only after it has been offline for some minutes.
    assert!(names == others || names == others[..2], "{names:?}");
    assert_eq!((state.tokens_issued, state.requests_while_limited), (3, 0));
    let logs = state.logs();
    let key = scratch.read("app.pem");
    assert_eq!(logs.len(), 6);
    for log in &logs {
        assert!(
            log.starts_with("fresh\nread-only\n") && log.contains("JITCONFIG"),
            "{log}"
        );
        assert!(!log.contains(TOKEN) && !log.contains(key.lines().nth(1).unwrap()));
    }
    assert!(
        logs[5].contains("::warning::belljar blocked other.test:443"),
        "{}",
        logs[5]
    );
    assert_nothing_is_left(&scratch);
    scratch.host("grep -q other.test $XDG_STATE_HOME/belljar/audit/belljar-*.jsonl");
}

/// A fork's job cannot write to the main branch's cache, even if it lies about its workflow run.
#[test]
fn fork_cannot_poison_cache() {
    let scratch = Scratch::new();
    let github = GitHub::start(|_| false);
    let cached = |text: &str, is_from_fork, claims_run| Job {
        is_from_fork,
        claims_run,
        ..job(&format!(
            "mkdir -p ~/kept; cat ~/kept/* 2>/dev/null; echo {text} >~/kept/file; env | grep ghs_"
        ))
    };
    github.change(|state| {
        state.tokens.push(TOKEN.into());
        state.jobs.extend([
            cached("trusted", false, None),
            cached("poison", true, None),
            cached("lie", true, Some(0)),
            cached("trusted", false, None),
        ]);
    });
    // There are no CPUs left for the second slot, so the jobs run in order.
    let more = "organization = 'me'\nslots = 2\n[admission]\ncpus = 1\n[cache]\npaths = ['~/kept', '/absent']";
    let mut running = runner(&scratch, &github, more)
        .env("GITHUB_TOKEN", TOKEN)
        .start();
    running.until("four jobs", |_| github.state().logs().len() == 4);
    running.signal(Signal::TERM);
    let ran = running.finish();
    ran.success();
    ran.assert_stderr(&["waiting for capacity: other sandboxes have 1 of 1 CPUs"]);
    let state = github.state();
    assert_eq!(
        state.logs(),
        [
            "belljar: there is no cache yet\n",
            "belljar: restored the cache\ntrusted\n",
            "belljar: GitHub does not confirm which job this is, so it gets no cache\n",
            "belljar: restored the cache\ntrusted\n",
        ]
    );
    assert_eq!((state.max_listening, state.runners.len()), (1, 0));
}

/// An invalid file or login stops the runner before any guest starts.
#[test]
fn invalid_config_or_login() {
    let scratch = Scratch::new();
    let github = GitHub::start(|_| false);
    scratch.write("wrong", "\u{feff}ghs_wrong\r\n");
    for (more, expected) in [
        ("", "one of `repository` and `organization`"),
        ("repository = 'https://github.com/me/app'", "OWNER/NAME"),
        ("repository = 'me/app'\nslots = 0", "from 1 to 1000"),
        (
            "repository = 'me/app'\nlables = []",
            "did you mean `labels`?",
        ),
        (
            "repository = 'me/app'",
            "GITHUB_TOKEN holds no GitHub token",
        ),
        (
            "repository = 'me/app'\ntoken_file = 'wrong'",
            "401 to GET /repos/me/app/actions/runners: Bad",
        ),
        (
            "repository = 'me/app'\napp = { id = 1, key_file = 'wrong' }",
            "not an RSA private key",
        ),
        (
            "repository = 'me/app'\n[admission]\nmemory = '256M'",
            "needs 512M of memory",
        ),
        (
            "repository = 'me/app'\n[cache]\npaths = ['target']",
            "starts with `/` or `~/`",
        ),
    ] {
        runner(&scratch, &github, more)
            .output()
            .assert_refused(&[expected]);
    }
    assert!(scratch.sandboxes().is_empty());
}

#[test]
fn image_pulled_again_at_start() {
    let user = User::new();
    let github = GitHub::start(|_| false);
    github.change(|state| state.tokens.push(TOKEN.into()));
    let image = TestImage::new([shell_layer()], serde_json::json!({}));
    let registry = Registry::start(move |request| Reply::of(&image, request));
    user.image(["pull", &registry.reference()])
        .output()
        .success();
    let run = user.own(runner(&user, &github, "repository = 'me/app'\npull = true"));
    let text = user
        .read("runner.toml")
        .replace("'base'", &format!("'{}'", registry.reference()));
    user.write("runner.toml", text);
    let before = registry.requests("manifests").len();
    let mut running = run.env("GITHUB_TOKEN", TOKEN).start();
    running.until("the registry is asked", |_| {
        registry.requests("manifests").len() > before
    });
    running.signal(Signal::TERM);
    running.finish().success();
}
