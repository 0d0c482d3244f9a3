//! The proxy's `tracing` events hold no secret, even at the most verbose level.
//!
//! This test is a program of its own because it sets the global subscriber, which sees the events
//! of every thread.

#[expect(dead_code, reason = "the other tests use the rest")]
#[path = "proxy/mock.rs"]
mod mock;
#[expect(dead_code, reason = "the other tests use the rest")]
#[path = "proxy/rig.rs"]
mod rig;

use std::fmt::{Debug, Write};
use std::sync::Mutex;

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::{Request, Response};
use serde_json::{Value, json};
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

use mock::{Body, Mock, closed_port, full};
use rig::{Rig, Wire, request};

const TOKEN: &str = "tok_madeUpMadeUpMadeUp0123456789";
const COMMAND_OUTPUT: &str = "madeUpCommandOutput";
const REFRESH_TOKEN: &str = "madeUpRefreshToken";
/// Text that the proxy does not know to be secret, and so cannot redact. The test puts it in every
/// place that must not be logged.
const PRIVATE: &str = "made_up_private_text";

/// Each event and span so far, as one line.
static LINES: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// Appends belljar's own events and spans to `LINES`, at every level. Like the product's
/// subscriber, it ignores those of libraries.
struct Recorder;

impl Subscriber for Recorder {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target().starts_with("belljar")
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = Line(event.metadata().level().to_string());
        event.record(&mut line);
        LINES.lock().unwrap().push(line.0);
    }

    fn new_span(&self, span: &Attributes<'_>) -> Id {
        let id = Id::from_u64(1);
        self.record(&id, &Record::new(span.values()));
        id
    }

    fn record(&self, _: &Id, values: &Record<'_>) {
        let mut line = Line("SPAN".to_owned());
        values.record(&mut line);
        LINES.lock().unwrap().push(line.0);
    }

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}

/// Collects fields as `name=value`.
struct Line(String);

impl tracing::field::Visit for Line {
    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        write!(self.0, " {field}={value:?}").unwrap();
    }
}

/// Echoes a request's credential. `/token` is a token endpoint that fails and quotes its request,
/// and `/compressed` has an unknown compression.
async fn server(request: Request<Incoming>) -> Response<Body> {
    let (head, body) = request.into_parts();
    let body = body.collect().await.unwrap().to_bytes();
    let response = Response::builder().header("x-private", PRIVATE);
    let response = match (head.uri.path(), head.headers.get("authorization")) {
        ("/token", _) => {
            let description = String::from_utf8_lossy(&body);
            let error = json!({ "error": PRIVATE, "error_description": description });
            response.status(400).body(full(error.to_string()))
        }
        ("/compressed", _) => response
            .header("content-encoding", PRIVATE)
            .body(full(PRIVATE)),
        (_, Some(value)) => response
            .header("x-seen", value)
            .body(full(value.as_bytes().to_vec())),
        (_, None) => response.body(full(PRIVATE)),
    };
    response.unwrap()
}

/// Returns a request with `authorization`, and with `PRIVATE` in its path, query, headers and body.
fn private_request(method: &str, authorization: &str) -> Request<Body> {
    let path = format!("/{PRIVATE}?q={PRIVATE}");
    let headers = [("authorization", authorization), (PRIVATE, PRIVATE)];
    request(method, &path, &headers).map(|_| full(PRIVATE))
}

