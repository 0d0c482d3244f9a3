//! The machine's processes, and how the back end meets a host or a guest that fails.

use std::fs;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::Command;

use belljar_tests::tools::{self, is_alive};
use belljar_tests::{Belljar, Running, Scratch, eventually, patience};
use rustix::process::{Pid, Signal, getpgid, kill_process};

use super::on_firecracker;

const WAIT: &str = "echo ready; read x || true";

/// `belljar run` on the back end under test, which `wrapper` starts with `exec "$@"`.
fn run_through(mut wrapper: Command, script: &str) -> Belljar {
    wrapper.args(["-ec", script, "-"]).arg(tools::binary());
    Belljar::from(wrapper).args(["run", "--vmm", &tools::vmm()])
}

fn open_files(process: Pid) -> Vec<String> {
    let descriptors = fs::read_dir(format!("/proc/{process}/fd")).unwrap();
    let targets = descriptors.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
    targets.map(|path| path.display().to_string()).collect()
}

#[test]
fn the_machine_inherits_nothing_and_dies_with_belljar_even_when_stopped() {
    let scratch = Scratch::new();
    scratch.write(scratch.outside("canary"), "canary");
    let leaky = run_through(scratch.command("sh"), r#"exec "$@" 7<../canary"#);
    let mut running = leaky.sh(WAIT).start();
    running.expect("ready");
    let belljar = Pid::from_child(&running.child);
    let holds = |process, name| open_files(process).iter().any(|path| path.contains(name));
    assert!(holds(belljar, "/canary"));

    let processes = running.descendants();
    for &process in &processes {
        assert!(!holds(process, "/canary"));
        assert_eq!(fs::read(format!("/proc/{process}/environ")).unwrap(), b"");
        // The terminal's signals go to belljar's group.
        assert!(processes.contains(&getpgid(Some(process)).unwrap()));
        kill_process(process, Signal::STOP).unwrap();
    }
    // Only one process has the sandbox's files, so QEMU does not. Firecracker has just the disk.
    let own = scratch.outside("").display().to_string();
    let is_own =
        |path: &String| path.contains(&own) && !(on_firecracker() && path.ends_with("/disk.ext4"));
    let holders = (processes.iter()).filter(|process| open_files(**process).iter().any(is_own));
    assert_eq!(holders.count(), 1);

    running.signal(Signal::KILL);
    eventually("every process is gone", patience(2), || {
        !processes.iter().copied().any(is_alive)
    });
    running.finish().exited(-9);
}

#[test]
fn a_signal_to_every_process_still_gives_the_command_its_grace() {
    let scratch = Scratch::new();
    let script = "trap 'echo saved >result; exit 3' TERM; echo ready; sleep 1000 & wait";
    let mut running = scratch.run().sh(script).start();
    running.expect("ready");
    for process in running.descendants() {
        for signal in [Signal::HUP, Signal::INT, Signal::TERM] {
            kill_process(process, signal).unwrap();
        }
    }
    running.signal(Signal::TERM);
    running.finish().exited(3);
    assert_eq!(scratch.read("result"), "saved\n");
}

#[test]
fn a_full_host_disk_pauses_the_guest_and_loses_nothing() {
    let scratch = Scratch::new();
    // The mount is private to this one process, and needs no root.
    let mut private = scratch.command("unshare");
    private.args(["--map-root-user", "--mount", "sh"]);
    let small_disk = r#"mount -t tmpfs -o size=32M,mode=700 small "$XDG_STATE_HOME"
        fallocate -l 24M "$XDG_STATE_HOME/ballast"; exec "$@""#;
    let script = "data() { yes belljar | head -c 12M; }
        data | dd of=/var/tmp/file bs=1M conv=fsync status=none; echo synced
        echo 3 >/proc/sys/vm/drop_caches; data | cmp - /var/tmp/file; echo intact";
    let mut running = run_through(private, small_disk)
        .args(["--user", "root", "--disk", "64M"])
        .sh(script)
        .start();
    if on_firecracker() {
        // Its disks cannot wait, but the guest is never told that lost data is safe.
        let ran = running.finish();
        assert_eq!(ran.exited(1), "");
        return ran.said(&["dd: "]);
    }
    running.expect_error("the guest is paused");
    assert_eq!(running.stdout(), "");

    let (belljar, state) = (running.child.id(), scratch.state.display());
    fs::remove_file(format!("/proc/{belljar}/root{state}/ballast")).unwrap();
    let ran = running.finish();
    assert_eq!(ran.success(), "synced\nintact\n");
    ran.said(&["the guest goes on"]);
}

#[test]
fn a_guest_that_halts_ends_the_machine() {
    let halt = "import ctypes; ctypes.CDLL(None).reboot(0xcdef0123)";
    let ran = Scratch::new()
        .run()
        .args(["--user", "root", "--", "python3", "-S", "-c", halt])
        .output();
    ran.refused(&["the guest ended unexpectedly", "shut down from inside"]);
}

/// The process that runs the guest's CPUs: another program, if there is one.
fn runner_of_cpus(running: &Running) -> Pid {
    let is_ours = |process: &Pid| {
        fs::read_to_string(format!("/proc/{process}/comm")).unwrap() == "belljar-machine\n"
    };
    running
        .descendants()
        .into_iter()
        .min_by_key(is_ours)
        .unwrap()
}

#[test]
fn a_crash_of_what_runs_the_cpus_gives_125_with_its_last_words_and_leaves_nothing() {
    let scratch = Scratch::new();
    let mut running = scratch.run().sh("echo ready; sleep 1000").start();
    running.expect("ready");
    let processes = running.descendants();
    kill_process(runner_of_cpus(&running), Signal::ILL).unwrap();
    let ran = running.finish();
    ran.exited(125);
    ran.said(match on_firecracker() {
        true => &["Firecracker failed", "after intercepting signal 4"],
        false => &["failed", "SIGILL"],
    });
    assert!(!processes.into_iter().any(is_alive));
    assert_eq!(scratch.host("find .. -type s"), "");
}

#[test]
fn only_firecracker_has_a_root_a_network_and_filters_of_its_own() {
    let scratch = Scratch::new();
    let canary = scratch.outside("canary.sock");
    let _listener = UnixListener::bind(&canary).unwrap();
    let mut running = scratch.run().sh(WAIT).start();
    running.expect("ready");
    let process = runner_of_cpus(&running);
    let namespace = |process: &str| fs::read_link(format!("/proc/{process}/ns/net")).unwrap();
    let apart = [
        !Path::new(&format!("/proc/{process}/root{}", canary.display())).exists(),
        !Path::new(&format!(
            "/proc/{process}/root{}",
            scratch.workspace.display()
        ))
        .exists(),
        namespace(&process.to_string()) != namespace("self"),
    ];
    assert_eq!(apart, [on_firecracker(); 3]);

    // A jail has two filters. Firecracker adds one of its own to each thread.
    let filters = |process: &str| -> u32 {
        let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap();
        let mut lines = status.lines();
        let count = lines.find_map(|line| line.strip_prefix("Seccomp_filters:"));
        count.unwrap().trim().parse().unwrap()
    };
    let added = filters(&process.to_string()) - filters("self");
    assert_eq!(added, 2 + u32::from(on_firecracker()));
    running.finish().success();
}

#[test]
fn a_guest_that_resets_ends_the_machine() {
    let restart = "import ctypes; ctypes.CDLL(None).reboot(0x1234567)";
    let ran = Scratch::new()
        .run()
        .args(["--user", "root", "--", "python3", "-S", "-c", restart])
        .output();
    ran.refused(&["the guest ended unexpectedly"]);
}

#[test]
fn a_device_works_again_after_its_driver_resets_it() {
    let script = "cd /sys/bus/virtio/drivers/virtio_rng; device=$(echo virtio*)
        echo $device >unbind; echo $device >bind || echo gone; head -c 16 /dev/hwrng | wc -c";
    let scratch = Scratch::new();
    let ran = scratch.run().args(["--user", "root"]).sh(script).output();
    // Firecracker cannot reset a device, but its guest goes on.
    let expected = if on_firecracker() {
        "gone\n0\n"
    } else {
        "16\n"
    };
    assert_eq!(ran.success(), expected);
}

#[test]
fn memory_past_the_device_hole_is_usable_and_kvm_has_a_generation_id() {
    let script = r#"awk '/^Node.*zone/ { zone = $4 } zone == "Normal" && /present/ { print $2 / 256 }' /proc/zoneinfo
        grep -qs kvm-clock /sys/devices/system/clocksource/*/available_clocksource || exit 0
        ls -d /sys/bus/platform/drivers/vmgenid/VMGENCTR:00 >/dev/null"#;
    let scratch = Scratch::new();
    let ran = scratch
        .run()
        .args(["--memory", "3200M"])
        .sh(script)
        .output();
    assert_eq!(ran.success(), "128\n");
}
