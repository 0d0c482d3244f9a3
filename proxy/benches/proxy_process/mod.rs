//! Runs the proxy in a child process, which is the benchmark's own program run again.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use belljar_proxy::{Config, Proxy};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::process::{Child, Command};

use crate::mock::{MOCK_CA, Mock};
use crate::rig;

/// A proxy that treats every connection as one to `api.test`, which is a mock.
pub struct ProxyProcess {
    pub process: Child,
    pub ca: String,
    /// What a guest would have in the variable `T`, if the policy has that secret.
    pub placeholder: String,
    pub dir: TempDir,
}

impl ProxyProcess {
    pub async fn start(mock: &Mock, policy: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join("roots.pem"), MOCK_CA.pem()).unwrap();
        let mut process = Command::new(std::env::current_exe().unwrap())
            .arg("proxy")
            .arg(dir.path())
            .args([&mock.port.to_string(), policy])
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(process.stdout.take().unwrap()).lines();
        Self {
            placeholder: lines.next_line().await.unwrap().unwrap(),
            ca: std::fs::read_to_string(dir.path().join("ca.pem")).unwrap(),
            process,
            dir,
        }
    }

    pub async fn dial(&self) -> UnixStream {
        UnixStream::connect(self.dir.path().join("socket"))
            .await
            .unwrap()
    }
}

/// If this is the child process, serves the proxy and never returns.
pub async fn serve_if_child() {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    if let [role, dir, port, policy] = arguments.as_slice()
        && role == "proxy"
    {
        serve(Path::new(dir), port, policy).await;
    }
}

/// Prints the placeholder once the proxy is ready, and then serves the socket in `dir`.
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
    let secret = proxy.guest_env().into_iter().find(|(name, _)| name == "T");
    println!("{}", secret.unwrap_or_default().1);
    loop {
        let (stream, _) = listener.accept().await.unwrap();
        let proxy = proxy.clone();
        tokio::spawn(async move { proxy.serve("api.test", 443, stream).await });
    }
}
