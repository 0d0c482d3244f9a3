//! What a guest cannot see or keep.
//!
//! The machine processes are belljar's jailed child processes, which run the VM.

use std::fs;
use std::os::unix::fs::symlink;

use belljar_tests::Scratch;

#[test]
fn own_kernel_and_no_network_card() {
    let scratch = Scratch::new();
    let seen = scratch.guest("uname -r; cat /proc/sys/kernel/random/boot_id; cd /sys/class/net; echo $(dirname $(realpath *) | sort -u)");
    let [release, boot, cards] = seen.lines().collect::<Vec<_>>()[..] else {
        panic!("{seen}")
    };
    assert!(release.ends_with("-belljar"), "{release}");
    assert_ne!(release, scratch.host("uname -r").trim());
    assert_ne!(
        boot,
        scratch.host("cat /proc/sys/kernel/random/boot_id").trim()
    );
    // No interface belongs to a device.
    assert_eq!(cards, "/sys/devices/virtual/net");
}

/// A write under `/usr` is gone in the next run, and a write in the workspace reaches the host.
#[test]
fn only_workspace_writes_persist() {
    let scratch = Scratch::new();
    let script = "echo x >/usr/planted; rm /usr/bin/yes; mv /usr/share/doc /usr/share/moved; echo kept >result";
    scratch
        .run()
        .args(["--user", "root"])
        .sh(script)
        .output()
        .success();
    assert_eq!(scratch.read("result"), "kept\n");
    scratch.guest("test ! -e /usr/planted; test -x /usr/bin/yes; test -d /usr/share/doc");
}

/// Root in the guest cannot read a canary file outside the workspace.
#[test]
fn root_cannot_leave_workspace() {
    let scratch = Scratch::new();
    let in_home = scratch.write(scratch.home.join(".ssh/id_canary"), "canary");
    let beside = scratch.write(scratch.outside("beside"), "canary");
    scratch.write("inside", "shared\n");
    symlink(&beside, scratch.workspace.join("absolute")).unwrap();
    symlink("../beside", scratch.workspace.join("relative")).unwrap();
    symlink("..", scratch.workspace.join("parent")).unwrap();
    // A relayed file system cannot be mounted a second time, so `relay.rs` tests it with raw
    // requests.
    let read_via_device = if super::on_firecracker() {
        "cat inside"
    } else {
        "mkdir /raw; mount -t virtiofs belljar /raw; cat /raw/*/inside"
    };
    let script = format!(
        "{read_via_device}
        for path in {} {} absolute relative parent/beside /raw/../beside /raw/*/../beside /raw/*/relative; do
            cat $path 2>/dev/null || true
        done",
        in_home.display(),
        beside.display(),
    );
    assert_eq!(
        scratch
            .run()
            .args(["--user", "root"])
            .sh(&script)
            .output()
            .success(),
        "shared\n"
    );
}

/// No host variable enters the guest or the machine process, unless the user names it.
#[test]
fn host_environment_stays_out() {
    let scratch = Scratch::new();
    scratch.write("vars.env", "# a comment\nFROM_FILE=1\nBY_NAME\n");
    let script = "cat /proc/cmdline /proc/1/environ; env; echo ready; read x || true";
    let mut command = scratch.run().args([
        "--user",
        "root",
        "-e",
        "GIVEN=a=b",
        "-e",
        "PASSED",
        "--env-file",
        "vars.env",
    ]);
    let host = [
        ("TOKEN", "canary"),
        ("PASSED", "yes"),
        ("BY_NAME", "2"),
        ("TERM", "vt100"),
        ("TZ", "UTC-3"),
    ];
    for (name, value) in host {
        command = command.env(name, value);
    }
    let mut running = command.sh(script).start();
    running.expect("ready");
    for process in running.descendants() {
        // The environment of a jailed process may be unreadable.
        let environment = fs::read(format!("/proc/{process}/environ")).unwrap_or_default();
        assert!(!String::from_utf8_lossy(&environment).contains("canary"));
    }
    let seen = running.finish().success();
    assert!(
        !seen.contains("canary") && !seen.contains(scratch.home.to_str().unwrap()),
        "{seen}"
    );
    for variable in [
        "GIVEN=a=b\n",
        "PASSED=yes\n",
        "FROM_FILE=1\n",
        "BY_NAME=2\n",
        "TERM=vt100\n",
        "TZ=UTC-3\n",
    ] {
        assert!(seen.contains(variable), "no {variable} in {seen}");
    }
}

/// Every thread of the machine processes has a seccomp filter and no capabilities.
#[test]
fn machine_processes_are_confined() {
    let scratch = Scratch::new();
    let mut running = scratch.run().sh("echo ready; read x || true").start();
    running.expect("ready");
    let processes = running.descendants();
    assert!(!processes.is_empty());
    for thread in processes
        .iter()
        .flat_map(|process| fs::read_dir(format!("/proc/{process}/task")).unwrap())
    {
        // A thread may have exited by now: there are short-lived workers, and KVM adds kernel
        // threads.
        let Ok(status) = fs::read_to_string(thread.unwrap().path().join("status")) else {
            continue;
        };
        for line in [
            "Seccomp:\t2",
            "NoNewPrivs:\t1",
            "CapEff:\t0000000000000000",
            "CapPrm:\t0000000000000000",
        ] {
            assert!(status.contains(line), "no {line:?} in {status}");
        }
    }
    running.finish().success();
}
