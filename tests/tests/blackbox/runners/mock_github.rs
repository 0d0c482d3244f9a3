//! A mock of the part of GitHub's REST API that runners need, based on its published description.
//!
//! Under `/broker/` it also hands jobs to the fake runner program. That part is not GitHub's
//! protocol.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use belljar_tests::mocks::{Mock, RecordedRequest, Reply, reply};
use belljar_tests::{Scratch, TestCommand};
use serde_json::{Value, json};

pub const TOKEN: &str = "ghs_madeUpToken";
pub const APP_ID: u64 = 42;
const REPOSITORY_ID: u64 = 1;
/// Much smaller than the client asks for, so that a few runners already need several pages.
const PAGE_SIZE: usize = 2;

/// A registered runner.
pub struct Runner {
    pub name: String,
    pub labels: Value,
    /// Whether the runner has ever asked the broker for a job.
    pub is_listening: bool,
    /// The index of the runner's job in [`State::jobs`].
    pub job: Option<usize>,
}

/// A job, which is queued until it has a `runner`, and finished once it has a `log`.
#[derive(Default)]
pub struct Job {
    pub script: String,
    pub is_from_fork: bool,
    /// The id of another workflow run that the guest falsely claims to belong to.
    pub claims_run: Option<usize>,
    pub runner: Option<u64>,
    pub runner_name: Option<String>,
    pub log: Option<String>,
}

/// A failure for the next request that creates a runner.
pub enum Fault {
    /// Responds with 500, although the runner is created.
    ServerError,
    /// Responds with 403, and announces a rate limit that ends in three seconds.
    RateLimit,
}

/// The mock's data, which tests read and change.
#[derive(Default)]
pub struct State {
    pub runners: BTreeMap<u64, Runner>,
    pub jobs: Vec<Job>,
    pub faults: VecDeque<Fault>,
    /// The tokens that are valid.
    pub tokens: Vec<String>,
    pub tokens_issued: usize,
    /// The number of API requests that arrived before an announced rate limit had ended.
    pub requests_while_limited: usize,
    /// The largest number of runners that were listening at one time.
    pub max_listening: usize,
    /// Requests for `/broker/gate` wait until this is true.
    pub gate_is_open: bool,
    limited_until: u64,
    last_id: u64,
}

pub struct GitHub {
    pub mock: Mock,
    shared: Arc<(Mutex<State>, Condvar)>,
}

impl GitHub {
    /// Starts the mock. `is_signed` verifies a GitHub App's JWT.
    pub fn start(is_signed: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        let shared = Arc::<(Mutex<State>, Condvar)>::default();
        let serving = Arc::clone(&shared);
        let mock = Mock::start(move |request| {
            let mut state = serving.0.lock().unwrap();
            let changed = &serving.1;
            changed.notify_all();
            match request.path.strip_prefix("/api/v3/") {
                Some(path) => state.api(request, path, &is_signed),
                None => broker(state, changed, request),
            }
        });
        Self { mock, shared }
    }

    /// Locks and returns the state. The mock answers no request until the guard is dropped.
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.shared.0.lock().unwrap()
    }

    /// Changes the state, and wakes the requests that are waiting for a change.
    pub fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state());
        self.shared.1.notify_all();
    }
}

fn json_reply(status: u16, body: &Value) -> Reply {
    reply(
        status,
        &[("content-type", "application/json")],
        body.to_string(),
    )
}

fn error_reply(status: u16, message: &str) -> Reply {
    json_reply(status, &json!({ "message": message }))
}

/// Returns the Unix time in seconds.
fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs()
}

impl State {
    /// Registers an offline runner, and returns its id.
    pub fn add_runner(&mut self, name: &str, labels: Value) -> u64 {
        self.last_id += 1;
        let runner = Runner {
            name: name.into(),
            labels,
            is_listening: false,
            job: None,
        };
        self.runners.insert(self.last_id, runner);
        self.last_id
    }

    /// Returns the ids of the runners that have connected to the broker.
    pub fn listening(&self) -> Vec<u64> {
        let runners = self.runners.iter();
        let listening = runners.filter(|(_, runner)| runner.is_listening);
        listening.map(|(id, _)| *id).collect()
    }

    /// Returns the log of each finished job.
    pub fn logs(&self) -> Vec<String> {
        self.jobs.iter().filter_map(|job| job.log.clone()).collect()
    }

