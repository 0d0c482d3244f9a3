//! `belljar runner gitlab`, driven as GitLab's runner drives a custom executor.
//!
//! GitLab's runner calls the executor once for each stage of a job: `config`, `prepare`, `run` for
//! each script, and `cleanup`. A spare is a sandbox that `cleanup` boots ahead of the next job.

use std::path::PathBuf;

use belljar_tests::mocks::Mock;
use belljar_tests::{Finished, Scratch, TestCommand, eventually, scaled_timeout, tools, usage};
use rustix::process::{Pid, Signal};
use serde_json::{Value, json};

use super::{assert_metrics, metrics};
use crate::jobs::assert_nothing_is_left;

/// The exit code for a failure of the job's own script. GitLab's runner passes this code and the
/// next in variables, so the values are arbitrary.
pub const BUILD_FAILURE: i32 = 11;
/// The exit code for a failure of the executor.
const SYSTEM_FAILURE: i32 = 12;

/// One GitLab job. Dropping it runs its `cleanup` stage.
pub struct Job<'a> {
    scratch: &'a Scratch,
    server: &'a Mock,
    response: PathBuf,
    pub variables: Vec<(&'static str, String)>,
}

impl<'a> Job<'a> {
    /// Writes the job's description, a fake helper program and a fresh `runner.toml`, which
    /// replaces any earlier one. All hosts go to `server`. `protected` says whether the job's
    /// branch is protected.
    pub fn new(scratch: &'a Scratch, server: &'a Mock, id: u32, protected: bool) -> Self {
        let response = json!({
            "id": id,
            "token": "madeUpJobToken",
            "job_info": { "project_id": 5 },
            "git_info": { "repo_url": "https://gitlab-ci-token:x@gitlab.test/me/app.git", "protected": protected },
            "runner_info": { "timeout": 3600 },
            "image": { "name": "", "entrypoint": null },
            "variables": [
                { "key": "PUBLIC", "value": "public", "public": true },
                { "key": "PRIVATE", "value": "private", "public": false },
            ],
            "cache": [{ "key": "deps-$CI_JOB_NAME" }],
            "credentials": null,
        });
        scratch.write(
            "runner.toml",
            "metrics = '127.0.0.1:0'\nresources = { cpus = 1, memory = '1G' }
             network.allow = ['registry.test']\ngitlab = { helper = 'helper', spare = false }",
        );
        scratch.host("printf '#!/bin/sh\\necho helper $1' >helper; chmod +x helper");
        // A pipeline can set these variables to anything, so belljar must not trust them.
        let variables = [
            ("CI_JOB_ID", "1"),
            ("CI_JOB_NAME", "test"),
            ("CI_COMMIT_REF_PROTECTED", "true"),
            ("CI_JOB_SERVICES", ""),
        ];
        Self {
            scratch,
            server,
            response: scratch.write(format!("response-{id}.json"), response.to_string()),
            variables: variables.map(|(name, value)| (name, value.into())).into(),
        }
    }

    /// Returns the command for one executor stage, with the environment that GitLab's runner sets.
    pub fn stage(&self, stage: &str) -> TestCommand {
        let runner = [
            "runner",
            "gitlab",
            "--config=runner.toml",
            "--vmm",
            &tools::vmm(),
        ];
        let names = ["gitlab.test", "registry.test", "other.test"];
        let mut stage = self
            .server
            .route(&names, self.scratch.belljar(runner))
            .arg(stage)
            .env("JOB_RESPONSE_FILE", &self.response)
            .env("BUILD_FAILURE_EXIT_CODE", BUILD_FAILURE.to_string())
            .env("SYSTEM_FAILURE_EXIT_CODE", SYSTEM_FAILURE.to_string())
            .env("BUILD_EXIT_CODE_FILE", self.scratch.workspace.join("code"));
        for (name, value) in &self.variables {
            stage = stage.env(&format!("CUSTOM_ENV_{name}"), value);
        }
        stage
    }

    /// Writes `script` to `script.sh`, and returns the `run` stage's command for it, as the step
    /// called `name`.
    pub fn script(&self, name: &str, script: &str) -> TestCommand {
        let script = format!("#!/usr/bin/env bash\nset -o errexit\n{script}\nexit 0\n");
        let script = self.scratch.write("script.sh", script);
        self.stage("run").arg(script).arg(name)
    }

