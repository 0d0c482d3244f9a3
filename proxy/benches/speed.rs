//! The proxy's speed with a secret bound, compared with mitmproxy and a direct connection.
//!
//! `cargo xtask bench` runs it with one of `requests`, `bulk` and `latency`. It prints the proxy's
//! samples and the comparison's as JSON, in seconds. This process acts as both the guest and the
//! server.

#[expect(dead_code, reason = "the tests use the rest")]
#[path = "../tests/proxy/mock.rs"]
mod mock;
#[expect(dead_code, reason = "the other benchmark uses the rest")]
mod proxy_process;
#[expect(dead_code, reason = "the tests use the rest")]
#[path = "../tests/proxy/rig.rs"]
mod rig;

use std::process::Stdio;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::Response;
use tokio::net::TcpStream;
use tokio::process::{Child, Command};
use tokio::task::JoinSet;

use mock::{MOCK_CA, Mock, Stream};
use proxy_process::ProxyProcess;
use rig::{Guest, request};

const POLICY: &str =
    "secrets.T = { hosts = ['api.test'], command = ['echo', 'madeUpMadeUpMadeUp'] }";
const BEARER: &str = "Bearer madeUpMadeUpMadeUp";
const ROUNDS: usize = 7;
const CONNECTIONS: usize = 8;
const REQUESTS_EACH: usize = 250;
const BLOCKS: usize = 8192;
const BLOCK_BYTES: usize = 64 << 10;

/// A way to the server.
enum Route<'a> {
    Ours(&'a ProxyProcess),
    /// A TCP port, the certificate authority to trust there, and the credential to send.
    Port(u16, String, &'a str),
}

impl Route<'_> {
    /// Opens a connection. Also returns the `Authorization` value to send on it.
    async fn connect(&self) -> (Guest, String) {
        let (stream, ca, credential): (Box<dyn Stream>, _, _) = match self {
            Self::Ours(proxy) => (
                Box::new(proxy.dial().await),
                &proxy.ca,
                format!("Bearer {}", proxy.placeholder),
            ),
            Self::Port(port, ca, credential) => {
                let stream = TcpStream::connect(("127.0.0.1", *port)).await.unwrap();
                stream.set_nodelay(true).unwrap();
                (Box::new(stream), ca, (*credential).to_owned())
            }
        };
        let stream = rig::tls(stream, ca, "api.test", "http/1.1").await.unwrap();
        (
            Guest::over(Box::new(stream), "https", "api.test", false).await,
            credential,
        )
    }

    /// Returns the seconds that `count` small requests take on each of `connections` open
    /// connections.
    async fn requests(&self, connections: usize, count: usize) -> f64 {
        let ask = async |(mut guest, credential): (Guest, String), count| {
            for _ in 0..count {
                let reply = guest.fetch(request("GET", "/", &[("authorization", &credential)]));
                reply.await.expect(200, "ok");
            }
            (guest, credential)
        };
        let mut open = Vec::new();
        for _ in 0..connections {
            open.push(ask(self.connect().await, 1).await);
        }
        let began = Instant::now();
        JoinSet::from_iter(open.into_iter().map(|guest| ask(guest, count)))
            .join_all()
            .await;
        began.elapsed().as_secs_f64()
    }

    /// Returns the seconds that one large download takes.
    async fn bulk(&self) -> f64 {
        let (mut guest, credential) = self.connect().await;
        let began = Instant::now();
        let mut received = 0;
        let download = request("GET", "/bulk", &[("authorization", &credential)]);
        let mut body = guest.send(download).await.into_body();
        while let Some(frame) = body.frame().await {
            received += frame.unwrap().data_ref().map_or(0, Bytes::len);
        }
        assert_eq!(received, BLOCKS * BLOCK_BYTES);
        began.elapsed().as_secs_f64()
    }
}

/// Starts a server that requires the real secret. Its large download is random data, as a
/// compressed package is.
fn server() -> Mock {
    let block: Bytes = std::iter::repeat_with(|| fastrand::u8(..))
        .take(BLOCK_BYTES)
        .collect();
    Mock::http(move |request| {
        let block = block.clone();
        async move {
            assert_eq!(request.headers()["authorization"], BEARER);
            if request.uri().path() != "/bulk" {
                return Response::new(mock::full("ok"));
            }
            let (mut sender, body) = mock::channel();
            tokio::spawn(async move {
                for _ in 0..BLOCKS {
                    sender.send_data(block.clone()).await.unwrap();
                }
            });
            Response::new(body)
        }
    })
}

/// Starts mitmproxy in front of the server. It adds the secret to requests, but does not scrub
/// responses.
async fn mitmproxy(ours: &ProxyProcess, server: &Mock) -> (Child, Route<'static>) {
    let dir = ours.dir.path();
    let (_, port) = mock::closed_port();
    let process = Command::new("mitmdump")
        .args([
            "--quiet",
            "--listen-host=127.0.0.1",
            &format!("--listen-port={port}"),
        ])
        .arg(format!("--mode=reverse:https://localhost:{}", server.port))
        .arg(format!("--modify-headers=/~q/authorization/{BEARER}"))
        .arg(format!("--set=confdir={}", dir.display()))
        .arg(format!(
            "--set=ssl_verify_upstream_trusted_ca={}/roots.pem",
            dir.display()
        ))
        .stdout(Stdio::null())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    let listening = async {
        while TcpStream::connect(("127.0.0.1", port)).await.is_err() {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    };
    tokio::time::timeout(Duration::from_mins(1), listening)
        .await
        .unwrap();
    let ca = std::fs::read_to_string(dir.join("mitmproxy-ca-cert.pem")).unwrap();
    (process, Route::Port(port, ca, "Bearer placeholder"))
}

#[tokio::main]
async fn main() {
    proxy_process::serve_if_child().await;
    let case = std::env::args().skip(1).find(|word| !word.starts_with('-'));
    let case = case.unwrap_or_else(|| "latency".into());
    let server = server();
    let ours = ProxyProcess::start(&server, POLICY).await;
    let (_process, peer) = match case.as_str() {
        "requests" => {
            let (process, route) = mitmproxy(&ours, &server).await;
            (Some(process), route)
        }
        _ => (None, Route::Port(server.port, MOCK_CA.pem(), BEARER)),
    };
    let mut samples = [Vec::new(), Vec::new()];
    for round in 0..=ROUNDS {
        for (route, samples) in [&Route::Ours(&ours), &peer].into_iter().zip(&mut samples) {
            let seconds = match case.as_str() {
                "requests" => route.requests(CONNECTIONS, REQUESTS_EACH).await,
                "bulk" => route.bulk().await,
                "latency" => route.requests(1, 1000).await / 1000.0,
                other => panic!("there is no case {other:?}"),
            };
            // The first round fills the caches.
            if round > 0 {
                samples.push(seconds);
            }
        }
    }
    println!("{}", serde_json::json!(samples));
}
