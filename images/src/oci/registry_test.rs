//! Pulls from a mock registry on loopback, and checks the log. The black-box tests cover the rest
//! of the registry client.

use std::fmt::{Debug, Write as _};
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener};
use std::process::Command;
use std::sync::Mutex;
use std::{env, fs, thread};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::json;
use tempfile::TempDir;
use tracing::field::Field;
use tracing::{Event, Metadata, Subscriber, span};

use crate::fixtures::{Layer, TestImage, digest};
use crate::{NoProgress, Store};

/// Every secret in this test starts with these letters.
const SECRET_PREFIX: &str = "made-up";
const LOGIN: &str = "me:made-up-password";

/// Set in the child process that runs the body of the test.
const CHILD_VARIABLE: &str = "BELLJAR_TEST_CHILD";

static LOG: Mutex<String> = Mutex::new(String::new());

/// Appends the fields of every event to [`LOG`].
struct Recorder;

impl Subscriber for Recorder {
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    fn event(&self, event: &Event) {
        let mut log = LOG.lock().unwrap();
        event.record(&mut |field: &Field, value: &dyn Debug| {
            write!(log, "{field}={value:?} ").unwrap();
        });
        log.push('\n');
    }

    fn new_span(&self, _: &span::Attributes) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

/// A registry that requires a token and redirects blobs to signed URLs. The first download of the
/// layer gets a malformed redirect, and the second is truncated.
struct MockRegistry {
    address: SocketAddr,
    image: TestImage,
    layer_requests: usize,
}

impl MockRegistry {
    /// Serves `image` on a thread, and returns the registry's address.
    fn start(image: TestImage) -> SocketAddr {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let mut registry = Self {
            address,
            image,
            layer_requests: 0,
        };
        thread::spawn(move || {
            for stream in listener.incoming() {
                let mut stream = stream.unwrap();
                let lines = BufReader::new(&stream).lines().map(Result::unwrap);
                let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                stream
                    .write_all(&registry.respond(&request.join("\n")))
                    .unwrap();
            }
        });
        address
    }

    fn respond(&mut self, request: &str) -> Vec<u8> {
        let target = request.split(' ').nth(1).unwrap();
        if target.starts_with("/token") {
            assert!(request.contains(&BASE64_STANDARD.encode(LOGIN)));
            return response("200 OK", br#"{"token": "made-up-token"}"#);
        }
        if target.starts_with("/cdn/") {
            let blobs = self.image.blobs();
            let blob = blobs.iter().find(|blob| target.contains(&digest(blob)));
            let mut bytes = response("200 OK", blob.unwrap());
            if self.layer_requests == 2 {
                bytes.pop();
            }
            return bytes;
        }

        if !request.contains("Bearer made-up-token") {
            let realm = format!("http://{}/token?key=made-up-key", self.address);
            let head = format!("401 Unauthorized\r\nWWW-Authenticate: Bearer realm=\"{realm}\"");
            return response(&head, b"");
        }
        let Some((_, blob)) = target.split_once("/blobs/") else {
            return response("200 OK", &self.image.manifest());
        };

        let mut scheme = "http";
        if blob == digest(&self.image.layers[0]) {
            self.layer_requests += 1;
            if self.layer_requests == 1 {
                scheme = "unknown";
            }
        }
        let url = format!("{scheme}://{}/cdn/{blob}?signature=made-up", self.address);
        response(&format!("307 Temporary Redirect\r\nLocation: {url}"), b"")
    }
}

/// Returns an HTTP response. `head` is the status, optionally followed by headers.
fn response(head: &str, body: &[u8]) -> Vec<u8> {
    let length = body.len();
    let head = format!("HTTP/1.1 {head}\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n");
    [head.as_bytes(), body].concat()
}

/// The test runs itself again in a child process, which gets its own `DOCKER_CONFIG` and
/// subscriber.
#[test]
fn pull_is_logged_without_secrets() {
    if env::var_os(CHILD_VARIABLE).is_some() {
        return pull_and_check_log();
    }

    let docker_config = TempDir::new().unwrap();
    let output = Command::new(env::current_exe().unwrap())
        .arg("pull_is_logged_without_secrets")
        .env(CHILD_VARIABLE, "1")
        .env("DOCKER_CONFIG", docker_config.path())
        .output()
        .unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout);
    assert!(stdout.contains("ok. 1 passed"), "{stdout}");
}

fn pull_and_check_log() {
    tracing::subscriber::set_global_default(Recorder).unwrap();
    let image = TestImage::new([Layer::default().file("a", "1")], json!({}));
    let address = MockRegistry::start(image.clone()).to_string();

    let encoded_login = BASE64_STANDARD.encode(LOGIN);
    let config = json!({ "auths": { &address: { "auth": encoded_login } } });
    let config_path = format!("{}/config.json", env::var("DOCKER_CONFIG").unwrap());
    fs::write(config_path, config.to_string()).unwrap();

    let cache = TempDir::new().unwrap();
    let store = Store::open(cache.path()).unwrap();
    for _ in 0..2 {
        let pulled = store.image(&format!("{address}/app"), &NoProgress).unwrap();
        assert_eq!(pulled.id, image.id());
    }

    let log = LOG.lock().unwrap();
    for (message, count) in [
        ("image cache miss", 1),
        ("retrying with authorization", 1),
        ("a download failed; retrying", 2),
        ("fetched a layer", 1),
        ("built the root filesystem", 1),
        ("image cache hit", 1),
    ] {
        assert_eq!(log.matches(message).count(), count, "{message}:\n{log}");
    }
    assert!(!log.contains(SECRET_PREFIX), "{log}");
    assert!(!log.contains(&encoded_login), "{log}");
}
