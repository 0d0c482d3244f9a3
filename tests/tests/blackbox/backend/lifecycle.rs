//! How a sandbox ends, and what it leaves.

use std::fs;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use belljar_tests::tools::is_alive;
use belljar_tests::{Scratch, eventually, patience};
use rustix::process::{Signal, kill_process};

const WAIT: &str = "echo ready; read x || true";

/// The only sandbox's status, and whether it still has its disk.
fn remains(scratch: &Scratch) -> (String, bool) {
    let [sandbox] = &scratch.sandboxes()[..] else {
        panic!("not one sandbox")
    };
    let has_disk = scratch
        .sandbox_dir(sandbox["name"].as_str().unwrap())
        .join("disk.ext4")
        .exists();
    (sandbox["status"].as_str().unwrap().into(), has_disk)
}

#[test]
fn an_unnamed_sandbox_leaves_its_record_but_no_disk_and_no_process() {
    let scratch = Scratch::new();
    let mut running = scratch.run().sh(WAIT).start();
    running.expect("ready");
    assert_eq!(remains(&scratch), ("running".into(), true));
    let processes = running.descendants();
    running.finish().success();
    assert!(!processes.into_iter().any(is_alive));
    assert_eq!(remains(&scratch), ("exited".into(), false));
}

#[test]
fn killing_belljar_leaves_no_process_or_socket_but_keeps_the_disk() {
    let scratch = Scratch::new();
    let mut running = scratch.run().args(["--name", "victim"]).sh(WAIT).start();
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
    eventually("every process is gone", patience(2), || {
        !processes.iter().copied().any(is_alive)
    });
    running.finish().exited(-9);
    assert!(!is_listening());
    assert_eq!(scratch.host("find .. -type s"), "");
    assert_eq!(remains(&scratch), ("died".into(), true));
}

#[test]
fn a_machine_that_is_killed_gives_125_and_keeps_the_disk() {
    let scratch = Scratch::new();
    let mut running = scratch.run().sh("echo ready; sleep 1000").start();
    running.expect("ready");
    let processes = running.descendants();
    kill_process(processes[0], Signal::KILL).unwrap();
    let ran = running.finish();
    ran.exited(125);
    ran.said(&["the guest ended unexpectedly"]);
    assert!(!processes.into_iter().any(is_alive));
    assert_eq!(remains(&scratch), ("died".into(), true));
}

#[test]
fn a_guest_that_powers_itself_off_is_not_a_success() {
    let power_off = "import ctypes; ctypes.CDLL(None).reboot(0x4321fedc)";
    let ran = Scratch::new()
        .run()
        .args(["--user", "root", "--", "python3", "-S", "-c", power_off])
        .output();
    ran.refused(&["the guest ended unexpectedly", "shut down from inside"]);
}

#[test]
fn four_sandboxes_run_at_once() {
    let scratch = Scratch::new();
    let start = |index| {
        scratch
            .run()
            .args(["--memory", "192M"])
            .sh(&format!("hostname >{index}; {WAIT}"))
            .start()
    };
    let mut all = [0, 1, 2, 3].map(start);
    all.iter_mut().for_each(|running| running.expect("ready"));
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

#[test]
fn the_clock_catches_up_after_the_guest_has_stood_still() {
    let now = || {
        SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .unwrap()
            .as_secs()
    };
    let scratch = Scratch::new();
    // A stopped process's clock runs on, where a sleeping host's does not. So the guest is also set back.
    let script = "date +%s; date -s @1000000000 >/dev/null; echo behind; read x
        while [ $(date +%s) -lt 1500000000 ]; do sleep 0.2; done; date +%s";
    let before = now();
    let mut running = scratch.run().args(["--user", "root"]).sh(script).start();
    running.expect("behind");
    let signal_all = |signal| {
        running
            .descendants()
            .into_iter()
            .for_each(|process| kill_process(process, signal).unwrap())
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