    /// Authenticates and routes a REST request.
    fn api(
        &mut self,
        request: &RecordedRequest,
        path: &str,
        is_signed: &dyn Fn(&str) -> bool,
    ) -> Reply {
        assert_eq!(request.header("x-github-api-version"), "2022-11-28");
        assert!(request.header("user-agent").starts_with("belljar/"));
        self.requests_while_limited += usize::from(now() < self.limited_until);
        let bearer = request
            .header("authorization")
            .trim_start_matches("Bearer ");
        let segments: Vec<&str> = path.split('/').collect();
        match (&*request.method, &segments[..]) {
            ("GET", ["repos", "me", "app", "installation"]) if is_signed(bearer) => {
                json_reply(200, &json!({ "id": 7 }))
            }
            ("POST", ["app", "installations", "7", "access_tokens"]) if is_signed(bearer) => {
                self.tokens_issued += 1;
                let token = format!("{TOKEN}{}", self.tokens_issued);
                self.tokens.push(token.clone());
                json_reply(
                    201,
                    &json!({ "token": token, "expires_at": "2999-01-01T00:00:00Z" }),
                )
            }
            _ if !self.tokens.iter().any(|token| token == bearer) => {
                error_reply(401, "Bad credentials")
            }
            (_, ["repos", "me", "app", "actions", "runners", rest @ ..])
            | (_, ["orgs", "me", "actions", "runners", rest @ ..]) => self.runners(request, rest),
            ("GET", ["repos", "me", "app", rest @ ..]) => self.repository(rest),
            _ => error_reply(404, "Not Found"),
        }
    }

    /// Handles the endpoints under `actions/runners`.
    fn runners(&mut self, request: &RecordedRequest, segments: &[&str]) -> Reply {
        let id = segments.first().and_then(|id| id.parse::<u64>().ok());
        match (
            &*request.method,
            segments,
            id.filter(|id| self.runners.contains_key(id)),
        ) {
            ("POST", ["generate-jitconfig"], _) => self.generate_jit_config(request),
            ("GET", [], _) => self.list(request),
            ("GET", _, Some(id)) => json_reply(200, &self.describe(id)),
            ("DELETE", _, Some(id)) if self.runners[&id].job.is_some() => {
                error_reply(422, "The runner is still running a job")
            }
            ("DELETE", _, Some(id)) => {
                self.runners.remove(&id);
                reply(204, &[], "")
            }
            _ => error_reply(404, "Not Found"),
        }
    }

