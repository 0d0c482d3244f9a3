//! Policies enforced on real guests.

use std::io::Read;
use std::net::TcpStream;

use belljar_tests::Scratch;
use belljar_tests::mocks::Mock;

use super::{check, policy, with_system_policy};

/// Returns a script that prints the HTTP status of each of `hosts`.
fn status_script(hosts: &str) -> String {
    format!(
        "for host in {hosts}; do curl --http1.1 -s -o /dev/null -w '%{{http_code}} ' https://$host/; done"
    )
}

/// Returns the host of each request that reached `mock`.
fn hosts_reached(mock: &Mock) -> Vec<String> {
    mock.seen()
        .iter()
        .map(|seen| seen.header("host").to_owned())
        .collect()
}

/// Claude Code's settings file works unchanged as a policy.
#[test]
fn claude_settings_as_policy() {
    let scratch = Scratch::new();
    let mock = Mock::text("hello");
    scratch.write(scratch.home.join(".ssh/id_ed25519"), "canary");
    let settings = scratch.write(
        scratch.home.join(".claude/settings.json"),
        r#"{"sandbox": {"enabled": true, "allowUnsandboxedCommands": false,
  "network": {"strictAllowlist": true, "allowedDomains": ["www.googleapis.com", "packages.example.com"]},
  "credentials": {"files": [{"path": "~/.ssh", "mode": "deny"}, {"path": "~/.aws/credentials", "mode": "deny"}]}}}"#,
    );
    let hosts = [
        "www.googleapis.com",
        "packages.example.com",
        "other.example.com",
    ];
    let script = format!(
        "{}; test ! -e {}/.ssh; echo > written",
        status_script(&hosts.join(" ")),
        scratch.home.display()
    );
    let ran = mock
        .route(&hosts, scratch.run())
        .arg("--policy")
        .arg(settings)
        .sh(&script)
        .output();
    assert_eq!(ran.success(), "200 200 403 ");
    assert_eq!(hosts_reached(&mock), hosts[..2]);
    ran.assert_stderr(&[
        "\"~/.ssh\": already true: this path is outside the VM anyway",
        "\"~/.aws/credentials\": already true: this path is outside the VM anyway",
    ]);
    assert_eq!(scratch.read("written"), "\n");
}

/// A guest that rewrites the policy files changes nothing, for its own run or for the next.
#[test]
fn guest_cannot_rewrite_policy() {
    let scratch = Scratch::new();
    let mock = Mock::text("hello");
    let project = "network.allow = ['a.test']\nfiles.hide = ['key']\n";
    let extra = "network.deny = ['c.test']\n";
    scratch.write("belljar.toml", project);
    scratch.write("extra.toml", extra);
    scratch.write("key", "canary");
    scratch.belljar(["trust"]).output().success();
    let run = |first: &str| {
        let script = format!("{first}; test ! -e key; {}", status_script("a.test b.test"));
        mock.route(&["a.test", "b.test"], scratch.run())
            .args(["--user", "root", "--policy", "extra.toml"])
            .sh(&script)
            .output()
    };
    let rewrite = "echo \"network.allow = ['*.test']\" | tee extra.toml > new; mv new belljar.toml; grep -qF '*' belljar.toml";
    assert_eq!(run(rewrite).success(), "200 403 ");
    assert_eq!(
        [scratch.read("belljar.toml"), scratch.read("extra.toml")],
        [project, extra]
    );
    assert_eq!(run("true").success(), "200 403 ");

    // Even if the user applies the rewrite on the host, the new text is not trusted.
    scratch.write(
        "belljar.toml",
        "network.allow = ['*.test']\nfiles.hide = ['key']",
    );
    let untrusted = run("true");
    assert_eq!(untrusted.success(), "403 403 ");
    untrusted.assert_stderr(&["ignored until `belljar trust`: allow *.test"]);
    assert_eq!(hosts_reached(&mock), ["a.test"; 2]);
}

/// A kept (named) sandbox restarts under the current system policy, `/etc/belljar/policy.toml`.
#[test]
fn restart_rereads_system_policy() {
    let scratch = Scratch::new();
    let mock = Mock::text("hello");
    let script = format!("{} >> statuses", status_script("a.test"));
    mock.route(&["a.test"], scratch.run())
        .args(["--name", "kept", "--allow", "a.test"])
        .sh(&script)
        .output()
        .success();
    scratch.write(
        scratch.outside("machine.toml"),
        "network.allow = ['b.test']",
    );
    with_system_policy(&scratch, scratch.belljar(["start", "kept"]))
        .output()
        .success();
    scratch.belljar(["wait", "kept"]).output().success();
    assert_eq!(scratch.read("statuses"), "200 403 ");
}

/// The hosts that a permissive run used can be saved as a preset, which is a named set of network
/// rules.
#[test]
fn preset_from_permissive_run() {
    let scratch = Scratch::new();
    let mock = Mock::text("hello");
    scratch.write(
        scratch.outside("vars"),
        "\u{feff}# hosts\r\nexport HOSTS=\"a.test\"\r\n",
    );
    let options = [
        "--name",
        "first",
        "--mode",
        "permissive",
        "--env-file",
        "../vars",
    ];
    assert_eq!(
        mock.route(&["a.test"], scratch.run())
            .args(options)
            .sh(&status_script("$HOSTS"))
            .output()
            .success(),
        "200 "
    );
    policy(&scratch, "save-preset mine --from first")
        .output()
        .success();
    check(&scratch, "https://a.test/ --preset mine", 0);
    check(&scratch, "http://b.test/ --preset mine", 1);
}

/// A project's variables, volumes and ports reach the guest only with trust. Its `review` needs none.
#[test]
fn keys_that_flags_also_set() {
    let scratch = Scratch::new();
    let mock = Mock::text("service ");
    let port = mock.port;
    scratch.write(scratch.outside("data/f"), "volume ");
    // The mock has taken the port that is to be published, so a free one is used.
    let project = format!(
        "volumes = ['../data:/data:ro']
        env = {{ A = 'text', B = {{ variable = 'MINE' }} }}
        files.review = true
        network = {{ host_ports = [{port}], publish = ['{port}:3000'] }}"
    );
    scratch.write("belljar.toml", project);
    let probe = format!(
        "echo >written; cat /data/f || :; curl -fs localhost:{port} || :; echo \"[$A $B]\""
    );
    let run = |script: &str| scratch.run().env("MINE", "mine").sh(script);

    let untrusted = run(&probe).output();
    assert_eq!(untrusted.success(), "[ ]\n");
    assert!(!untrusted.stderr.contains("port 3000 is at"));

    scratch.belljar(["trust"]).output().success();
    let server = "import socket; s = socket.create_server(('127.0.0.1', 3000)); \
        print('listening', flush=True); s.accept()[0].sendall(b'published')";
    let mut running = run(&format!("{probe}; python3 -c \"{server}\"")).start();
    running.expect("volume service [text mine]\nlistening\n");
    let stderr = running.stderr();
    let (_, rest) = stderr.split_once("port 3000 is at ").expect(&stderr);
    let address = rest.split([' ', ',', '\n']).next().unwrap();
    let mut reply = String::new();
    let mut stream = TcpStream::connect(address).unwrap();
    stream.read_to_string(&mut reply).unwrap();
    assert_eq!(reply, "published");
    running.finish().success();
    assert!(!scratch.workspace.join("written").exists());
}
