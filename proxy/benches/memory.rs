//! The proxy's peak memory under load: `cargo bench -p belljar-proxy`.
//!
//! Each case starts the proxy in a child process. This process acts as both the guest and the
//! server.

#[expect(dead_code, reason = "the tests use the rest")]
#[path = "../tests/proxy/mock.rs"]
mod mock;
#[expect(dead_code, reason = "the other benchmark uses the rest")]
mod proxy_process;
#[expect(dead_code, reason = "the tests use the rest")]
#[path = "../tests/proxy/rig.rs"]
mod rig;

use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::Response;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::UnixStream;
use tokio::sync::Barrier;
use tokio::task::JoinSet;

use mock::Mock;
use proxy_process::ProxyProcess;
use rig::{Guest, request};

const TARGET_BYTES: u64 = 64_000_000;
const PLAIN: &str = "network.allow = ['api.test']";
const SECRET: &str =
    "secrets.T = { hosts = ['api.test'], command = ['echo', 'madeUpMadeUpMadeUp'] }";
/// Long enough for every buffer on the way to fill.
const STALL: Duration = Duration::from_secs(3);
static BLOCK: [u8; 1 << 16] = [b'.'; 1 << 16];

struct Case {
    name: &'static str,
    policy: &'static str,
    /// What the client offers by ALPN.
    protocols: &'static str,
    connections: usize,
    bytes_each: usize,
    /// Whether the benchmark fails if this case reaches `TARGET_BYTES`.
    must_meet_target: bool,
}

const ONE: Case = Case {
    name: "one 2 GiB download",
    policy: PLAIN,
    protocols: "http/1.1",
    connections: 1,
    bytes_each: 2 << 30,
    must_meet_target: true,
};
const MANY: Case = Case {
    name: "500 downloads of 1 MiB, all stalled at once",
    protocols: "h2 http/1.1",
    connections: 500,
    bytes_each: 1 << 20,
    ..ONE
};
const CASES: [Case; 6] = [
    ONE,
    Case {
        protocols: "h2",
        ..ONE
    },
    Case {
        name: "one 2 GiB download, searched for a secret",
        policy: SECRET,
        ..ONE
    },
    MANY,
    Case {
        name: "500 stalled downloads, searched for a secret",
        policy: SECRET,
        ..MANY
    },
    // HTTP/2's own buffers take 100 kB a connection, which no setting lowers.
    Case {
        protocols: "h2",
        must_meet_target: false,
        ..MANY
    },
];

#[tokio::main]
async fn main() -> ExitCode {
    let files = getrlimit(Resource::Nofile);
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: files.maximum,
            ..files
        },
    )
    .unwrap();
    proxy_process::serve_if_child().await;
    let filter = std::env::args()
        .skip(1)
        .find(|argument| !argument.starts_with('-'));
    let mut outcome = ExitCode::SUCCESS;
    for case in CASES
        .iter()
        .filter(|case| filter.as_ref().is_none_or(|word| case.name.contains(word)))
    {
        let (peak, code, elapsed) = measure(case).await;
        let speed = (case.connections * case.bytes_each) as f64
            / f64::from(1 << 20)
            / elapsed.as_secs_f64();
        println!(
            "{:45} {:11} peak {:3} MB, of which code {:2} MB {speed:6.0} MiB/s",
            case.name,
            case.protocols,
            peak.div_ceil(1_000_000),
            code.div_ceil(1_000_000)
        );
        if case.must_meet_target && peak >= TARGET_BYTES {
            outcome = ExitCode::FAILURE;
        }
    }
    outcome
}

/// Returns the proxy's peak resident size and the part of it that is code, both in bytes, and the
/// time that the transfers took.
async fn measure(case: &'static Case) -> (u64, u64, Duration) {
    let mock = Mock::http(move |_| async move {
        let (mut sender, body) = mock::channel();
        tokio::spawn(async move {
            for _ in 0..case.bytes_each / BLOCK.len() {
                sender.send_data(Bytes::from_static(&BLOCK)).await.unwrap();
            }
        });
        Response::new(body)
    });
    let proxy = ProxyProcess::start(&mock, case.policy).await;

    let all_open = Arc::new(Barrier::new(case.connections + 1));
    let mut downloads = JoinSet::new();
    for _ in 0..case.connections {
        let stream = proxy.dial().await;
        downloads.spawn(download(
            case,
            stream,
            proxy.ca.clone(),
            Arc::clone(&all_open),
        ));
    }
    all_open.wait().await;
    tokio::time::sleep(STALL).await;
    all_open.wait().await;
    let started = Instant::now();
    downloads.join_all().await;
    let elapsed = started.elapsed();

    let status =
        std::fs::read_to_string(format!("/proc/{}/status", proxy.process.id().unwrap())).unwrap();
    let bytes = |field| {
        let size = status
            .lines()
            .find_map(|line| line.strip_prefix(field)?.trim().strip_suffix(" kB"));
        size.unwrap().parse::<u64>().unwrap() << 10
    };
    (bytes("VmHWM:"), bytes("RssFile:"), elapsed)
}

/// Starts one download, stalls between two waits on `all_open`, and then reads the body.
async fn download(case: &Case, stream: UnixStream, ca: String, all_open: Arc<Barrier>) {
    let stream = rig::tls(stream, &ca, "api.test", case.protocols)
        .await
        .unwrap();
    let http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
    let mut guest = Guest::over(Box::new(stream), "https", "api.test", http2).await;
    let mut body = guest.send(request("GET", "/", &[])).await.into_body();
    all_open.wait().await;
    all_open.wait().await;
    let mut received = 0;
    while let Some(frame) = body.frame().await {
        received += frame.unwrap().data_ref().map_or(0, Bytes::len);
    }
    assert_eq!(received, case.bytes_each);
}
