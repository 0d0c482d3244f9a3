//! The proxy's peak memory under load: `cargo bench -p belljar-proxy`.
//!
//! Each case starts the proxy in a process of its own. This one plays both the guest and the server.

#[expect(dead_code, reason = "the tests use the rest")]
#[path = "../tests/proxy/mock.rs"]
mod mock;
#[expect(dead_code, reason = "the tests use the rest")]
#[path = "../tests/proxy/rig.rs"]
mod rig;

use std::path::Path;
use std::process::{ExitCode, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use belljar_proxy::{Config, Proxy};
use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::Response;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::AsyncReadExt;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::Barrier;
use tokio::task::JoinSet;

use mock::{Mock, WORLD_CA};
use rig::{Guest, request};

const TARGET_BYTES: u64 = 64 << 20;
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
    held_to_target: bool,
}

const ONE: Case = Case {
    name: "one 2 GiB download",
    policy: PLAIN,
    protocols: "http/1.1",
    connections: 1,
    bytes_each: 2 << 30,
    held_to_target: true,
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
        held_to_target: false,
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
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    if let [role, dir, port, policy] = arguments.as_slice()
        && role == "proxy"
    {
        serve(Path::new(dir), port, policy).await;
    }
    let filter = arguments.iter().find(|argument| !argument.starts_with('-'));
    let mut outcome = ExitCode::SUCCESS;
    for case in CASES
        .iter()
        .filter(|case| filter.is_none_or(|word| case.name.contains(word)))
    {
        let (peak, code, took) = measure(case).await;
        let speed =
            (case.connections * case.bytes_each) as f64 / f64::from(1 << 20) / took.as_secs_f64();
        println!(
            "{:45} {:11} peak {:3} MiB, of which code {:2} MiB {speed:6.0} MiB/s",
            case.name,
            case.protocols,
            peak >> 20,
            code >> 20
        );
        if case.held_to_target && peak >= TARGET_BYTES {
            outcome = ExitCode::FAILURE;
        }
    }
    outcome
}

async fn serve(dir: &Path, port: &str, policy: &str) -> ! {
    let mut config = Config::new("bench", rig::parse_policy(policy), dir.join("audit"));
    config.env.insert(
        "SSL_CERT_FILE".into(),
        dir.join("roots.pem").display().to_string(),
    );
    config
        .add_hosts
        .push(format!("api.test:127.0.0.1:{port}").parse().unwrap());
    config.limits.connect = Duration::from_mins(5);
    let proxy = Proxy::new(config).await.unwrap();
    let listener = UnixListener::bind(dir.join("socket")).unwrap();
    std::fs::write(dir.join("ca.pem"), proxy.ca_pem()).unwrap();
    println!();
    loop {
        let (stream, _) = listener.accept().await.unwrap();
        let proxy = proxy.clone();
        tokio::spawn(async move { proxy.serve("api.test", 443, stream).await });
    }
}

/// The proxy's peak resident size and the part of it that is code, in bytes, and the time that the transfers took.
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
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("roots.pem"), WORLD_CA.pem()).unwrap();
    let mut proxy = tokio::process::Command::new(std::env::current_exe().unwrap())
        .arg("proxy")
        .arg(dir.path())
        .args([&mock.port.to_string(), case.policy])
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    proxy.stdout.as_mut().unwrap().read_u8().await.unwrap();
    let ca = std::fs::read_to_string(dir.path().join("ca.pem")).unwrap();

    let all_open = Arc::new(Barrier::new(case.connections + 1));
    let mut downloads = JoinSet::new();
    for _ in 0..case.connections {
        let stream = UnixStream::connect(dir.path().join("socket"))
            .await
            .unwrap();
        downloads.spawn(download(case, stream, ca.clone(), Arc::clone(&all_open)));
    }
    all_open.wait().await;
    tokio::time::sleep(STALL).await;
    all_open.wait().await;
    let started = Instant::now();
    downloads.join_all().await;
    let took = started.elapsed();

    let status = std::fs::read_to_string(format!("/proc/{}/status", proxy.id().unwrap())).unwrap();
    let bytes = |field| {
        let size = status
            .lines()
            .find_map(|line| line.strip_prefix(field)?.trim().strip_suffix(" kB"));
        size.unwrap().parse::<u64>().unwrap() << 10
    };
    (bytes("VmHWM:"), bytes("RssFile:"), took)
}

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
