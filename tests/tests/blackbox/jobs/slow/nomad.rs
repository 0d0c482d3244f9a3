//! A real Nomad cluster on the loopback: one server, and two clients that each fit one job.

use std::fs::{self, File};
use std::net::TcpListener;
use std::path::PathBuf;
use std::time::Duration;

use belljar_tests::{Running, Scratch, TestCommand, scaled_timeout, tools};
use rustix::process::{Signal, kill_process};
use serde_json::{Value, json};

use crate::jobs::{command, repository};

const JOBS: usize = 10;

struct Cluster<'a> {
    scratch: &'a Scratch,
    nomad: PathBuf,
    /// The server's ports for HTTP, RPC and gossip.
    ports: [u16; 3],
}

/// A Nomad server or client. Dropping it kills it and its tasks, as if its host had failed.
struct NomadAgent(Running);

impl Drop for NomadAgent {
    fn drop(&mut self) {
        let descendants = self.0.descendants();
        let _ = self.0.child.kill();
        for pid in descendants {
            // It may have ended already.
            let _ = kill_process(pid, Signal::KILL);
        }
    }
}

/// Returns three loopback ports that were free a moment ago.
fn free_ports() -> [u16; 3] {
    let listeners = [(); 3].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    listeners.map(|listener| listener.local_addr().unwrap().port())
}

impl Cluster<'_> {
    /// Starts a Nomad agent. `role` is the `server` or `client` part of its configuration.
    fn agent(&self, name: &str, [http, rpc, serf]: [u16; 3], role: &str) -> NomadAgent {
        let dir = self.scratch.outside(name);
        let config = format!(
            r#"name = "{name}"
            data_dir = "{}/data"
            bind_addr = "127.0.0.1"
            disable_update_check = true
            advertise {{ http = "127.0.0.1", rpc = "127.0.0.1", serf = "127.0.0.1" }}
            ports {{ http = {http}, rpc = {rpc}, serf = {serf} }}
            consul {{ auto_advertise = false, server_auto_join = false, client_auto_join = false }}
            {role}"#,
            dir.display()
        );
        let config = self.scratch.write(dir.join("agent.hcl"), config);
        // As root, Nomad would rearrange the host's control groups.
        let mut agent = TestCommand::from(self.scratch.command("unshare"))
            .args(["--map-user=1000", "--map-group=1000"])
            .arg(&self.nomad)
            .args(["agent", "-config"])
            .arg(config)
            .env("XDG_STATE_HOME", dir.join("state"));
        agent.command.stdout(File::create(dir.join("log")).unwrap());
        NomadAgent(agent.start())
    }

    /// Starts a client that has room for one job.
    fn client(&self, name: &str) -> NomadAgent {
        let role = format!(
            r#"client {{
              enabled = true
              servers = ["127.0.0.1:{}"]
              network_interface = "lo"
              memory_total_mb = 3000
              cpu_total_compute = 4000
              options {{
                "driver.allowlist" = "raw_exec"
                "fingerprint.denylist" = "env_aws,env_azure,env_digitalocean,env_gce,consul,vault"
              }}
            }}
            plugin "raw_exec" {{ config {{ enabled = true }} }}"#,
            self.ports[1]
        );
        self.agent(name, free_ports(), &role)
    }

    /// Returns `nomad ARGUMENTS` for this cluster.
    fn run(&self, arguments: &[&str]) -> TestCommand {
        let address = format!("http://127.0.0.1:{}", self.ports[0]);
        let nomad = TestCommand::from(self.scratch.command(&self.nomad));
        nomad.env("NOMAD_ADDR", address).args(arguments)
    }

    /// Returns the objects at the API's `path` whose `field` equals `value`. Returns none if the
    /// server does not answer yet.
    fn list(&self, path: &str, field: &str, value: &str) -> Vec<Value> {
        let url = format!("http://127.0.0.1:{}/v1/{path}", self.ports[0]);
        let curl = TestCommand::from(self.scratch.command("curl")).args(["-s", &url]);
        let all: Vec<Value> = serde_json::from_slice(&curl.output().stdout).unwrap_or_default();
        all.into_iter().filter(|one| one[field] == value).collect()
    }

    /// Waits until `condition` is true. On a timeout, fails the test with the cluster's logs.
    #[track_caller]
    fn until(&self, what: &str, seconds: u32, condition: impl Fn() -> bool) {
        let deadline = std::time::Instant::now() + scaled_timeout(seconds);
        while !condition() {
            let logs = || {
                self.scratch
                    .host("tail ../*/log ../*/data/alloc/*/alloc/logs/* || true")
            };
            assert!(std::time::Instant::now() < deadline, "{what}\n{}", logs());
            std::thread::sleep(Duration::from_millis(500));
        }
    }
}

