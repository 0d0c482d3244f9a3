//! `--ssh`, against Debian's `sshd`.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::Command;

use belljar_tests::{Belljar, Scratch, eventually, mocks, patience, tools};

use super::unpack;
use crate::network::audit;

fn openssh_server() -> PathBuf {
    tools::cached("openssh-server-1", |dir| {
        unpack(dir, "/var/lib/dpkg/status", "openssh-server")
    })
    .join("root")
}

/// Serves SSH as whoever runs the tests, with a new host key of `kind` that the user then knows.
fn server(scratch: &Scratch, root: &Path, name: &str, kind: &str) -> String {
    let (key, authorized) = (scratch.outside(name), scratch.outside("id.pub"));
    scratch.host(&format!("ssh-keygen -q -N '' -t {kind} -f {key:?}; echo {name} $(cat {key:?}.pub) >> ~/.ssh/known_hosts"));
    let root = root.to_owned();
    let port = mocks::tcp(move |stream| {
        let mut sshd = Command::new(root.join("usr/sbin/sshd"));
        if rustix::process::geteuid().is_root() {
            // As root, sshd wants an account and a directory of its own. So it gets another number.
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

#[test]
fn the_hosts_key_logs_in_to_the_named_hosts_and_to_no_other() {
    let (scratch, root) = (Scratch::new(), openssh_server());
    scratch.host("mkdir ~/.ssh; ssh-keygen -q -N '' -t ed25519 -f ../id");
    let servers = [
        ("a.test", "ed25519"),
        ("b.test", "ecdsa"),
        ("c.test", "rsa"),
        ("other.test", "ed25519"),
    ];
    let servers = servers.map(|(name, kind)| server(&scratch, &root, name, kind));
    let socket = scratch.outside("agent");
    let _agent = Belljar::from(scratch.command("ssh-agent"))
        .arg("-Da")
        .arg(&socket)
        .start();
    eventually("the agent listens", patience(30), || socket.exists());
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
    ran.said(&["the server's key is not that of a host given with --ssh"]);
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