    /// Runs `script` as the step called `name`, and waits for it.
    pub fn run(&self, name: &str, script: &str) -> Finished {
        self.script(name, script).output()
    }
}

/// The job's sandbox is detached, and would otherwise outlive a test that fails.
impl Drop for Job<'_> {
    fn drop(&mut self) {
        let _ = self.stage("cleanup").output();
    }
}

/// All stages run in one guest, and a failure gives the exit code that GitLab expects.
#[test]
fn stages_share_one_guest() {
    let scratch = Scratch::new();
    let server = Mock::text("from gitlab\n");
    let job = Job::new(&scratch, &server, 1, false);
    let config: Value = serde_json::from_str(&job.stage("config").output().success()).unwrap();
    assert_eq!(config["builds_dir"], "/builds");
    job.run("prepare_script", "").exited(SYSTEM_FAILURE);
    job.stage("prepare").output().success();
    let hostname = job.run("prepare_script", "uname -n").success();
    assert_eq!(config["hostname"], hostname.trim());

    // GitLab's script makes git trust only the server's own certificates.
    let roots = scratch.read(server.ca.path());
    let fetch = "curl -fsS --cacert /builds/roots --capath /builds https://gitlab.test/me/app.git";
    let fetch = format!("echo '{roots}' >/builds/roots; {fetch} >/builds/source");
    job.run("get_sources", &fetch).success();
    for stage in ["restore_cache", "download_artifacts"] {
        assert_eq!(
            job.run(stage, "gitlab-runner --version").success(),
            "helper --version\n"
        );
    }
    let build = job.run(
        "build_script",
        "cat /builds/source; curl -fs https://other.test || exit 42",
    );
    assert_eq!(build.exited(BUILD_FAILURE), "from gitlab\n");
    build.assert_stderr(&[
        "blocked other.test:443",
        "add \"other.test\" to [network] allow",
    ]);
    assert_eq!(scratch.read("code"), "42");

    let mut cancelled = job
        .script("after_script", "echo waiting; sleep 9999")
        .start();
    cancelled.expect("waiting");
    cancelled.signal(Signal::TERM);
    cancelled.finish().exited(BUILD_FAILURE);
    for stage in [
        "archive_cache_on_failure",
        "upload_artifacts_on_failure",
        "cleanup_file_variables",
    ] {
        assert_eq!(
            job.run(stage, "pgrep -f 'sleep 9999' || true").success(),
            ""
        );
    }
    let mut server = job.stage("metrics").start();
    let counts = [
        ("busy_sandboxes", "1"),
        ("refusals_total", "1.0"),
        ("failures_total", "1.0"),
    ];
    assert_metrics(&metrics(&scratch, &mut server), "gitlab", &counts);
    job.stage("cleanup").output().success();
    assert_nothing_is_left(&scratch);
}

/// An unprotected job can neither read nor write a protected job's cache.
#[test]
fn protected_cache_is_separate() {
    let scratch = Scratch::new();
    let server = Mock::text("");
    let found_by = |id, protected| {
        let job = Job::new(&scratch, &server, id, protected);
        job.stage("prepare").output().success();
        let found = job.run("restore_cache", "cat /cache/app/cache.zip || true");
        let archive = format!("mkdir -p /cache/app; echo {id} >/cache/app/cache.zip");
        job.run("archive_cache", &archive).success();
        found.success()
    };
    assert_eq!(found_by(1, true), "");
    assert_eq!(found_by(2, false), "");
    assert_eq!(found_by(3, true), "1\n");

    let mut job = Job::new(&scratch, &server, 4, true);
    job.variables.extend([
        ("CI_JOB_NAME", "new".into()),
        ("CACHE_FALLBACK_KEY", "deps-test".into()),
    ]);
    job.stage("prepare").output().success();
    assert_eq!(
        job.run("restore_cache", "cat /cache/app/cache.zip")
            .success(),
        "3\n"
    );
}

