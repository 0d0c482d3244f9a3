//! `--ssh`, against Debian's `sshd`.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::Command;

use belljar_tests::{Pty, Scratch, TestCommand, eventually, mocks, scaled_timeout, tools};

use super::unpack;
use crate::network::audit;

/// Unpacks Debian's `openssh-server` in the cache, and returns its root directory.
fn openssh_server() -> PathBuf {
    tools::cached("openssh-server-1", |dir| {
        unpack(dir, "/var/lib/dpkg/status", "openssh-server")
    })
    .join("root")
}

/// Starts an SSH server for the host `name`, with a new host key of type `kind`, which it adds to
/// the user's `known_hosts`. Returns the `--add-host` flag that leads to the server. `root` is
/// where `sshd` is unpacked. The server accepts the key `id.pub` next to the workspace.
fn start_sshd(scratch: &Scratch, root: &Path, name: &str, kind: &str) -> String {
    let key = scratch.outside(name);
    let authorized = scratch.outside("id.pub");
    scratch.host(&format!("ssh-keygen -q -N '' -t {kind} -f {key:?}; echo {name} $(cat {key:?}.pub) >> ~/.ssh/known_hosts"));
    let root = root.to_owned();
    let port = mocks::tcp(move |stream| {
        let mut sshd = Command::new(root.join("usr/sbin/sshd"));
        if rustix::process::geteuid().is_root() {
            // As root, sshd needs its own account and directory, so run it under another user id.
            sshd = Command::new("unshare");
            sshd.args(["--map-user=65534", "--map-group=65534"])
                .arg(root.join("usr/sbin/sshd"));
        }
        sshd.env("LD_LIBRARY_PATH", root.join("usr/lib/x86_64-linux-gnu"));
        sshd.args(["-i", "-e", "-f", "/dev/null", "-o", "StrictModes=no", "-h"])
            .arg(&key);
        sshd.arg(format!("-oAuthorizedKeysFile={}", authorized.display()));
        sshd.stdin(OwnedFd::from(stream.try_clone().unwrap()))
            .stdout(OwnedFd::from(stream))
            .status()
            .unwrap();
    });
    format!("--add-host={name}:127.0.0.1:{port}")
}

/// The host's SSH key logs in to the hosts given with `--ssh`, and to no other.
#[test]
fn key_works_for_named_hosts_only() {
    let scratch = Scratch::new();
    let root = openssh_server();
    scratch.host("mkdir ~/.ssh; ssh-keygen -q -N '' -t ed25519 -f ../id");
    let servers = [
        ("a.test", "ed25519"),
        ("b.test", "ecdsa"),
        ("c.test", "rsa"),
        ("other.test", "ed25519"),
    ];
    let servers = servers.map(|(name, kind)| start_sshd(&scratch, &root, name, kind));
    let socket = scratch.outside("agent");
    let _agent = TestCommand::from(scratch.command("ssh-agent"))
        .arg("-Da")
        .arg(&socket)
        .start();
    eventually("the agent listens", scaled_timeout(30), || socket.exists());
    let user = scratch.host(
        "ssh-keygen -H -f ~/.ssh/known_hosts >&2; SSH_AUTH_SOCK=../agent ssh-add -q ../id; id -un",
    );
    let user = if user == "root\n" {
        "nobody"
    } else {
        user.trim()
    };

    let script = format!(
        r#"login() {{ ssh -v -N -o BatchMode=yes -o PermitLocalCommand=yes -o LocalCommand='kill $PPID' -l {user} "$@" 2>&1 |
                      grep -Eo '^Authenticated to [a-z.]+|Permission denied'; }}
           login a.test; login b.test; login c.test
           login -o StrictHostKeyChecking=no other.test
           ssh-add -L > /tmp/id.pub
           ssh-keygen -Y sign -n git -f /tmp/id.pub /tmp/id.pub || echo no signature
           ssh-add -D || echo no removal"#
    );
    let ran = scratch
        .run()
        .args(servers)
        .args([
            "--name=ssh",
            "--ssh=a.test",
            "--ssh=b.test",
            "--ssh=c.test",
            "--allow=other.test:22",
        ])
        .env("SSH_AUTH_SOCK", &socket)
        .sh(&script)
        .output();
    let logins = "Authenticated to a.test\nAuthenticated to b.test\nAuthenticated to c.test\n";
    assert_eq!(
        ran.success(),
        format!("{logins}Permission denied\nno signature\nno removal\n")
    );
    ran.assert_stderr(&["the server's key is not that of a host given with --ssh"]);
    let signed = audit(&scratch, "ssh")
        .into_iter()
        .filter(|record| record["kind"] == "ssh" && record["decision"] == "allow");
    assert_eq!(
        signed
            .map(|record| record["host"].clone())
            .collect::<Vec<_>>(),
        ["a.test", "b.test", "c.test"]
    );
    assert_eq!(
        scratch.host("SSH_AUTH_SOCK=../agent ssh-add -l | wc -l"),
        "1\n"
    );
}

