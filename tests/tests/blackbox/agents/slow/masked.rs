//! Real programs in a project with masked files: coding agents, dotenv loaders and npm.

use std::fs;

use belljar_tests::mocks::{Mock, reply};
use belljar_tests::tools;

use crate::agents::api::{self, Step};
use crate::agents::real::{CLAUDE, CODEX, CodingAgent, run};
use crate::agents::with_npm;
use crate::jobs::job;
use crate::jobs::masked::assert_result_is_masked;
use crate::workspace::masked::{
    API_KEY, MARK, READ_ALL, assert_masked, assert_no_secret_in, project,
};

/// Checks that `agent` reads every secret file, as the user and as root, in `run` and in `job`, and
/// that no real value reaches its model, a log or the result.
fn check_reads_placeholders(agent: &CodingAgent) {
    const SCRIPT: &[Step] = &[
        Step::Shell("sh read.sh"),
        Step::Shell("sudo sh read.sh; sudo sh -c 'echo uid=$(id -u)'; cat .env >seen"),
    ];
    let check_requests = |model: &Mock| {
        let turns = api::turns(model);
        let last = String::from_utf8_lossy(&turns.last().unwrap().body).into_owned();
        assert_masked(&last);
        assert!(last.matches("API_KEY=sk_live_").count() >= 2 && last.contains("uid=0"));
        for request in model.seen() {
            assert!(!format!("{:?}", request.headers).contains(MARK));
            assert!(!String::from_utf8_lossy(&request.body).contains(MARK));
        }
    };
    let scratch = project();
    scratch.write("read.sh", READ_ALL);

    let model = api::model(SCRIPT);
    let live = agent
        .with_key(run(&scratch, &model))
        .env("BELLJAR_LOG", "trace");
    let ran = agent
        .prompted(live.arg("--name=agent"), "Look around")
        .output();
    assert!(ran.success().contains(api::FINAL_REPLY), "{}", ran.stderr);
    assert!(!ran.stderr.contains(MARK) && !ran.stderr.contains("--secret"));
    check_requests(&model);
    assert_no_secret_in(&scratch.state);

    let model = api::model(SCRIPT);
    let text = format!(
        "directory = 'project'\nrecipe = '{}'\nprompt = 'Look around'",
        agent.name
    );
    let unattended = with_npm(model.route(&api::HOSTS, job(&scratch, &text)));
    agent.with_key(unattended).timeout(1200).output().success();
    check_requests(&model);
    assert_result_is_masked(&scratch);
}

#[test]
fn claude_reads_placeholders() {
    check_reads_placeholders(&CLAUDE);
}

#[test]
fn codex_reads_placeholders() {
    check_reads_placeholders(&CODEX);
}

/// Both dotenv libraries load the masked file, and npm its `.npmrc`. After the command in each
/// notice, their requests have the real keys.
#[test]
fn loaders_and_npm_work() {
    let libraries = tools::cached("dotenv-1", |directory| {
        tools::install(
            directory,
            "npm install -s --ignore-scripts --prefix . dotenv@16
             apt-get download python3-dotenv; dpkg-deb -x python3-dotenv*.deb root
             mv node_modules root/; tar -C root -cf libraries.tar usr/lib/python3/dist-packages/dotenv node_modules",
        );
    });
    let tar = fs::read(libraries.join("libraries.tar")).unwrap();
    let mock = Mock::start(move |request| match &*request.path {
        "/libraries.tar" => reply(200, &[], tar.clone()),
        _ => reply(
            200,
            &[("content-type", "application/json")],
            r#"{"username": "me"}"#,
        ),
    });
    let scratch = project();
    let policy = "setup = ['curl -fsS https://tools.test/libraries.tar | sudo tar -x -C /']
                  network.allow = ['tools.test']";
    scratch.write(scratch.home.join(".config/belljar/policy.toml"), policy);
    scratch.write("package.json", "{}");
    scratch.write(
        "app.py",
        "import dotenv, urllib.request as web
env = dotenv.dotenv_values()
assert env['PORT'] == '3000' and env['DATABASE_URL'].endswith('@db.example/app')
web.urlopen(web.Request('https://api.test/python', headers={'Authorization': 'Bearer ' + env['API_KEY']}))",
    );
    scratch.write(
        "app.js",
        "const env = require('dotenv').config({ quiet: true }).parsed;
         require('assert').equal(env.PORT, '3000');
         require('https').get('https://api.test/node', { headers: { Authorization: `Bearer ${env.API_KEY}` } }, r => r.resume());",
    );

    let script = format!(
        "{}; whoami='npm whoami --registry=https://npm.example --no-update-notifier'
         python3 app.py 2>/dev/null || true; $whoami 2>/dev/null || true
         echo refused; read -r _; python3 app.py; node app.js; $whoami",
        tools::USE_NODE
    );
    let run = mock.route(&["api.test", "npm.example", "tools.test"], scratch.run());
    let node = format!("-v{}:/opt/node:ro", tools::node().display());
    let mut running = run
        .args(["--name=app", &node])
        .timeout(1200)
        .sh(&script)
        .start();
    running.expect("refused");
    for binding in [
        "api.test --secret API_KEY",
        "npm.example --secret npm_example_authToken",
    ] {
        let command = format!("allow app {binding}");
        assert!(running.stderr().contains(&command), "{}", running.stderr());
        scratch.belljar(command.split(' ')).output().success();
    }
    running.write("\n");
    assert_eq!(running.finish().success(), "refused\nme\n");
    let sent = |path| mock.request(path).header("authorization").to_owned();
    assert_eq!(sent("/python"), format!("Bearer {API_KEY}"));
    assert_eq!(sent("/node"), format!("Bearer {API_KEY}"));
    assert_eq!(sent("/-/whoami"), format!("Bearer {MARK}2"));
}