/// A job uses the spare sandbox that the previous job started, unless the policy has changed.
#[test]
fn spare_sandbox_reuse() {
    let scratch = Scratch::new();
    let server = Mock::text("");
    let jobs = [1, 2, 3].map(|id| Job::new(&scratch, &server, id, false));
    let edit =
        |from, to| scratch.write("runner.toml", scratch.read("runner.toml").replace(from, to));
    let names = || -> Vec<Value> {
        let sandboxes = scratch.sandboxes().into_iter();
        sandboxes.map(|sandbox| sandbox["name"].clone()).collect()
    };
    let leave_a_spare = |job: &Job<'_>| {
        edit("spare = false", "spare = true");
        job.stage("cleanup").output().success();
        eventually("a spare", scaled_timeout(120), || names().len() == 1);
        edit("spare = true", "spare = false");
        names()
    };
    jobs[0].stage("prepare").output().success();
    jobs[0].run("build_script", "touch /builds/first").success();

    let spare = leave_a_spare(&jobs[0]);
    jobs[1].stage("prepare").output().success();
    assert_eq!(names(), spare);
    let seen = jobs[1]
        .run("build_script", "ls /builds; uname -n")
        .success();
    assert!(seen.starts_with("gitlab-2-"), "{seen}");

    let spare = leave_a_spare(&jobs[1]);
    edit("['registry.test']", "[]");
    jobs[2].stage("prepare").output().success();
    assert!(names().len() == 1 && names() != spare);
    let fetch = jobs[2].run("build_script", "curl -fs https://registry.test");
    fetch.exited(BUILD_FAILURE);
    jobs[2].stage("cleanup").output().success();
    assert_nothing_is_left(&scratch);
}

/// No spare sandbox is started if it would carry one job's secret to the next job.
#[test]
fn no_spare_with_secrets() {
    let scratch = Scratch::new();
    let server = Mock::text("");
    let job = Job::new(&scratch, &server, 1, false);
    let config = scratch.read("runner.toml").replace("false", "true");
    let secret = "secrets.TOKEN.hosts = ['registry.test']";
    scratch.write("runner.toml", format!("{config}\n{secret}"));
    let cleanup = job.stage("cleanup").env("TOKEN", "tok_madeUp0123456789");
    cleanup.output().success();
    // Look for a spare's process, which would exist before `cleanup` exits and long before its
    // sandbox does.
    let is_here = |process: &Pid| {
        let directory = std::fs::read_link(format!("/proc/{}/cwd", process.as_raw_pid()));
        directory.is_ok_and(|directory| directory == scratch.workspace)
    };
    assert_eq!(usage::processes().find(is_here), None);
}

/// The configuration's own limits on the GitLab server apply, and git still trusts the proxy.
#[test]
fn narrowed_rule_for_gitlab_server() {
    let scratch = Scratch::new();
    let server = Mock::text("refs");
    let job = Job::new(&scratch, &server, 1, false);
    let rule = "[{ host = 'gitlab.test', repos = ['me/app'], push = [] }]";
    scratch.write(
        "runner.toml",
        scratch
            .read("runner.toml")
            .replace("['registry.test']", rule),
    );
    job.stage("prepare").output().success();
    let script = "for repo in app other; do git -c http.sslCAInfo=/dev/null ls-remote https://gitlab.test/me/$repo.git; done; true";
    let ran = job.run("get_sources", script);
    ran.assert_stderr(&["blocked gitlab.test"]);
    assert!(!ran.stderr.contains("certificate"), "{}", ran.stderr);
    assert!(
        !server.seen().is_empty()
            && server
                .seen()
                .iter()
                .all(|seen| seen.path.starts_with("/me/app.git/"))
    );
}

/// A stage that GitLab's runner did not call says so. This also shows that the example files parse.
#[test]
fn stage_outside_gitlab() {
    let scratch = Scratch::new();
    for example in ["github", "gitlab"] {
        let file = tools::source(&format!("deploy/examples/{example}.toml"));
        let stage = scratch.belljar(["runner", "gitlab", "prepare", "--config"]);
        stage
            .arg(file)
            .output()
            .assert_refused(&["JOB_RESPONSE_FILE is not set"]);
    }
}