/// Returns an `ssh` command that logs in to this same host, as a remote user would. In the session,
/// `belljar` is on the `PATH` and the home directory is the scratch one. No port is opened: this
/// writes the files for an `sshd` that `ssh` starts as its `ProxyCommand`.
fn ssh_to_this_host(scratch: &Scratch) -> TestCommand {
    // A made-up account, in namespaces of its own, works alike for root and for anyone else.
    const SSHD: &str = r#"cd "$(dirname "$0")"
        mount --bind passwd /etc/passwd; mount --bind group /etc/group
        LD_LIBRARY_PATH=$1/usr/lib/x86_64-linux-gnu exec unshare --map-user=65534 --map-group=65534 \
            "$1/usr/sbin/sshd" -i -e -f "$PWD/sshd_config""#;
    let root = scratch.outside("");
    let home = scratch.home.display();
    let settings = format!(
        "HostKey {0}id\nAuthorizedKeysFile {0}id.pub\nStrictModes no\nLogLevel ERROR
         SetEnv PATH={1}:/usr/bin:/bin:/usr/sbin:/sbin XDG_STATE_HOME={2} XDG_CACHE_HOME={3} BELLJAR_BOOT_TIMEOUT=10m",
        root.display(),
        tools::binary().parent().unwrap().display(),
        scratch.state.display(),
        tools::cache_home().display()
    );
    scratch.write("../sshd_config", settings);
    scratch.write("../passwd", format!("me:*:65534:65534::{home}:/bin/sh\n"));
    scratch.write("../group", "me:x:65534:\n");
    let sshd = scratch.write("../sshd.sh", SSHD);
    scratch.host("test -e ../id || ssh-keygen -q -N '' -t ed25519 -f ../id");
    let server = format!("unshare -rm sh -e {sshd:?} {:?}", openssh_server());
    TestCommand::from(scratch.command("ssh"))
        .args(["-t", "-F", "/dev/null", "-i", "../id", "-l", "me"])
        .args([
            "-oStrictHostKeyChecking=no",
            "-oUserKnownHostsFile=/dev/null",
        ])
        .arg(format!("-oProxyCommand={server}"))
}

/// A sandbox outlives an SSH session, and the next session reaches its screen, port and clipboard.
#[test]
fn sandbox_outlives_ssh_session() {
    let scratch = Scratch::new();
    scratch.write("index.html", "the dev server");
    scratch.write(
        "main.sh",
        "python3 -um http.server -b 127.0.0.1 3000 & read -r line; echo $line | pbcopy; read -r line",
    );
    let free = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = free.local_addr().unwrap().port();
    drop(free);
    let start = format!(
        "cd {:?} && belljar run -d --name box --timeout 10m --vmm {} -p {port}:3000 -- sh main.sh",
        scratch.workspace,
        tools::vmm()
    );
    let (_terminal, first) = Pty::start(ssh_to_this_host(&scratch).args(["host", &start]), 120, 30);
    first.finish().success();

    let forward = format!("-L{}:127.0.0.1:{port}", scratch.outside("port").display());
    let attach = ssh_to_this_host(&scratch).args([&forward, "host", "belljar attach box"]);
    let (terminal, mut second) = Pty::start(attach, 120, 30);
    second.expect("Serving HTTP");
    let page = scratch.host("curl -fsS --unix-socket ../port http://localhost/");
    assert_eq!(page, "the dev server");
    terminal.press("one\r");
    second.expect("asks to copy 4 bytes");
    // The first tilde is for ssh.
    terminal.press("~~?");
    second.expect("[y/N]");
    terminal.press("y\r");
    second.expect("\x1b]52;c;b25lCg==\x07");
    terminal.press("\r");
    second.finish().success();
}