/// Each dispatched job has exactly one result, although a client dies.
#[test]
fn jobs_survive_client_failure() {
    let scratch = Scratch::new();
    repository(&scratch);
    let cluster = Cluster {
        scratch: &scratch,
        nomad: tools::conda("nomad", "1.11.3").join("nomad"),
        ports: free_ports(),
    };
    let server = "server { enabled = true, bootstrap_expect = 1 }";
    let _server = cluster.agent("server", cluster.ports, server);
    let _survivor = cluster.client("survivor");
    let victim = cluster.client("victim");
    cluster.until("both clients join", 240, || {
        cluster.list("nodes", "Status", "ready").len() == 2
    });

    let results = scratch.outside("results");
    cluster
        .run(&["job", "run", "-detach"])
        .arg(format!("-var=results={}", results.display()))
        .arg("-var=user=")
        .arg(format!("-var=belljar={}", tools::binary().display()))
        .arg(tools::source("deploy/nomad/belljar.nomad.hcl"))
        .output()
        .success();
    for number in 0..JOBS {
        let work = command(&format!(
            "cat /proc/sys/kernel/random/boot_id; echo {number} >number"
        ));
        let file = format!("repository = '{}'\n{work}", scratch.workspace.display());
        let dispatch = cluster.run(&["job", "dispatch", "-detach", "belljar", "-"]);
        dispatch.output_with(file.into()).success();
    }
    cluster.until("the victim runs a guest", 240, || {
        let sandboxes = fs::read_dir(scratch.outside("victim/state/belljar/sandboxes"));
        sandboxes.is_ok_and(|sandboxes| sandboxes.count() > 0)
    });
    drop(victim);
    let allocations = |status| cluster.list("allocations", "ClientStatus", status);
    cluster.until("every job ends", 1800, || {
        allocations("complete").len() == JOBS
    });

    let lost = allocations("lost");
    let complete = allocations("complete");
    assert!(!lost.is_empty());
    for lost in lost {
        let again = complete.iter().find(|done| done["JobID"] == lost["JobID"]);
        assert_eq!(again.unwrap()["NodeName"], "survivor");
    }
    let in_results = |script: &str| scratch.host(&format!("cd ../results; {script}"));
    let numbers = in_results("cat */result/changes.patch | sed -n 's/^+\\([0-9]\\)/\\1/p' | sort");
    assert_eq!(
        numbers,
        (0..JOBS).map(|n| format!("{n}\n")).collect::<String>()
    );
    // Each job ran on its own kernel, and none on the host's.
    let boots = "cat */result/stdout.log /proc/sys/kernel/random/boot_id | sort -u | wc -l";
    assert_eq!(in_results(boots), format!("{}\n", JOBS + 1));
    for job in fs::read_dir(&results).unwrap() {
        let result = scratch.read(job.unwrap().path().join("result/result.json"));
        let result: Value = serde_json::from_str(&result).unwrap();
        assert_eq!(result["exit_code"], json!(0));
    }
}