#[tokio::test]
async fn logs_hold_no_secret() {
    tracing::subscriber::set_global_default(Recorder).unwrap();
    let mock = Mock::http(server);
    let (_socket, down_port) = closed_port();
    let dir = tempfile::tempdir().unwrap();
    let script = dir.path().join("script");
    std::fs::write(&script, format!("echo {COMMAND_OUTPUT}")).unwrap();

    let policy = format!(
        "network.allow = ['other.test', '*.wild.test', {{ host = 'git.test', paths = ['/ok'] }}]
         secrets.TOKEN = {{ hosts = ['api.test'] }}
         secrets.COMMAND = {{ hosts = ['api.test'], command = ['sh', {script:?}, '{PRIVATE}'] }}
         secrets.GOOGLE = {{ kind = 'google', hosts = ['api.test'] }}"
    );
    let account = json!({
        "type": "authorized_user",
        "client_id": "id",
        "client_secret": PRIVATE,
        "refresh_token": REFRESH_TOKEN,
    });
    let host_with_token = format!("{TOKEN}.wild.test");
    let rig = Rig::with(&policy, mock.port, |config| {
        config.env.insert("TOKEN".into(), TOKEN.into());
        config.env.insert("GOOGLE".into(), account.to_string());
        let entry = format!("{host_with_token}:127.0.0.1:{down_port}");
        config.add_hosts.push(entry.parse().unwrap());
    })
    .await;
    let placeholder = rig.env("TOKEN");
    let bearer = format!("Bearer {placeholder}");

    // The real value is swapped in, and scrubbed from the echo.
    for wire in Wire::TLS {
        let mut guest = rig.connect(wire, "api.test").await;
        guest
            .fetch(private_request("POST", &bearer))
            .await
            .expect(200, &bearer);
        assert_eq!(
            mock.seen().pop().unwrap().headers["authorization"],
            format!("Bearer {TOKEN}")
        );
    }
    rig.get(Wire::Http1, "api.test", "/compressed")
        .await
        .expect(502, PRIVATE);

    // The placeholder leaks to another host.
    rig.fetch("other.test", private_request("PUT", &bearer))
        .await
        .expect(200, &bearer);

    // The guest puts secret text where a refusal quotes it, and in a method and a host name.
    rig.fetch("git.test", private_request("GET", PRIVATE))
        .await
        .expect(403, PRIVATE);
    rig.fetch("api.test", private_request(PRIVATE, PRIVATE))
        .await
        .expect(403, "other than");
    rig.get(Wire::PlainHttp1, &host_with_token, "/")
        .await
        .expect(502, "cannot connect");
    rig.raw(&format!("me:{PRIVATE}@api.test"), 80, "").await;

    // A token endpoint fails.
    let fake_account: Value = serde_json::from_str(&rig.env("GOOGLE")).unwrap();
    let form = format!(
        "refresh_token={}",
        fake_account["refresh_token"].as_str().unwrap()
    );
    let token_request = request("POST", "/token", &[]).map(|_| full(form));
    rig.fetch("oauth2.googleapis.com", token_request)
        .await
        .expect(502, PRIVATE);

    // A command fails, first during a request, once its cached output has expired, and then at a
    // start.
    let failing = format!("echo {COMMAND_OUTPUT}; echo {PRIVATE} >&2; exit 3");
    std::fs::write(&script, failing).unwrap();
    tokio::time::pause();
    tokio::time::advance(std::time::Duration::from_mins(6)).await;
    tokio::time::resume();
    rig.fetch("api.test", private_request("GET", &rig.env("COMMAND")))
        .await
        .expect(502, "its command failed");
    assert!(Rig::try_with(&policy, mock.port, |_| {}).await.is_err());
    rig.proxy.finish();

    let lines = LINES.lock().unwrap().clone();
    let log = lines.join("\n");
    let expected_events: [&[&str]; 10] = [
        &["INFO", "the proxy is ready"],
        &[
            "TRACE",
            "allowed a request",
            "api.test",
            "port=443",
            "POST",
            "TOKEN",
        ],
        &["TRACE", "answered a request", "api.test", "status=200"],
        &["DEBUG", "unsupported compression"],
        &["WARN", "leaked", "other.test", "TOKEN"],
        &["DEBUG", "git.test", "decision=Deny", "status=403"],
        &["DEBUG", "cannot connect", "wild.test", "ConnectionRefused"],
        &["DEBUG", "token endpoint", "GOOGLE", "status=400"],
        &["WARN", "COMMAND", "secret_command_failed"],
        &["WARN", "TOKEN", "secret_variable_unset"],
    ];
    for words in expected_events {
        let is_logged = lines
            .iter()
            .any(|line| words.iter().all(|word| line.contains(word)));
        assert!(is_logged, "no event has {words:?}:\n{log}");
    }

    // Host names are logged in lower case, so the search ignores case.
    let lowercase_log = log.to_lowercase();
    for value in [TOKEN, COMMAND_OUTPUT, REFRESH_TOKEN, PRIVATE] {
        let as_bytes = format!("{:?}", value.as_bytes()).replace(['[', ']'], "");
        for form in [
            value.to_owned(),
            BASE64_STANDARD_NO_PAD.encode(value),
            hex::encode(value),
            as_bytes,
        ] {
            assert!(
                !lowercase_log.contains(&form.to_lowercase()),
                "{form} was logged:\n{log}"
            );
        }
    }
    // The placeholder may appear only as the substitute for the real value in a host name.
    for line in lines.iter().filter(|line| !line.contains("wild.test")) {
        assert!(!line.contains(&placeholder), "{line}");
    }
}
