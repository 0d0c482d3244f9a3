//! How a sandbox ends, and what it leaves.
//!
//! The supervisor is the `belljar` process that owns a sandbox. The machine process is its jailed
//! child, which runs the VM.

use std::fs;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use belljar_tests::tools::is_alive;
use belljar_tests::{Scratch, eventually, scaled_timeout};
use rustix::process::{Signal, kill_process};

/// A script that prints `ready`, and succeeds once its stdin has a line or is closed.
const WAIT_FOR_STDIN: &str = "echo ready; read x || true";

/// Returns the status of the only sandbox, and whether its disk still exists.
fn status_and_disk(scratch: &Scratch) -> (String, bool) {
    let [sandbox] = &scratch.sandboxes()[..] else {
        panic!("not one sandbox")
    };
    let has_disk = scratch
        .sandbox_dir(sandbox["name"].as_str().unwrap())
        .join("disk.ext4")
        .exists();
    (sandbox["status"].as_str().unwrap().into(), has_disk)
}

/// An unnamed sandbox leaves its record, but no disk and no process.
#[test]
fn unnamed_sandbox_cleanup() {
    let scratch = Scratch::new();
    let mut running = scratch.run().sh(WAIT_FOR_STDIN).start();
    running.expect("ready");
    assert_eq!(status_and_disk(&scratch), ("running".into(), true));
    let processes = running.descendants();
    running.finish().success();
    assert!(!processes.into_iter().any(is_alive));
    assert_eq!(status_and_disk(&scratch), ("exited".into(), false));
}

/// Killing belljar leaves no process or socket, but keeps the disk.
#[test]
fn supervisor_killed() {
    let scratch = Scratch::new();
    let mut running = scratch
        .run()
        .args(["--name", "victim"])
        .sh(WAIT_FOR_STDIN)
        .start();
    running.expect("ready");
    let record: serde_json::Value =
        serde_json::from_str(&scratch.read(scratch.sandbox_dir("victim").join("sandbox.json")))
            .unwrap();
    let is_listening = || {
        fs::read_to_string("/proc/net/unix")
            .unwrap()
            .contains(record["control"]["socket"].as_str().unwrap())
    };
    let processes = running.descendants();
    assert!(!processes.is_empty() && is_listening());

    running.signal(Signal::KILL);
    eventually("every process is gone", scaled_timeout(2), || {
        !processes.iter().copied().any(is_alive)
    });
    running.finish().exited(-9);
    assert!(!is_listening());
    assert_eq!(scratch.host("find .. -type s"), "");
    assert_eq!(status_and_disk(&scratch), ("died".into(), true));
}

/// Killing the machine process gives exit code 125, and keeps the disk.
#[test]
fn machine_process_killed() {
    let scratch = Scratch::new();
    let mut running = scratch.run().sh("echo ready; sleep 1000").start();
    running.expect("ready");
    let processes = running.descendants();
    kill_process(processes[0], Signal::KILL).unwrap();
    let ran = running.finish();
    ran.exited(125);
    ran.assert_stderr(&["the guest ended unexpectedly"]);
    assert!(!processes.into_iter().any(is_alive));
    assert_eq!(status_and_disk(&scratch), ("died".into(), true));
}

/// A guest that powers itself off does not count as a success.
#[test]
fn power_off_is_a_failure() {
    // The number is `LINUX_REBOOT_CMD_POWER_OFF`.
    let power_off = "import ctypes; ctypes.CDLL(None).reboot(0x4321fedc)";
    let ran = Scratch::new()
        .run()
        .args(["--user", "root", "--", "python3", "-S", "-c", power_off])
        .output();
    ran.assert_refused(&["the guest ended unexpectedly", "shut down from inside"]);
}

#[test]
fn four_sandboxes_at_once() {
    let scratch = Scratch::new();
    let start = |index| {
        scratch
            .run()
            .args(["--memory", "192M"])
            .sh(&format!("hostname >{index}; {WAIT_FOR_STDIN}"))
            .start()
    };
    let mut all = [0, 1, 2, 3].map(start);
    for running in &mut all {
        running.expect("ready");
    }
    assert_eq!(
        scratch
            .sandboxes()
            .iter()
            .filter(|sandbox| sandbox["status"] == "running")
            .count(),
        4
    );
    for running in all {
        running.finish().success();
    }
    assert_eq!(scratch.host("sort -u 0 1 2 3 | wc -l"), "4\n");
}

/// The guest's clock catches up after the guest was paused.
#[test]
fn clock_catches_up_after_pause() {
    let now = || {
        SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .unwrap()
            .as_secs()
    };
    let scratch = Scratch::new();
    // The guest's clock keeps running while its process is stopped, unlike when the host sleeps.
    // So the script also sets the clock back.
    let script = "date +%s; date -s @1000000000 >/dev/null; echo behind; read x
        while [ $(date +%s) -lt 1500000000 ]; do sleep 0.2; done; date +%s";
    let before = now();
    let mut running = scratch.run().args(["--user", "root"]).sh(script).start();
    running.expect("behind");
    let signal_all = |signal| {
        for process in running.descendants() {
            kill_process(process, signal).unwrap();
        }
    };
    signal_all(Signal::STOP);
    std::thread::sleep(Duration::from_secs(3));
    signal_all(Signal::CONT);
    let resumed = now();
    running.write("\n");
    let seen = running.finish().success();
    let times: Vec<u64> = seen.lines().filter_map(|line| line.parse().ok()).collect();
    assert!((before..=resumed).contains(&times[0]), "{before} {seen}");
    assert!(
        (resumed - 3..=now()).contains(&times[1]),
        "{resumed} {seen}"
    );
}