    /// Registers a just-in-time runner, and returns the configuration with which it logs in to the
    /// broker. Uses up the next queued [`Fault`], if there is one.
    fn generate_jit_config(&mut self, request: &RecordedRequest) -> Reply {
        let body: Value = serde_json::from_slice(&request.body).unwrap();
        let has_group = body["runner_group_id"].is_u64();
        let has_labels = body["labels"]
            .as_array()
            .is_some_and(|labels| !labels.is_empty());
        let name = match body["name"].as_str() {
            Some(name) if has_group && has_labels => name,
            _ => return error_reply(422, "Validation Failed"),
        };
        if self.runners.values().any(|runner| runner.name == name) {
            return error_reply(409, "Already exists");
        }
        let fault = self.faults.pop_front();
        if let Some(Fault::RateLimit) = fault {
            self.limited_until = now() + 3;
            let reset = self.limited_until.to_string();
            let headers = [
                ("x-ratelimit-remaining", "0"),
                ("x-ratelimit-reset", &reset),
            ];
            return reply(403, &headers, r#"{"message": "API rate limit exceeded"}"#);
        }
        let id = self.add_runner(name, body["labels"].clone());
        if fault.is_some() {
            return error_reply(500, "Server Error");
        }
        let config = format!("jit-{id}");
        json_reply(
            201,
            &json!({ "runner": self.describe(id), "encoded_jit_config": config }),
        )
    }

    /// Returns one page of the list of runners.
    fn list(&self, request: &RecordedRequest) -> Reply {
        let page = request
            .query
            .split('&')
            .find_map(|pair| pair.strip_prefix("page="));
        let page: usize = page.map_or(1, |page| page.parse().unwrap());
        let ids = self
            .runners
            .keys()
            .skip((page - 1) * PAGE_SIZE)
            .take(PAGE_SIZE);
        let runners: Vec<Value> = ids.map(|id| self.describe(*id)).collect();
        let mut listed = json_reply(
            200,
            &json!({ "total_count": self.runners.len(), "runners": runners }),
        );
        if page * PAGE_SIZE < self.runners.len() {
            let host = request.header("host");
            let path = &request.path;
            let link = format!("<http://{host}{path}?page={}>; rel=\"next\"", page + 1);
            listed.headers_mut().insert("link", link.parse().unwrap());
        }
        listed
    }

    /// Returns the API's JSON for the runner `id`.
    fn describe(&self, id: u64) -> Value {
        let runner = &self.runners[&id];
        let status = if runner.is_listening {
            "online"
        } else {
            "offline"
        };
        let busy = runner.job.is_some();
        json!({ "id": id, "name": runner.name, "os": "linux", "status": status, "busy": busy, "labels": [] })
    }

    /// Handles the repository's other endpoints. Each job is its own workflow run, whose id is the
    /// job's index.
    fn repository(&self, segments: &[&str]) -> Reply {
        let job = segments
            .get(2)
            .and_then(|run| self.jobs.get(run.parse::<usize>().ok()?));
        let body = match (segments, job) {
            ([], _) => json!({ "id": REPOSITORY_ID, "default_branch": "main" }),
            (["branches", "main"], _) => json!({ "name": "main", "commit": { "sha": "abc" } }),
            (["actions", "runs", _, "jobs"], Some(job)) => {
                json!({ "total_count": 1, "jobs": [{ "name": "test", "runner_id": job.runner, "runner_name": job.runner_name }] })
            }
            (["actions", "runs", _], Some(job)) => json!({
                "event": if job.is_from_fork { "pull_request" } else { "push" },
                "path": ".github/workflows/ci.yml",
                "head_branch": "main",
                "head_sha": "abc",
                "head_repository": { "id": REPOSITORY_ID + u64::from(job.is_from_fork) },
            }),
            _ => return error_reply(404, "Not Found"),
        };
        json_reply(200, &body)
    }
}

/// Handles the fake runner program's requests: waiting at the gate, finishing a job, or polling for
/// one. Waiting and polling block for up to ten seconds. Finishing stores the job's log, and
/// removes the runner. A poll's reply is the workflow run's id and the script, or empty if no job
/// came.
fn broker(mut state: MutexGuard<'_, State>, changed: &Condvar, request: &RecordedRequest) -> Reply {
    const LONG_POLL: Duration = Duration::from_secs(10);
    if request.path == "/broker/gate" {
        let waited = changed.wait_timeout_while(state, LONG_POLL, |state| !state.gate_is_open);
        let status = if waited.unwrap().0.gate_is_open {
            200
        } else {
            503
        };
        return reply(status, &[], "");
    }
    let config = request.header("authorization").strip_prefix("jit-");
    let id: u64 = config.unwrap().parse().unwrap();
    let Some(runner) = state.runners.get_mut(&id) else {
        return error_reply(401, "no such runner");
    };
    if request.path == "/broker/done" {
        let job = runner.job.unwrap();
        state.jobs[job].log = Some(String::from_utf8_lossy(&request.body).into());
        state.runners.remove(&id);
        return reply(200, &[], "");
    }
    runner.is_listening = true;
    state.max_listening = state.max_listening.max(state.listening().len());
    let queued = |state: &State| state.jobs.iter().position(|job| job.runner.is_none());
    let is_idle = |state: &mut State| state.runners.contains_key(&id) && queued(state).is_none();
    let mut state = changed
        .wait_timeout_while(state, LONG_POLL, is_idle)
        .unwrap()
        .0;
    let (Some(index), Some(runner)) = (queued(&state), state.runners.get_mut(&id)) else {
        return reply(200, &[], "");
    };
    runner.job = Some(index);
    let name = runner.name.clone();
    let job = &mut state.jobs[index];
    job.runner = Some(id);
    job.runner_name = Some(name);
    reply(
        200,
        &[],
        format!("{} {}", job.claims_run.unwrap_or(index), job.script),
    )
}

/// Generates the GitHub App's key in `app.pem`. Returns a function that verifies a JWT's signature
/// against that key, its issuer, and that it expires within GitHub's limit of ten minutes.
pub fn app_key(scratch: &Scratch) -> impl Fn(&str) -> bool + use<> {
    const CHECK: &str = r#"
        decode() { printf %s== "$1" | tr -- -_ +/ | base64 -d 2>/dev/null || true; }
        signed=${1%.*} signature=$(mktemp -p .); decode "${1##*.}" >"$signature"
        printf %s "$signed" | openssl dgst -sha256 -prverify app.pem -signature "$signature" >&2
        decode "${signed#*.}""#;
    scratch.host("openssl genrsa -traditional -out app.pem 2048");
    let dir = scratch.workspace.clone();
    move |jwt| {
        let check = TestCommand::from(std::process::Command::new("sh")).dir(&dir);
        let checked = check.args(["-ec", CHECK, "sh", jwt]).output();
        let claims: Value = serde_json::from_slice(&checked.stdout).unwrap_or_default();
        let time = |name: &str| claims[name].as_u64().unwrap_or_default();
        claims["iss"] == APP_ID
            && time("iat") <= now()
            && (now()..now() + 600).contains(&time("exp"))
    }
}
